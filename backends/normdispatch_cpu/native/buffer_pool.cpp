#include "buffer_pool.h"

#include <pthread.h>
#include <sys/mman.h>

#include <cstdlib>
#include <limits>
#include <mutex>
#include <new>
#include <vector>

namespace nd {
namespace {

constexpr std::size_t kMinPooledBytes = 256 << 10;  // a quarter of this is whole pages of any usual size
constexpr std::size_t kHugePageBytes = 2 << 20;

// On an AMD Zen 3 with 32 MiB of L3 cache, ordinary stores win below this.
constexpr Index kMinStreamingBytes = 24 << 20;

// A core of a Skylake server copies about 15% faster with ordinary stores at any size. That was measured on two
// threads at most. With many, the memory bus becomes the limit, and streaming spares it a third of the traffic.
constexpr int kMinSkylakeStreamingThreads = 4;

bool is_skylake_server() {
#if defined(__x86_64__)
    __builtin_cpu_init();
    return __builtin_cpu_is("skylake-avx512");
#else
    return false;
#endif
}

// Four sizes per doubling, so that changing shapes share blocks and waste at most a quarter.
std::size_t size_class(std::size_t bytes) {
    std::size_t step = kMinPooledBytes / 4;
    while (step * 8 < bytes) step *= 2;
    return (bytes + step - 1) / step * step;
}

void* map_pages(std::size_t bytes) {
    const std::size_t slack = bytes >= kHugePageBytes ? kHugePageBytes : 0;
    void* mapped = mmap(nullptr, bytes + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED) return nullptr;
    if (slack == 0) return mapped;
    const std::size_t lead = -reinterpret_cast<std::uintptr_t>(mapped) % kHugePageBytes;
    char* aligned = static_cast<char*>(mapped) + lead;
    if (lead) munmap(mapped, lead);
    munmap(aligned + bytes, slack - lead);
#if defined(MADV_HUGEPAGE)
    madvise(aligned, bytes, MADV_HUGEPAGE);
#endif
    return aligned;
}

class BufferPool {
public:
    void* acquire(std::size_t bytes) {
        std::lock_guard lock(mutex);
        void* data = take_idle(bytes);
        if (!data) data = map_pages(bytes);
        if (!data) {
            shrink_to(0);
            data = map_pages(bytes);
        }
        if (!data) throw std::bad_alloc();
        usage.used_bytes += bytes;
        return data;
    }

    void release(void* data, std::size_t bytes) noexcept {
        std::lock_guard lock(mutex);
        usage.used_bytes -= bytes;
        if (bytes > usage.limit_bytes || !keep_idle(data, bytes)) munmap(data, bytes);
        shrink_to(usage.limit_bytes);
    }

    // Frees the blocks that have been idle longest. Call with the mutex held.
    void shrink_to(std::size_t idle_bytes) {
        auto block = idle_.begin();
        for (; usage.idle_bytes > idle_bytes; ++block) {
            munmap(block->data, block->bytes);
            usage.idle_bytes -= block->bytes;
        }
        idle_.erase(idle_.begin(), block);
    }

    std::mutex mutex;
    PoolUsage usage{};

private:
    struct Block {
        void* data;
        std::size_t bytes;
    };

    // Prefers the newest block, which may still be in the cache.
    void* take_idle(std::size_t bytes) {
        for (auto block = idle_.end(); block != idle_.begin();) {
            if ((--block)->bytes != bytes) continue;
            void* data = block->data;
            idle_.erase(block);
            usage.idle_bytes -= bytes;
            return data;
        }
        return nullptr;
    }

    bool keep_idle(void* data, std::size_t bytes) {
        try {
            idle_.push_back({data, bytes});
        } catch (const std::bad_alloc&) {
            return false;
        }
        usage.idle_bytes += bytes;
        return true;
    }

    std::vector<Block> idle_;
};

// Never destroyed, because tensors may outlive this library's static objects.
BufferPool& pool = *new BufferPool;
[[maybe_unused]] const int fork_handler =
    pthread_atfork([] { pool.mutex.lock(); }, [] { pool.mutex.unlock(); }, [] { pool.mutex.unlock(); });

}  // namespace

Buffer::Buffer(std::size_t bytes) {
    if (bytes > std::numeric_limits<std::size_t>::max() / 4) throw std::bad_alloc();
    if (bytes >= kMinPooledBytes) {
        pooled_bytes_ = size_class(bytes);
        block_ = pool.acquire(pooled_bytes_);
    } else if (bytes > 0) {
        block_ = std::malloc(bytes + kCacheLine);  // cheaper than an aligned allocation
        if (!block_) throw std::bad_alloc();
    }
    data_ = static_cast<char*>(block_) + -reinterpret_cast<std::uintptr_t>(block_) % kCacheLine;
}

Buffer::~Buffer() {
    if (pooled_bytes_) {
        pool.release(block_, pooled_bytes_);
    } else {
        std::free(block_);
    }
}

PoolUsage pool_usage() {
    std::lock_guard lock(pool.mutex);
    return pool.usage;
}

void set_pool_limit(std::size_t idle_bytes) {
    std::lock_guard lock(pool.mutex);
    pool.usage.limit_bytes = idle_bytes;
    pool.shrink_to(idle_bytes);
}

void empty_pool() {
    std::lock_guard lock(pool.mutex);
    pool.shrink_to(0);
}

bool worth_streaming(Index bytes, int max_threads) {
    static const int min_threads = is_skylake_server() ? kMinSkylakeStreamingThreads : 1;
    return bytes >= kMinStreamingBytes && max_threads >= min_threads;
}

bool can_stream(const void* output, Index row_bytes) {
    return reinterpret_cast<std::uintptr_t>(output) % kCacheLine == 0 && row_bytes % kCacheLine == 0;
}

}  // namespace nd
