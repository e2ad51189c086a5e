// GELU and tanh, each with a small relative error also where its value is tiny.
#pragma once

#include "kernels/silu.h"

namespace nd::ND_ISA {
namespace {

using P = Pack<float>;

ND_INLINE P operator/(P a, P b) { return {a.low / b.low, a.high / b.high}; }
ND_INLINE P magnitude(P x) { return except(broadcast(-0.f), x); }

template <class... Higher>
ND_INLINE P polynomial(P x, float lowest, Higher... higher) {
    if constexpr (sizeof...(higher) == 0) return broadcast(lowest);
    else return multiply_add(polynomial(x, higher...), x, broadcast(lowest));
}

// The tail of the normal distribution is exp(-x^2 / 2) times a smooth function of t = 1 / (1 + 0.3 |x|). The
// coefficients are a fit of that function, to a relative error of 1.3e-7.
ND_INLINE Silu<float> gelu(P x) {
    const P one = broadcast(1.f), bell = exponential(x * x * broadcast(-0.5f), -87.f);
    const P t = one / multiply_add(magnitude(x), broadcast(0.3f), one);
    const P tail = bell * t *
                   polynomial(t, 0.11962509f, 0.120818032f, 0.0995160945f, 0.129865979f, -0.0561377964f, 0.209009433f,
                              -0.158739282f, 0.036042389f);
    const P below = choose(less(x, broadcast(0.f)), tail, one - tail);
    return {x * below, multiply_add(x * broadcast(0.39894228f), bell, below)};
}

// It is x * sigmoid(z), with z = sqrt(8 / pi) * (x + 0.044715 x^3).
ND_INLINE Silu<float> tanh_gelu(P x) {
    constexpr float first = 1.59576912f, third = first * 0.044715f;
    const P one = broadcast(1.f), z = x * polynomial(x * x, first, third);
    const P small = exponential(broadcast(0.f) - magnitude(z), -87.f), upper = one / (one + small),
            lower = small * upper;
    const P sigmoid = choose(less(x, broadcast(0.f)), lower, upper);
    const P change = only(differs(lower, broadcast(0.f)), x * polynomial(x * x, first, 3 * third) * lower * upper);
    return {x * sigmoid, sigmoid + change};
}

// Near zero the quotient would cancel, so Taylor's series serves there.
ND_INLINE P tanh(P x) {
    const P one = broadcast(1.f), size = magnitude(x), small = exponential(size * broadcast(-2.f));
    const P series = size * polynomial(x * x, 1.f, -1.f / 3, 2.f / 15, -17.f / 315, 62.f / 2835, -1382.f / 155925);
    const P value = choose(less(size, broadcast(0.35f)), series, (one - small) / (one + small));
    return choose(broadcast(-0.f), x, value);
}

}  // namespace
}  // namespace nd::ND_ISA
