// Runs the chunks of a job on the calling thread and on whichever workers turn up in time.
#pragma once

#include "dtype.h"

namespace nd {

constexpr int kMaxThreads = 1024;
constexpr Index kMaxChunks = 1 << 16;

// How many of `limit` threads pay off for a job that reads and writes this many bytes.
int useful_threads(Index bytes, int limit);

// Equal ranges of rows; the last may be shorter.
struct RowChunks {
    Index rows, rows_per_chunk;

    Index count() const { return (rows + rows_per_chunk - 1) / rows_per_chunk; }
    Index first(Index chunk) const { return chunk * rows_per_chunk; }
    Index end(Index chunk) const { return first(chunk + 1) < rows ? first(chunk + 1) : rows; }
};

// For work whose result does not depend on how it is split.
RowChunks balanced_chunks(Index rows, Index bytes, int threads);

using ChunkFunction = void (*)(const void* context, Index chunk, int slot);
void run_chunks(Index chunks, int threads, ChunkFunction function, const void* context);

// Calls body(chunk, slot) once for each chunk. No two threads share a slot, and slots are below
// `threads`, so they can index scratch memory. The body must not throw.
template <class Body>
void parallel_for(Index chunks, int threads, const Body& body) {
    const auto call = [](const void* context, Index chunk, int slot) {
        (*static_cast<const Body*>(context))(chunk, slot);
    };
    run_chunks(chunks, threads, call, &body);
}

}  // namespace nd
