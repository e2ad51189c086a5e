#include "thread_pool.h"

#include <pthread.h>
#include <signal.h>

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

namespace nd {
namespace {

// On an AMD Zen 3, a thread with less to move than this saves less time than it takes to wake.
constexpr Index kBytesPerThread = 512 << 10;
constexpr Index kMinChunkBytes = 128 << 10;
constexpr Index kChunksPerThread = 16;

// This bridges the Python between the kernels of a model. Waking a thread takes as long as a small product.
constexpr std::chrono::microseconds kSpinTime{1000};

// An idle worker yields, in case the caller is queued on its core. The caller must not: it would hand
// a whole time slice to any other busy process, while the worker that it waits for is nearly done.
void poll_as_worker() { std::this_thread::yield(); }

void poll_as_caller() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
}

template <class Condition>
bool spin_until(Condition condition, void (*poll)()) {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    while (!condition()) {
        if (std::chrono::steady_clock::now() > deadline) return false;
        poll();
    }
    return true;
}

// One atomic word, so that a claim always belongs to the job whose thread limit it checked.
struct Unclaimed {
    std::uint64_t first : 24, end : 24, threads : 16;

    bool open_to(int slot) const { return first < end && slot < int(threads); }
};
static_assert(std::atomic<Unclaimed>::is_always_lock_free);

class ThreadPool {
public:
    // Returns false, having done nothing, if another caller's job is running.
    bool try_run(Index chunks, int threads, ChunkFunction function, const void* context) {
        if (busy_.exchange(true, std::memory_order_acquire)) return false;
        start_workers(threads - 1);
        function_ = function;
        context_ = context;
        std::fegetenv(&float_environment_);
        unfinished_ = chunks;
        unclaimed_ = Unclaimed{0, std::uint64_t(chunks), std::uint64_t(threads)};
        for (int slot = 1; slot < threads; ++slot) sleepers_[slot].wake();
        work(0);
        sleepers_[0].wait([this] { return unfinished_ == 0; }, poll_as_caller);
        busy_.store(false, std::memory_order_release);
        return true;
    }

private:
    class Sleeper {
    public:
        template <class Condition>
        void wait(Condition condition, void (*poll)()) {
            if (spin_until(condition, poll)) return;
            std::unique_lock lock(mutex_);
            asleep_ = true;
            while (!condition()) {
                signal_.wait(lock);
                asleep_ = true;
            }
            asleep_ = false;
        }

        // Signals once per sleep: a second signal could block until the sleeper has been scheduled.
        void wake() {
            if (!asleep_ || !asleep_.exchange(false)) return;
            { std::lock_guard lock(mutex_); }
            signal_.notify_one();
        }

    private:
        std::atomic<bool> asleep_{false};
        std::mutex mutex_;
        std::condition_variable signal_;
    };

    void start_workers(int wanted) {
        if (workers_ >= wanted) return;
        // Workers inherit the mask, which leaves signals to the application's threads.
        sigset_t all, previous;
        sigfillset(&all);
        for (int fault : {SIGSEGV, SIGBUS, SIGILL, SIGFPE}) sigdelset(&all, fault);
        pthread_sigmask(SIG_SETMASK, &all, &previous);
        try {
            for (; workers_ < wanted; ++workers_) std::thread(&ThreadPool::serve, this, workers_ + 1).detach();
        } catch (const std::exception&) {
            // At the process's thread limit, the threads that exist do the work.
        }
        pthread_sigmask(SIG_SETMASK, &previous, nullptr);
    }

    [[noreturn]] void serve(int slot) {
#if defined(__linux__)
        pthread_setname_np(pthread_self(), "normdispatch");
#endif
        for (;;) {
            sleepers_[slot].wait([&] { return unclaimed_.load().open_to(slot); }, poll_as_worker);
            work(slot);
        }
    }

    // The caller claims from the front and workers from the back, so that the caller's rows are
    // contiguous. A job is read only under a claim, and its caller waits for claimed chunks only.
    void work(int slot) {
        for (Unclaimed seen = unclaimed_; seen.open_to(slot);) {
            Unclaimed rest = seen;
            const Index chunk = slot == 0 ? rest.first++ : --rest.end;
            if (!unclaimed_.compare_exchange_weak(seen, rest)) continue;
            // Flush-to-zero is set per thread, and a row must not depend on who computes it.
            if (slot != 0) std::fesetenv(&float_environment_);
            function_(context_, chunk, slot);
            if (--unfinished_ == 0 && slot != 0) sleepers_[0].wake();
            seen = unclaimed_;
        }
    }

    std::atomic<bool> busy_{false};
    int workers_ = 0;
    ChunkFunction function_ = nullptr;
    const void* context_ = nullptr;
    std::fenv_t float_environment_;
    alignas(kCacheLine) std::atomic<Unclaimed> unclaimed_{Unclaimed{}};
    std::atomic<Index> unfinished_{0};
    alignas(kCacheLine) Sleeper sleepers_[kMaxThreads];
};

// Never destroyed, as its workers sleep until the process ends. A forked child has none of those
// workers and may have inherited held locks, so it starts again with a pool of its own.
std::atomic<ThreadPool*> current_pool{nullptr};
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] { current_pool = nullptr; });

ThreadPool& pool() {
    ThreadPool* existing = current_pool;
    if (existing) return *existing;
    ThreadPool* created = new ThreadPool;
    if (current_pool.compare_exchange_strong(existing, created)) return *created;
    delete created;
    return *existing;
}

}  // namespace

int useful_threads(Index bytes, int limit) {
    return int(std::clamp<Index>(bytes / kBytesPerThread, 1, std::clamp(limit, 1, kMaxThreads)));
}

RowChunks balanced_chunks(Index rows, Index bytes, int threads) {
    static_assert(kMaxThreads * kChunksPerThread <= kMaxChunks);
    const Index chunks = threads == 1 ? 1 : std::clamp<Index>(bytes / kMinChunkBytes, 1, threads * kChunksPerThread);
    return {rows, (rows + chunks - 1) / chunks};
}

void run_chunks(Index chunks, int threads, ChunkFunction function, const void* context) {
    threads = int(std::min<Index>(threads, chunks));
    if (threads > 1 && pool().try_run(chunks, threads, function, context)) return;
    for (Index chunk = 0; chunk < chunks; ++chunk) function(context, chunk, 0);
}

}  // namespace nd
