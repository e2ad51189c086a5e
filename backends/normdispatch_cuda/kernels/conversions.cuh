// Pairs of half-precision values in one word, the first in its low bits. CUDA's own headers would need a toolkit.
#pragma once

enum Dtype { kFloat32, kFloat16, kBfloat16 };

#ifdef __CUDA_ARCH__
__device__ inline float from_float16(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

__device__ inline unsigned short to_float16(float value) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}
#endif

__device__ inline unsigned to_bfloat16(float value) {
    const unsigned bits = __float_as_uint(value);
    return value != value ? 0x7fffu : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;  // to nearest, ties to even
}

template <Dtype D>
__device__ inline unsigned pack_pair(float first, float second) {
#if __CUDA_ARCH__ >= 800
    unsigned word;  // the first source goes to the high bits
    if (D == kFloat16) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
    if (D == kBfloat16) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
    return word;
#else
    if (D == kFloat16) return to_float16(first) | unsigned(to_float16(second)) << 16;
    return to_bfloat16(first) | to_bfloat16(second) << 16;
#endif
}

template <Dtype D>
__device__ inline float unpack_half(unsigned word, bool second) {
    if (D == kFloat16) return from_float16((unsigned short)(second ? word >> 16 : word));
    return __uint_as_float(second ? word & 0xffff0000u : word << 16);
}
