// Per-column parameters on their way into a kernel, and their gradients on the way out.
#pragma once

#include "../kernel_table.h"
#include "rows.h"

namespace nd::ND_ISA {

inline void widen(const void* source, Dtype dtype, double offset, Index count, void* target) {
    with_type(dtype, [=](auto element) {
        using T = decltype(element);
        using C = Compute<T>;
        const Pack<C> offsets = broadcast(C(offset));
        for_each_pack<C>(count, [&](Index i, auto n) ND_INLINE_LAMBDA {
            store(static_cast<C*>(target) + i, load(static_cast<const T*>(source) + i, n) + offsets, n);
        });
    });
}

inline void pair_lanes(float* values, Index count) {
    static_assert(kPairedWidthMultiple % Pack<float>::size == 0);
    for (float* pack = values; pack < values + count; pack += Pack<float>::size) {
        float ordered[Pack<float>::size];
        __builtin_memcpy(ordered, pack, sizeof ordered);
        for (int lane = 0; lane < kFloatLanes; ++lane) {
            pack[lane] = ordered[2 * lane];
            pack[kFloatLanes + lane] = ordered[2 * lane + 1];
        }
    }
}

inline void merge_sums(double* sums, Index parts, Index stride, Index count, Dtype dtype, void* target) {
    for (Index part = 1; part < parts; ++part) {
        for (Index i = 0; i < count; ++i) sums[i] += sums[part * stride + i];
    }
    with_type(dtype, [=](auto element) {
        using T = decltype(element);
        using C = Compute<T>;
        constexpr Index block = 256;
        C narrowed[block];
        for (Index first = 0; first < count; first += block) {
            const Index length = smaller(block, count - first);
            for (Index i = 0; i < length; ++i) narrowed[i] = C(sums[first + i]);
            for_each_pack<C>(length, [&](Index i, auto n) ND_INLINE_LAMBDA {
                store(static_cast<T*>(target) + first + i, load(narrowed + i, n), n);
            });
        }
    });
}

inline void clear(ColumnSums columns, Index width, Dtype compute) {
    if (!columns.sums) return;
    __builtin_memset(columns.sums, 0, width * sizeof(double));
    __builtin_memset(columns.recent, 0, width * size_of(compute));
}

// Moves the recent rows' sums into the float64 ones, before they have enough terms to drift.
template <class C>
void flush(ColumnSums columns, Index width) {
    if (!columns.sums) return;
    C* recent = static_cast<C*>(columns.recent);
    for (Index i = 0; i < width; ++i) {
        columns.sums[i] += recent[i];
        recent[i] = 0;
    }
}

inline void flush_sums(ColumnSums columns, Index width, Dtype compute) {
    (compute == Dtype::float64 ? flush<double> : flush<float>)(columns, width);
}

inline double add_up(const double* values, Index count) {
    const Short<double> lanes = sum_row<double>(
        count, [=](Index i, auto n, Pack<double> sum) ND_INLINE_LAMBDA { return sum + load(values + i, n); });
    return lanes[0] + lanes[1];
}

}  // namespace nd::ND_ISA
