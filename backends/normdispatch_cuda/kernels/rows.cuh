// Rows of a matrix on a block: x runs along a row, and y over rows. geometry.py chooses the block.
#pragma once

#include "memory.cuh"

constexpr int kMostThreads = 512;
constexpr int kWarp = 32;
// The chunks of a row that a thread keeps in registers. A wider row's further chunks are read again, from the cache.
constexpr int kKept = 4;

DEVICE Index row_of_thread() { return Index(blockIdx.x) * blockDim.y + threadIdx.y; }

template <int N>
DEVICE int elements_before(Index end, Index column) {
    return end - column >= N ? N : end > column ? int(end - column) : 0;
}

// A thread's sum over a row of any width, in which float32 would drift. Only the further chunks pay for it.
using LongSum = double;

// A thread's share of a row. A row past the last has no elements, but its threads still meet the barriers.
template <int N>
struct Row {
    Index start, width;
    unsigned thread = threadIdx.x;

    DEVICE Row(Index row, Index rows, Index row_width) : start(row * row_width), width(row < rows ? row_width : 0) {}
    DEVICE int column(int item) const { return int(item * blockDim.x + thread) * N; }
    DEVICE int step() const { return int(blockDim.x) * N; }
    DEVICE int count(Index column) const { return elements_before<N>(width, column); }
};

struct Sum {
    template <class T>
    DEVICE T operator()(T a, T b) const { return a + b; }
};

struct Largest {
    DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Over the threads of a row, in a fixed order; each gets the result. Every thread of the block must call it.
// blockDim.x is a power of two up to a warp, or a multiple of a warp.
template <class T, int N, class Combine = Sum>
DEVICE Values<T, N> reduce_row(Values<T, N> values, Combine combine = {}) {
    UNROLLED for (int distance = kWarp / 2; distance > 0; distance /= 2) {
        if (distance >= int(blockDim.x)) continue;
        UNROLLED for (int i = 0; i < N; ++i) values[i] = combine(values[i], __shfl_xor_sync(~0u, values[i], distance));
    }
    if (blockDim.x <= kWarp) return values;

    __shared__ Values<T, N> of_warps[kMostThreads / kWarp];
    const int warps = blockDim.x / kWarp, first = threadIdx.y * warps;
    __syncthreads();  // an earlier reduction may still be reading
    if (threadIdx.x % kWarp == 0) of_warps[first + threadIdx.x / kWarp] = values;
    __syncthreads();
    values = of_warps[first];
    for (int warp = 1; warp < warps; ++warp) {
        UNROLLED for (int i = 0; i < N; ++i) values[i] = combine(values[i], of_warps[first + warp][i]);
    }
    return values;
}

template <class Combine = Sum>
DEVICE float reduce_row(float value, Combine combine = {}) {
    return reduce_row(Floats<1>{{value}}, combine)[0];
}

// Over the rows of a block, in a fixed order; its first row gets the result. Every thread of the block must call it.
template <class T, int N>
DEVICE Values<T, N> reduce_columns(Values<T, N> values) {
    __shared__ T of_threads[N][kMostThreads];
    const int thread = threadIdx.y * blockDim.x + threadIdx.x;
    for (int rows = blockDim.y; rows > 1;) {
        const int half = (rows + 1) / 2, y = threadIdx.y;
        __syncthreads();
        if (y >= half && y < rows) {
            UNROLLED for (int i = 0; i < N; ++i) of_threads[i][thread] = values[i];
        }
        __syncthreads();
        if (y + half < rows) {
            UNROLLED for (int i = 0; i < N; ++i) values[i] += of_threads[i][thread + half * blockDim.x];
        }
        rows = half;
    }
    return values;
}
