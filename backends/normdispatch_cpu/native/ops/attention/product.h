// The register kernel, which does every matrix product of prefill and backward:
//
//   c[row][column] (+)= sum over i of a[row][i] * b[i][column]
//
// Elements of `a` are broadcast, so it may lie either way round. `b` and `c` have whole vectors along their rows.
#pragma once

#include "prefetcher.h"

namespace nd::ND_ISA {
namespace {

// The sums take 24 of 32 registers, or 12 of 16. SSE has no fused multiply-add, and needs a spare register.
#if defined(ND_ISA_avx512) || defined(ND_ISA_neon)
constexpr int kTileVectors = 3, kProductRows = 8;
#elif defined(ND_ISA_avx2)
constexpr int kTileVectors = 3, kProductRows = 4;
#else
constexpr int kTileVectors = 2, kProductRows = 4;
#endif

// The operand whose zeros must take no part, because the other holds a NaN or an infinity.
enum class Zeros { multiply, skip_in_a, skip_in_b };

template <class C>
struct Product {
    const C* a;
    Index a_row_stride, a_depth_stride;
    const C* b;
    Index b_stride;
    C* c;
    Index c_stride;
    Index rows, depth, vectors;
    bool adds = false;
    const C* factors = nullptr;  // for each column; `c` is multiplied by them before it is added to
    Zeros zeros = Zeros::multiply;
};

template <class C, int Rows, int Vectors>
ND_INLINE void store_sums(const Product<C>& p, Vector<C> (&sums)[Rows][Vectors], Index row, Index column) {
    C* c = p.c + row * p.c_stride + column;
    const Index stride = p.c_stride;
    if (p.adds) {
        ND_UNROLL
        for (int v = 0; v < Vectors; ++v) {
            const Vector<C> factor = p.factors ? get(p.factors + column + v * kLanes<C>) : splat(C(1));
            ND_UNROLL
            for (int r = 0; r < Rows; ++r) {
                C* target = c + r * stride + v * kLanes<C>;
                put(target, multiply_add(get(target), factor, sums[r][v]));
            }
        }
        return;
    }
    ND_UNROLL
    for (int r = 0; r < Rows; ++r) {
        ND_UNROLL
        for (int v = 0; v < Vectors; ++v) put(c + r * stride + v * kLanes<C>, sums[r][v]);
    }
}

// Takes the rows from `row` on. The sums start from zero, so that a long sum is made of short ones.
template <class C, int Rows, int Vectors, Zeros Skipped = Zeros::multiply>
__attribute__((noinline)) void multiply_strip(const Product<C>& p, Index row, Index column, Prefetcher& prefetcher) {
    const Index row_stride = p.a_row_stride, depth_stride = p.a_depth_stride, b_stride = p.b_stride;
    for (; row + Rows <= p.rows; row += Rows) {
        prefetcher.step();
        Vector<C> sums[Rows][Vectors] = {};
        const C *a = p.a + row * row_stride, *b = p.b + column;
        Index left = p.depth;
        do {
            Vector<C> lanes[Vectors];
            ND_UNROLL
            for (int v = 0; v < Vectors; ++v) lanes[v] = get(b + v * kLanes<C>);
            ND_UNROLL
            for (int r = 0; r < Rows; ++r) {
                const Vector<C> element = splat(a[r * row_stride]);
                ND_UNROLL
                for (int v = 0; v < Vectors; ++v) {
                    const Vector<C> sum = multiply_add(element, lanes[v], sums[r][v]);
                    if constexpr (Skipped == Zeros::multiply) sums[r][v] = sum;
                    if constexpr (Skipped == Zeros::skip_in_a) sums[r][v] = element != 0 ? sum : sums[r][v];
                    if constexpr (Skipped == Zeros::skip_in_b) sums[r][v] = lanes[v] != 0 ? sum : sums[r][v];
                }
            }
            a += depth_stride;
            b += b_stride;
        } while (--left);
        store_sums<C, Rows, Vectors>(p, sums, row, column);
    }
    if constexpr (Rows > 1) {
        if (row < p.rows) multiply_strip<C, Rows / 2, Vectors, Skipped>(p, row, column, prefetcher);
    }
}

template <class C, int Vectors = kTileVectors>
ND_INLINE void multiply_columns(const Product<C>& p, Index vectors, Index column, Prefetcher& prefetcher) {
    if (vectors == Vectors) return multiply_strip<C, kProductRows, Vectors>(p, 0, column, prefetcher);
    if constexpr (Vectors > 1) multiply_columns<C, Vectors - 1>(p, vectors, column, prefetcher);
}

// The depth is at least 1.
template <class C>
void multiply(Prefetcher& prefetcher, const Product<C>& p) {
    for (Index done = 0, vectors = 1; done < p.vectors; done += vectors) {
        const Index column = done * kLanes<C>, left = p.vectors - done;
        if (p.zeros == Zeros::skip_in_a) {
            multiply_strip<C, 4, 1, Zeros::skip_in_a>(p, 0, column, prefetcher);
        } else if (p.zeros == Zeros::skip_in_b) {
            multiply_strip<C, 4, 1, Zeros::skip_in_b>(p, 0, column, prefetcher);
        } else {
            // A strip of one vector loads as often as it multiplies, so two narrower strips are faster.
            vectors = left == kTileVectors + 1 ? (left + 1) / 2 : smaller(left, kTileVectors);
            multiply_columns(p, vectors, column, prefetcher);
        }
    }
}

}  // namespace
}  // namespace nd::ND_ISA
