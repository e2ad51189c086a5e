// silu(x) = x * sigmoid(x), and its derivative.
#pragma once

#include "exponential.h"

namespace nd::ND_ISA {

template <class C>
struct Silu {
    Pack<C> value, slope;
};

// Both sigmoid(x) and 1 - sigmoid(x) come from exp(-|x|), so nothing overflows or cancels.
template <class C>
ND_INLINE Silu<C> silu(Pack<C> x) {
    using B = Vector<Bits<C>>;
    // The result is x times the exponential, which is still above the tolerances' floor at the usual cutoff.
    constexpr C cutoff = sizeof(C) == 8 ? -708 : -87;
    const Pack<C> one = broadcast(C(1)), negative = less(x, broadcast(C(0)));
    const B sign = (B)broadcast(C(-0.0)).low;
    const Pack<C> small = exponential(Pack<C>{(Vector<C>)((B)x.low | sign), (Vector<C>)((B)x.high | sign)}, cutoff);
    const Pack<C> sum = one + small, upper{one.low / sum.low, one.high / sum.high}, lower = small * upper;
    const Pack<C> sigmoid = choose(negative, lower, upper);
    return {x * sigmoid, multiply_add(x, lower * upper, sigmoid)};
}

}  // namespace nd::ND_ISA
