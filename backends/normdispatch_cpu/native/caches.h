// The sizes of the processor's caches, and when to write past them.
//
// They may decide only what changes no bit of a result, so never the order of a sum.
#pragma once

#include "dtype.h"

namespace nd {

// In bytes: the cache of one core, and the part of the shared one that this process can count on.
struct CacheSizes {
    Index second_level, last_level;
};

CacheSizes cache_sizes();
void set_cache_sizes(CacheSizes sizes);

// Whether outputs should bypass the cache, given how many bytes their job reads and writes.
bool worth_streaming(Index bytes, int max_threads);
bool can_stream(const void* output, Index row_bytes);

}  // namespace nd
