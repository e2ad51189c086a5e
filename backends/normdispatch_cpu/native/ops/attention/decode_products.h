// The two products of decoding. A few rows cannot fill a vector, so here the lanes run along the head.
#pragma once

#include "product.h"

namespace nd::ND_ISA {
namespace {

// Rows that share each load of a key or a value. Four vectors of sums for each must fit in the registers.
constexpr int kDecodeRows = kProductRows == 8 ? 4 : 2;

// Consecutive keys or values of one head, in whole vectors. They are in the cache itself, or in a packed copy.
struct CacheRows {
    const char* first;
    Index stride, count, vectors;  // the stride is in bytes
    Dtype dtype;
    Index ahead;  // how many bytes on to prefetch
};

template <class T>
ND_INLINE Vector<Compute<T>> get_cached(const char* row, Index vector, Index ahead) {
    const T* source = reinterpret_cast<const T*>(row) + vector * kLanes<Compute<T>>;
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(source) + ahead));
    if constexpr (sizeof(T) == 2) {
        return decode(source);
    } else {
        return get(source);
    }
}

// scores[row][key] = queries[row] . keys[key]. It may write up to three entries past a row's last key.
template <class T, int Rows = kDecodeRows, class C = Compute<T>>
void score_keys(const CacheRows keys, const C* queries, Index query_stride, Index rows, C* scores, Index score_stride) {
    constexpr int together = kShortLanes<C>;
    for (; rows >= Rows; rows -= Rows, queries += Rows * query_stride, scores += Rows * score_stride) {
        for (Index key = 0; key < keys.count; key += together) {
            const char* sources[together];
            ND_UNROLL
            for (int k = 0; k < together; ++k) sources[k] = keys.first + smaller(key + k, keys.count - 1) * keys.stride;
            Vector<C> sums[Rows][together] = {};
            Index v = 0;
            do {
                ND_UNROLL
                for (int k = 0; k < together; ++k) {
                    const Vector<C> lanes = get_cached<T>(sources[k], v, keys.ahead);
                    ND_UNROLL
                    for (int r = 0; r < Rows; ++r) {
                        sums[r][k] = multiply_add(get(queries + r * query_stride + v * kLanes<C>), lanes, sums[r][k]);
                    }
                }
            } while (++v < keys.vectors);
            ND_UNROLL
            for (int r = 0; r < Rows; ++r) {
                const Short<C> totals = lane_sums<C>(sums[r]);
                __builtin_memcpy(scores + r * score_stride + key, &totals, sizeof totals);
            }
        }
    }
    if constexpr (Rows > 1) {
        if (rows) score_keys<T, Rows - 1>(keys, queries, query_stride, rows, scores, score_stride);
    }
}

template <class C>
struct WeightedRows {
    const C* weights;
    Index weight_stride;
    C* sums;
    Index sum_stride;
};

template <class T, int Rows, int Vectors, bool SkipsZeros, class C>
ND_INLINE void add_value_strip(const CacheRows& values, const WeightedRows<C>& rows, Index first_vector) {
    Vector<C> sums[Rows][Vectors] = {};
    Index key = 0;
    do {
        Vector<C> lanes[Vectors];
        ND_UNROLL
        for (int v = 0; v < Vectors; ++v) {
            lanes[v] = get_cached<T>(values.first + key * values.stride, first_vector + v, values.ahead);
        }
        ND_UNROLL
        for (int r = 0; r < Rows; ++r) {
            const Vector<C> weight = splat(rows.weights[r * rows.weight_stride + key]);
            ND_UNROLL
            for (int v = 0; v < Vectors; ++v) {
                const Vector<C> value = !SkipsZeros ? lanes[v] : weight != 0 ? lanes[v] : Vector<C>{};
                sums[r][v] = multiply_add(weight, value, sums[r][v]);
            }
        }
    } while (++key < values.count);
    ND_UNROLL
    for (int r = 0; r < Rows; ++r) {
        ND_UNROLL
        for (int v = 0; v < Vectors; ++v) {
            C* target = rows.sums + r * rows.sum_stride + (first_vector + v) * kLanes<C>;
            put(target, get(target) + sums[r][v]);
        }
    }
}

// sums[row] += weights[row] * values. With `SkipsZeros`, a NaN or an infinity under a weight of 0 takes no part.
template <class T, bool SkipsZeros, int Rows = SkipsZeros ? 1 : kDecodeRows, class C = Compute<T>>
void add_values(const CacheRows values, WeightedRows<C> rows, Index count) {
    for (; count >= Rows; count -= Rows) {
        Index v = 0;
        for (; v + 4 <= values.vectors; v += 4) add_value_strip<T, Rows, 4, SkipsZeros>(values, rows, v);
        for (; v < values.vectors; ++v) add_value_strip<T, Rows, 1, SkipsZeros>(values, rows, v);
        rows.weights += Rows * rows.weight_stride;
        rows.sums += Rows * rows.sum_stride;
    }
    if constexpr (Rows > 1) {
        if (count) add_values<T, SkipsZeros, Rows - 1>(values, rows, count);
    }
}

}  // namespace
}  // namespace nd::ND_ISA
