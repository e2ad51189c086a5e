// What the kernels need of CUDA C++, for a host compiler. blocks.cpp runs the threads.
#pragma once

#include <math.h>
#include <string.h>

#include "blocks.h"

#define __global__
#define __device__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(threads, blocks)
// The kernels' library has no other variable, so its zero-filled data is the block's shared memory.
#define __shared__ static

#define SHIM_TEXT(value) #value
#define SHIM_SITE(line) __FILE__ ":" SHIM_TEXT(line)
#define __syncthreads() shim::barrier(SHIM_SITE(__LINE__))
#define __shfl_xor_sync(lanes, value, distance) shuffle_xor(SHIM_SITE(__LINE__), lanes, value, distance)

struct alignas(8) uint2 {
    unsigned x, y;
};

struct alignas(16) uint4 {
    unsigned x, y, z, w;
};

template <class T>
inline T __ldg(const T* address) { return *address; }

template <class T>
inline T shuffle_xor(const char* site, unsigned lanes, T value, int distance) {
    unsigned long long bits = 0;
    memcpy(&bits, &value, sizeof value);
    bits = shim::shuffle(site, lanes, bits, distance);
    memcpy(&value, &bits, sizeof value);
    return value;
}

inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdividef(float a, float b) { return a / b; }
inline float rsqrtf(float value) { return 1 / sqrtf(value); }

// These two are PTX instructions on a card. _Float16 would need GCC 12.
inline float from_float16(unsigned short bits) {
    const unsigned size = (bits & 0x7fffu) << 13;
    const float value = size >= 0x7c00u << 13 ? __uint_as_float(size | 0x7f800000u) : __uint_as_float(size) * 0x1p112f;
    return bits >> 15 ? -value : value;
}

inline unsigned short to_float16(float value) {
    const unsigned sign = __float_as_uint(value) >> 16 & 0x8000u, bits = __float_as_uint(value) & 0x7fffffffu;
    const float size = __uint_as_float(bits);
    if (size != size) return 0x7fff;
    if (size >= 65520) return sign | 0x7c00u;
    if (size < 0x1p-14f) return sign | unsigned(nearbyintf(size * 0x1p24f));
    return sign | (bits - (112u << 23) + 0xfffu + (bits >> 13 & 1)) >> 13;
}
