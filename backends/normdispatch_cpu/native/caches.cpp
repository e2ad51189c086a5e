#include "caches.h"

#include <atomic>

namespace nd {
namespace {

// These serve where the system does not tell the sizes.
std::atomic<Index> second_level{1 << 20}, last_level{32 << 20};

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

}  // namespace

CacheSizes cache_sizes() { return {second_level, last_level}; }

void set_cache_sizes(CacheSizes sizes) {
    second_level = sizes.second_level;
    last_level = sizes.last_level;
}

bool worth_streaming(Index bytes, int max_threads) {
    static const int min_threads = is_skylake_server() ? kMinSkylakeStreamingThreads : 1;
    // Other cores and virtual machines use the cache too. On an AMD Zen 4 streaming wins once a job fills half of it.
    return bytes >= last_level / 2 && max_threads >= min_threads;
}

bool can_stream(const void* output, Index row_bytes) {
    return reinterpret_cast<std::uintptr_t>(output) % kCacheLine == 0 && row_bytes % kCacheLine == 0;
}

}  // namespace nd
