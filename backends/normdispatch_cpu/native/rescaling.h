// Brings values whose squares leave the compute type's range back into it. A norm of them does not change if its
// epsilon is scaled too. The functions are static, because each instruction set's kernels include them.
#pragma once

namespace nd {

// Whether 1 / sqrt(variance + epsilon), found in C, may have lost anything to overflow or underflow.
template <class C, class T>
static inline bool is_extreme(T inverse) {
    return !(inverse > 0 && inverse < T(sizeof(C) == 4 ? 0x1p50 : 0x1p480));
}

// A value becomes (value - origin) * scale, which is exact unless it is negligible.
struct Rescaling {
    double origin, scale;
};

// For finite values from `lowest` to `highest`. Equal ones are moved to zero, or their scale could wipe out epsilon.
static inline Rescaling rescaling_for(double lowest, double highest, double epsilon, bool centred) {
    const double origin = centred && lowest == highest ? lowest : 0;
    const double largest = __builtin_fmax(__builtin_fmax(origin - lowest, highest - origin), __builtin_sqrt(epsilon));
    int exponent = 0;
    __builtin_frexp(largest, &exponent);
    return {origin, __builtin_ldexp(1.0, exponent < -1000 ? 1000 : exponent > 1000 ? -1000 : -exponent)};
}

}  // namespace nd
