// Choosing between lanes. Flags are a pack whose lanes have every bit set, or none.
#pragma once

#include "rows.h"

namespace nd::ND_ISA {

template <class C>
using Bits = std::conditional_t<sizeof(C) == 8, std::uint64_t, std::uint32_t>;

// a < b; false for a NaN.
template <class C>
ND_INLINE Pack<C> less(Pack<C> a, Pack<C> b) {
    return {(Vector<C>)(a.low < b.low), (Vector<C>)(a.high < b.high)};
}

// a != b; true for a NaN.
template <class C>
ND_INLINE Pack<C> differs(Pack<C> a, Pack<C> b) {
    return {(Vector<C>)(a.low != b.low), (Vector<C>)(a.high != b.high)};
}

// `values` where flagged, and zero elsewhere.
template <class C>
ND_INLINE Pack<C> only(Pack<C> flags, Pack<C> values) {
    using B = Vector<Bits<C>>;
    return {(Vector<C>)((B)flags.low & (B)values.low), (Vector<C>)((B)flags.high & (B)values.high)};
}

// Zero where flagged, and `values` elsewhere.
template <class C>
ND_INLINE Pack<C> except(Pack<C> flags, Pack<C> values) {
    using B = Vector<Bits<C>>;
    return {(Vector<C>)(~(B)flags.low & (B)values.low), (Vector<C>)(~(B)flags.high & (B)values.high)};
}

template <class C>
ND_INLINE Pack<C> choose(Pack<C> flags, Pack<C> chosen, Pack<C> other) {
    using B = Vector<Bits<C>>;
    const Pack<C> a = only(flags, chosen), b = except(flags, other);
    return {(Vector<C>)((B)a.low | (B)b.low), (Vector<C>)((B)a.high | (B)b.high)};
}

// The larger value, or `b` if either is NaN.
template <class V>
ND_INLINE V larger_lanes(V a, V b) {
    // With a constant operand, GCC would compare and blend.
#if defined(ND_ISA_avx2)
    if constexpr (std::is_same_v<V, Floats>) return _mm256_max_ps(a, b);
#elif defined(ND_ISA_baseline) && defined(__SSE2__)
    if constexpr (std::is_same_v<V, Floats>) return _mm_max_ps(a, b);
#endif
    return a > b ? a : b;
}

template <class C>
ND_INLINE Pack<C> larger(Pack<C> a, Pack<C> b) {
    return {larger_lanes(a.low, b.low), larger_lanes(a.high, b.high)};
}

template <class C, int Bytes = kVectorBytes>
ND_INLINE C largest_lane(Vector<C, Bytes> lanes) {
    if constexpr (Bytes == 2 * sizeof(C)) {
        return lanes[0] > lanes[1] ? lanes[0] : lanes[1];
    } else {
        Vector<C, Bytes / 2> halves[2];
        __builtin_memcpy(halves, &lanes, Bytes);
        return largest_lane<C, Bytes / 2>(larger_lanes(halves[0], halves[1]));
    }
}

template <class C>
ND_INLINE bool all_set(Pack<C> flags) {
    const Words both = (Words)flags.low & (Words)flags.high;
#if defined(ND_ISA_avx512)
    return _mm512_movepi32_mask((__m512i)both) == 0xffff;
#elif defined(ND_ISA_avx2)
    return _mm256_movemask_ps((__m256)both) == 0xff;
#elif defined(__SSE2__)
    return _mm_movemask_ps((__m128)both) == 0xf;
#else
    const auto halves = (Vector<std::uint64_t>)both;
    return ~(halves[0] & halves[1]) == 0;
#endif
}

// Flags the first `count` lanes of a pack.
template <class C>
ND_INLINE Pack<C> first_lanes(Index count) {
    static constexpr C positions[] = {0,  1,  2,  3,  4,  5,  6,  7,  8,  9,  10, 11, 12, 13, 14, 15,
                                      16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31};
    static_assert(Pack<C>::size <= kMaxPackSize && sizeof positions == kMaxPackSize * sizeof(C));
    return less(load(positions, Whole{}), broadcast(C(count)));
}

template <class Element, class Flag>
void flag_elements(const Element* source, Element value_bits, Index count, bool narrow, Flag* flags) {
    const auto flag = [=](Index i) ND_INLINE_LAMBDA {
        return -Flag(Element(read<Element>(source + i) & value_bits) != 0);
    };
    if (narrow) {
        for (Index i = 0; i < count; ++i) flags[i] &= flag(i);
    } else {
        for (Index i = 0; i < count; ++i) flags[i] = flag(i);
    }
}

inline void flag_nonzero(const void* source, MaskType type, Index count, bool narrow, Dtype compute, void* flags) {
    const auto run = [&](auto element) {
        using Element = decltype(element);
        const Element* elements = static_cast<const Element*>(source);
        const Element value_bits = Element(-1) >> (type.floating ? 1 : 0);  // -0.0 is zero too
        if (compute == Dtype::float64) {
            flag_elements(elements, value_bits, count, narrow, static_cast<Bits<double>*>(flags));
        } else {
            flag_elements(elements, value_bits, count, narrow, static_cast<Bits<float>*>(flags));
        }
    };
    if (type.bytes == 1) return run(std::uint8_t{});
    if (type.bytes == 2) return run(std::uint16_t{});
    if (type.bytes == 4) return run(std::uint32_t{});
    run(std::uint64_t{});
}

}  // namespace nd::ND_ISA
