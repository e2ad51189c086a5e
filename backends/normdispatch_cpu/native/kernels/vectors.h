// Arithmetic and shuffles on single vectors. A product's tiles are not whole packs.
#pragma once

#include <utility>

#include "exponential.h"

namespace nd::ND_ISA {
namespace {

#define ND_UNROLL _Pragma("GCC unroll 32")

template <class C>
constexpr int kLanes = kVectorBytes / sizeof(C);

template <class C>
constexpr C kHidden = -C(__builtin_inf());

// A running maximum starts here and not at -inf, so that subtracting it from a hidden logit makes no NaN.
template <class C>
constexpr C kLowest = C(sizeof(C) == 4 ? -__FLT_MAX__ : -__DBL_MAX__);

ND_INLINE Index greater(Index a, Index b) { return a > b ? a : b; }
ND_INLINE Index clamped(Index value, Index low, Index high) { return smaller(greater(value, low), high); }
ND_INLINE Index divide_up(Index count, Index unit) { return (count + unit - 1) / unit; }
ND_INLINE Index round_up(Index count, Index unit) { return divide_up(count, unit) * unit; }

template <class C>
ND_INLINE Vector<C> splat(C value) {
    return broadcast(value).low;
}

template <class C>
ND_INLINE Vector<C> get(const C* source) {
    return read<Vector<C>>(source);
}

// Unlike memcpy, this store cannot alias pointers and sizes, which therefore stay in registers.
template <class C>
ND_INLINE void put(C* target, Vector<C> value) {
    typedef C Unaligned __attribute__((vector_size(kVectorBytes), aligned(sizeof(C))));
    *reinterpret_cast<Unaligned*>(target) = value;
}

template <class C>
ND_INLINE void fill(C* target, Index count, C value) {
    for (Index i = 0; i < count; ++i) target[i] = value;
}

template <class C>
ND_INLINE Vector<C> lane_numbers() {
    static constexpr C numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return get(numbers);
}

template <class C>
ND_INLINE C lane_sum(Vector<C> lanes) {
    const Short<C> folded = fold<C>(lanes), copies[] = {folded, folded, folded, folded};
    return sum_each(copies)[0];
}

template <class C, int Run, int Offset, int... Lane>
ND_INLINE Vector<C> alternate(Vector<C> a, Vector<C> b, std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, (Lane + Offset + (Lane & Run ? kLanes<C> - Run : 0))...);
#else
    return __builtin_shuffle(a, b, Vector<Bits<C>>{(Lane + Offset + (Lane & Run ? kLanes<C> - Run : 0))...});
#endif
}

// Takes runs of lanes from `a` and `b` in turn: the even runs for an offset of 0, and the odd ones for `Run`.
template <class C, int Run, int Offset>
ND_INLINE Vector<C> alternate(Vector<C> a, Vector<C> b) {
    return alternate<C, Run, Offset>(a, b, std::make_integer_sequence<int, kLanes<C>>{});
}

template <class C, int Run = 1>
ND_INLINE void transpose_square(Vector<C> (&rows)[kLanes<C>]) {
    ND_UNROLL
    for (int i = 0; i < kLanes<C>; ++i) {
        if (i & Run) continue;
        const Vector<C> a = rows[i], b = rows[i | Run];
        rows[i] = alternate<C, Run, 0>(a, b);
        rows[i | Run] = alternate<C, Run, Run>(a, b);
    }
    if constexpr (2 * Run < kLanes<C>) transpose_square<C, 2 * Run>(rows);
}

// Takes load(i) for each lane i, and calls store(i, vector) with those vectors transposed.
template <class C, class Load, class Store>
ND_INLINE void move_square(Load load, Store store) {
    Vector<C> square[kLanes<C>];
    ND_UNROLL
    for (int i = 0; i < kLanes<C>; ++i) square[i] = load(i);
    transpose_square<C>(square);
    ND_UNROLL
    for (int i = 0; i < kLanes<C>; ++i) store(i, square[i]);
}

// Both arrays must have room for whole squares of lanes.
template <class C>
void transpose(const C* source, Index source_stride, Index rows, Index columns, C* target, Index target_stride) {
    for (Index row = 0; row < rows; row += kLanes<C>) {
        for (Index column = 0; column < columns; column += kLanes<C>) {
            const C* from = source + row * source_stride + column;
            C* to = target + column * target_stride + row;
            move_square<C>([=](int i) ND_INLINE_LAMBDA { return get(from + i * source_stride); },
                           [=](int i, Vector<C> lanes) ND_INLINE_LAMBDA { put(to + i * target_stride, lanes); });
        }
    }
}

template <class C>
constexpr int kShortLanes = sizeof(Short<C>) / sizeof(C);

// Lane i of the result is the sum of the lanes of rows[i].
template <class C>
ND_INLINE Short<C> lane_sums(const Vector<C> (&rows)[kShortLanes<C>]) {
    const Vector<C> first = alternate<C, 1, 0>(rows[0], rows[1]) + alternate<C, 1, 1>(rows[0], rows[1]);
    if constexpr (kShortLanes<C> == 2) {
        return fold<C>(first);
    } else {
        const Vector<C> second = alternate<C, 1, 0>(rows[2], rows[3]) + alternate<C, 1, 1>(rows[2], rows[3]);
        return fold<C>(alternate<C, 2, 0>(first, second) + alternate<C, 2, 2>(first, second));
    }
}

}  // namespace
}  // namespace nd::ND_ISA
