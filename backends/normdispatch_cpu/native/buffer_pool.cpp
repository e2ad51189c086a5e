#include "buffer_pool.h"

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <limits>
#include <mutex>
#include <new>
#include <vector>

namespace nd {
namespace {

constexpr std::size_t kMinPooledBytes = 256 << 10;  // a quarter of this is whole pages of any usual size
constexpr std::size_t kHugePageBytes = 2 << 20;

// Paddle's allocator cannot ask for idle memory when it fails, so the pool keeps at most one part in this many of the
// room under the process's caps.
constexpr std::size_t kRoomParts = 8;

// Measuring the room takes system calls, which would slow a small kernel if every call made them.
constexpr std::chrono::milliseconds kMeasuringInterval{20};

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
        shrink_to(allowed_idle_bytes());
        return data;
    }

    void release(void* data, std::size_t bytes) noexcept {
        std::lock_guard lock(mutex);
        const std::size_t allowed = allowed_idle_bytes(bytes);
        usage.used_bytes -= bytes;
        if (bytes > allowed || !keep_idle(data, bytes)) munmap(data, bytes);
        shrink_to(allowed);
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
    std::vector<CgroupCap> cgroups;

private:
    struct Block {
        void* data;
        std::size_t bytes;
    };

    // `leaving` is the part of the used bytes that is being released.
    std::size_t allowed_idle_bytes(std::size_t leaving = 0) {
        if (const auto now = std::chrono::steady_clock::now(); now >= next_measurement_) {
            capacity_ = room_under_caps(cgroups) + usage.used_bytes + usage.idle_bytes;
            next_measurement_ = now + kMeasuringInterval;
        }
        const std::size_t room = capacity_ - std::min(capacity_, usage.used_bytes - leaving);
        return std::min(usage.limit_bytes, room / kRoomParts);
    }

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
    std::size_t capacity_ = 0;  // the room that there would be if the pool held nothing
    std::chrono::steady_clock::time_point next_measurement_;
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

void set_cgroup_caps(std::vector<CgroupCap> caps) {
    std::lock_guard lock(pool.mutex);
    pool.cgroups = std::move(caps);
}

}  // namespace nd
