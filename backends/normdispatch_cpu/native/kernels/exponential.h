// exp(x) for x <= 0, as 2^n * exp(r) with n = round(x / ln 2) and r = x - n ln 2, so that |r| <= 0.35.
#pragma once

#include "flags.h"

namespace nd::ND_ISA {

template <class C>
struct Exponential;

// `cutoff` is below the tolerances' floor, yet leaves room to divide by a row's sum without making a
// subnormal, which is slow. `ln2_high` is short enough for its product with n to be exact.
template <>
struct Exponential<float> {
    static constexpr int degree = 6, fraction_bits = 23, bias = 127;
    static constexpr float cutoff = -70, ln2_high = 0x1.62e4p-1f, ln2_low = 0x1.7f7d1cp-20f;
};

template <>
struct Exponential<double> {
    static constexpr int degree = 12, fraction_bits = 52, bias = 1023;
    static constexpr double cutoff = -670, ln2_high = 0x1.62e42fefp-1, ln2_low = 0x1.473de6af278edp-34;
};

// The terms of Taylor's series from `Power` on, divided by r^Power.
template <class C, int Power = 0, std::int64_t Factorial = 1>
ND_INLINE Pack<C> exponential_series(Pack<C> r) {
    const Pack<C> coefficient = broadcast(C(1.0 / Factorial));
    if constexpr (Power == Exponential<C>::degree) {
        return coefficient;
    } else {
        return multiply_add(exponential_series<C, Power + 1, Factorial * (Power + 1)>(r), r, coefficient);
    }
}

// Zero below the cutoff, and NaN for a NaN. The cutoff's exponential must not be subnormal.
template <class C>
ND_INLINE Pack<C> exponential(Pack<C> x, C cutoff = Exponential<C>::cutoff) {
    using E = Exponential<C>;
    using B = Vector<Bits<C>>;
    const Pack<C> underflows = less(x, broadcast(cutoff));
    if (all_set(underflows)) return broadcast(C(0));
    // Adding this rounds to an integer, and leaves the exponent field of 2^n in the lowest bits.
    const Pack<C> rounder = broadcast(C((Bits<C>(3) << (E::fraction_bits - 1)) + E::bias));
    const Pack<C> rounded = multiply_add(x, broadcast(C(1.4426950408889634)), rounder);
    const Pack<C> n = rounded - rounder;
    const Pack<C> r = multiply_add(n, broadcast(-E::ln2_low), multiply_add(n, broadcast(-E::ln2_high), x));
    const Pack<C> power{(Vector<C>)((B)rounded.low << E::fraction_bits),
                        (Vector<C>)((B)rounded.high << E::fraction_bits)};
    return except(underflows, exponential_series(r) * power);
}

}  // namespace nd::ND_ISA
