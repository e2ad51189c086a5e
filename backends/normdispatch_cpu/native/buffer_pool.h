// Memory for large outputs and for scratch. Freed blocks are kept for reuse, because faulting in
// fresh pages costs several times more than a kernel's own work.
#pragma once

#include <cstddef>

#include "dtype.h"
#include "memory_caps.h"

namespace nd {

// Uninitialised memory, aligned to a cache line. Throws std::bad_alloc.
class Buffer {
public:
    explicit Buffer(std::size_t bytes);
    ~Buffer();
    Buffer(const Buffer&) = delete;
    Buffer& operator=(const Buffer&) = delete;

    char* data() const { return data_; }

private:
    void* block_ = nullptr;
    char* data_ = nullptr;
    std::size_t pooled_bytes_ = 0;
};

struct PoolUsage {
    std::size_t used_bytes, idle_bytes, limit_bytes;
};

PoolUsage pool_usage();
void set_pool_limit(std::size_t idle_bytes);
void empty_pool();

// The cgroups whose limits the idle memory must leave room under.
void set_cgroup_caps(std::vector<CgroupCap> caps);

// Rounded up to whole cache lines, so that threads do not share one.
constexpr Index padded(Index bytes) { return (bytes + kCacheLine - 1) / kCacheLine * kCacheLine; }

}  // namespace nd
