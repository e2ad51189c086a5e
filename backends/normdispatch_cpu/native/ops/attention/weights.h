// From a score to a weight: the soft cap, the exponential and dropout.
#pragma once

#include "kernels/vectors.h"
#include "table.h"

namespace nd::ND_ISA {
namespace {

constexpr double kLog2E = 1.4426950408889634;

// Adding this rounds to an integer n, and leaves the exponent field of 2^n in the lowest bits.
template <class C>
constexpr C kRounder = C((Bits<C>(3) << (Exponential<C>::fraction_bits - 1)) + Exponential<C>::bias);

template <class C>
ND_INLINE Vector<C> power_of_two(Vector<C> rounded) {
    return (Vector<C>)((Vector<Bits<C>>)rounded << Exponential<C>::fraction_bits);
}

// exp(x) = power * (1 + rest), where `rest` is accurate even if it is tiny.
template <class C>
struct SplitExponential {
    Vector<C> power, rest;
};

template <class C>
ND_INLINE SplitExponential<C> split_exponential(Vector<C> x) {
    using E = Exponential<C>;
    const Vector<C> rounded = multiply_add(x, splat(C(kLog2E)), splat(kRounder<C>)), n = rounded - kRounder<C>;
    const Vector<C> r = multiply_add(n, splat(-E::ln2_low), multiply_add(n, splat(-E::ln2_high), x));
    return {power_of_two<C>(rounded), exponential_series<C, 1>({r, r}).low * r};
}

ND_INLINE Floats polynomial(Floats x, const float (&coefficients)[6], float factor = 1) {
    Floats sum = splat(coefficients[5] * factor);
    ND_UNROLL
    for (int i = 4; i >= 0; --i) sum = multiply_add(sum, x, splat(coefficients[i] * factor));
    return sum;
}

// exp(x) for x <= 0: zero below the cutoff, and NaN for a NaN. The polynomials are minimax fits of 2^f, to 1.1e-7.
ND_INLINE Floats weight_of(Floats x) {
    const Floats cutoff = splat(Exponential<float>::cutoff), log2e = splat(float(kLog2E));
#if defined(ND_ISA_avx512)
    constexpr float from_zero_to_one[] = {1, 0.693151295f, 0.240164444f, 0.055799935f, 0.00901699997f, 0.00186714449f};
    const Floats exponent = x * log2e;
    const Floats fraction = _mm512_reduce_ps(exponent, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    const __mmask16 kept = _mm512_cmp_ps_mask(x, cutoff, _CMP_NLT_UQ);
    return _mm512_maskz_scalef_ps(kept, polynomial(fraction, from_zero_to_one), exponent);
#else
    constexpr float about_zero[] = {1, 0.693147004f, 0.240222424f, 0.0555073395f, 0.00967151765f, 0.00132647355f};
    // The power is too small by 2^26, so that its exponent field is 0 at the cutoff. The polynomial makes up for that.
    constexpr float rounder = kRounder<float> - 26;
    static_assert(int(Exponential<float>::cutoff * kLog2E - 0.5) == 26 - Exponential<float>::bias);
    x = larger_lanes(cutoff, x);
    const Floats rounded = multiply_add(x, log2e, splat(rounder));
    const Floats fraction = multiply_add(x, log2e, rounder - rounded);
    return polynomial(fraction, about_zero, 0x1p26f) * power_of_two<float>(rounded);
#endif
}

ND_INLINE Doubles weight_of(Doubles x) {
    const auto [power, rest] = split_exponential<double>(x);
    return x < Exponential<double>::cutoff ? Doubles{} : multiply_add(power, rest, power);
}

template <class C>
ND_INLINE C weight_of_one(C x) {
    return weight_of(splat(x))[0];
}

// Replaces `count` vectors, `stride` elements apart, by cap * tanh(score / cap), and may give the derivatives too.
template <class C>
void cap_scores(C* scores, Index count, Index stride, C cap, C* slopes) {
    using B = Vector<Bits<C>>;
    const B sign = (B)splat(C(-0.0));
    // A tiny cap has no finite inverse, and a huge one has a subnormal one.
    const bool divides = cap < C(1e-30) || cap > C(1e30);
    const C inverse = divides ? 0 : 1 / cap;
    for (Index i = 0; i < count * stride; i += stride) {
        const Vector<C> score = get(scores + i), negative = (Vector<C>)((B)score | sign);
        const Vector<C> x = 2 * (divides ? negative / cap : negative * inverse);
        const auto [power, rest] = split_exponential<C>(larger_lanes(splat(Exponential<C>::cutoff), x));
        // With e = exp(x), tanh is (1 - e) / (1 + e), and its derivative is 4 e / (1 + e)^2. Neither form cancels.
        const Vector<C> e = multiply_add(power, rest, power), share = 1 / (1 + e);
        const Vector<C> capped = multiply_add(power, rest, power - 1) * share * cap;
        put(scores + i, (Vector<C>)(((B)capped & ~sign) | ((B)score & sign)));
        if (slopes) put(slopes + i, x < Exponential<C>::cutoff ? Vector<C>{} : 4 * e * share * share);
    }
}

template <class C>
using Hashes = Vector<std::uint32_t, 4 * kLanes<C>>;

constexpr std::uint32_t kKeyIncrement = 0x61C88647;

ND_INLINE std::uint32_t dropout_key(const Attention& call, Index batch, Index head, Index query) {
    const std::uint64_t row = (batch * call.heads + head) * call.queries + query;
    std::uint64_t z = call.dropout.seed + (row + 1) * 0x9E3779B97F4A7C15;
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
    z = (z ^ z >> 27) * 0x94D049BB133111EB;
    return std::uint32_t(z ^ z >> 31);
}

// Has all bits set in the lanes that dropout keeps. `x` is a row's key plus kKeyIncrement for each key.
template <class C>
ND_INLINE Vector<Bits<C>> kept_lanes(Hashes<C> x, std::uint32_t last_dropped) {
    x = (x ^ x >> 16) * 0x21F0AAAD;
    x = (x ^ x >> 15) * 0x735A2D97;
    return (Vector<Bits<C>>)__builtin_convertvector((x ^ x >> 15) > last_dropped, Vector<std::make_signed_t<Bits<C>>>);
}

template <class C>
ND_INLINE void clear_dropped(C* values, Vector<Bits<C>> kept) {
    put(values, (Vector<C>)((Vector<Bits<C>>)get(values) & kept));
}

}  // namespace
}  // namespace nd::ND_ISA
