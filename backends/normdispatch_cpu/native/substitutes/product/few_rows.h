// Products of a few rows, as in decoding. They read b once, in the order in which it lies, and widen it in registers.
#pragma once

#include "taps.h"

namespace nd::ND_ISA {
namespace {

// Calls visit(std::integral_constant) with a count of up to Most.
template <int Most, class Visit>
ND_INLINE void with_count(Index count, Visit visit) {
    if constexpr (Most > 1) {
        if (count < Most) return with_count<Most - 1>(count, visit);
    }
    visit(std::integral_constant<int, Most>{});
}

template <class T, int Rows, int Terms>
ND_INLINE void add_terms(const Product& product, Index term, Index gap, Range columns, float* sums, Index stride) {
    const Index depth = product.depth, step = gap * product.b.row_stride;
    const float* a = static_cast<const float*>(product.a.data) + term;
    const T* b = static_cast<const T*>(product.b.data) + term * product.b.row_stride;
    for_each_pack<float>(columns.end - columns.first, [&](Index offset, auto count) ND_INLINE_LAMBDA {
        const Index column = columns.first + offset;
        Pack<float> totals[Rows] = {};
        ND_UNROLL
        for (int i = 0; i < Terms; ++i) {
            prefetch<Cache::first_level>(b + i * step + column, kPrefetchBytes / 2 / sizeof(T));
            const Pack<float> values = load(b + i * step + column, count);
            ND_UNROLL
            for (int row = 0; row < Rows; ++row)
                totals[row] = multiply_add(broadcast(a[row * depth + i * gap]), values, totals[row]);
        }
        ND_UNROLL
        for (int row = 0; row < Rows; ++row) {
            float* sum = sums + row * stride + column;
            store(sum, load(sum, Whole{}) + totals[row], Whole{});
        }
    });
}

void add_rows(const Product& product, Range terms, Range columns, float* sums, Index stride) {
    constexpr int together = 8;
    for (Index row = 0; row < product.rows; ++row) {
        fill(sums + row * stride + columns.first, round_up(columns.end - columns.first, 2 * kWidth), 0.f);
    }
    with_type<float>(product.b.dtype, [&](auto element) {
        with_count<kFewRows>(product.rows, [&](auto rows) {
            using T = decltype(element);
            // The rows that are read together lie far apart, so that each is part of a long stream.
            const Index gap = (terms.end - terms.first) / together;
            for (Index i = 0; i < gap; ++i)
                add_terms<T, rows, together>(product, terms.first + i, gap, columns, sums, stride);
            for (Index term = terms.first + gap * together; term < terms.end; ++term)
                add_terms<T, rows, 1>(product, term, 1, columns, sums, stride);
        });
    });
}

void dot_columns(const Product& product, Range columns, float* sums, Index stride) {
    const Index depth = product.depth;
    with_type<float>(product.b.dtype, [&](auto element) {
        using T = decltype(element);
        for (Index column = columns.first; column < columns.end; ++column) {
            const T* b = static_cast<const T*>(product.b.data) + column * product.b.column_stride;
            for (Index row = 0; row < product.rows; ++row) {
                const float* a = static_cast<const float*>(product.a.data) + row * depth;
                const Short<float> lanes =
                    sum_row<float>(depth, [&](Index i, auto count, Pack<float> sum) ND_INLINE_LAMBDA {
                        prefetch(b + i, 2 * kPrefetchBytes / sizeof(T));
                        return multiply_add(load(a + i, count), load(b + i, count), sum);
                    });
                sums[row * stride + column] = (lanes[0] + lanes[1]) + (lanes[2] + lanes[3]);
            }
        }
    });
}

}  // namespace
}  // namespace nd::ND_ISA
