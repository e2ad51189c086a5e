// Vectors of the instruction set that this file is being compiled for.
//
// All that a kernels.cpp includes lives in the namespace ND_ISA and calls no inline function of the standard
// library: the linker merges such functions by name, and might hand AVX-512 code to the baseline.
#pragma once

#include <cstdint>

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(ND_ISA_neon)
#include <arm_neon.h>
#endif

#include "../dtype.h"

#define ND_INLINE inline __attribute__((always_inline))
#define ND_INLINE_LAMBDA __attribute__((always_inline))

namespace nd::ND_ISA {

#if defined(ND_ISA_avx512)
constexpr int kVectorBytes = 64;
#elif defined(ND_ISA_avx2)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <class T, int Bytes = kVectorBytes>
struct VectorOf {
    typedef T type __attribute__((vector_size(Bytes)));
};
template <class T, int Bytes = kVectorBytes>
using Vector = typename VectorOf<T, Bytes>::type;

using Floats = Vector<float>;
using Doubles = Vector<double>;
using Words = Vector<std::uint32_t>;

template <class V>
ND_INLINE V read(const void* source) {
    V value;
    __builtin_memcpy(&value, source, sizeof value);
    return value;
}

// A streaming write bypasses the cache. It needs an aligned target, and `finish_streaming` afterwards.
template <class V>
ND_INLINE void write(void* target, V value, [[maybe_unused]] bool stream) {
    static_assert(sizeof value == kVectorBytes);
#if defined(ND_ISA_avx512)
    if (stream) return _mm512_stream_si512(static_cast<__m512i*>(target), (__m512i)value);
#elif defined(ND_ISA_avx2)
    if (stream) return _mm256_stream_si256(static_cast<__m256i*>(target), (__m256i)value);
#elif defined(__SSE2__)
    if (stream) return _mm_stream_si128(static_cast<__m128i*>(target), (__m128i)value);
#endif
    __builtin_memcpy(target, &value, sizeof value);
}

ND_INLINE void finish_streaming() {
#if defined(__SSE2__)
    _mm_sfence();
#endif
}

// Explicit, because the build forbids contraction: the compiler could fuse a row's tail but not its body.
ND_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(ND_ISA_avx512)
    return _mm512_fmadd_ps(a, b, c);
#elif defined(ND_ISA_avx2)
    return _mm256_fmadd_ps(a, b, c);
#elif defined(ND_ISA_neon)
    return (Floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
#else
    return a * b + c;
#endif
}

ND_INLINE Doubles multiply_add(Doubles a, Doubles b, Doubles c) {
#if defined(ND_ISA_avx512)
    return _mm512_fmadd_pd(a, b, c);
#elif defined(ND_ISA_avx2)
    return _mm256_fmadd_pd(a, b, c);
#elif defined(ND_ISA_neon)
    return (Doubles)vfmaq_f64((float64x2_t)c, (float64x2_t)a, (float64x2_t)b);
#else
    return a * b + c;
#endif
}

ND_INLINE Index smaller(Index a, Index b) { return a < b ? a : b; }

// The unit of work: two vectors, so that half-precision values fill a whole one.
template <class T>
struct Pack {
    static constexpr Index size = 2 * kVectorBytes / sizeof(T);
    Vector<T> low, high;
};

template <class T>
ND_INLINE Pack<T> broadcast(T value) {
    const Vector<T> all = value - Vector<T>{};  // subtracting zero keeps the sign of -0
    return {all, all};
}

template <class T>
ND_INLINE Pack<T> operator+(Pack<T> a, Pack<T> b) {
    return {a.low + b.low, a.high + b.high};
}

template <class T>
ND_INLINE Pack<T> operator-(Pack<T> a, Pack<T> b) {
    return {a.low - b.low, a.high - b.high};
}

template <class T>
ND_INLINE Pack<T> operator*(Pack<T> a, Pack<T> b) {
    return {a.low * b.low, a.high * b.high};
}

template <class T>
ND_INLINE Pack<T> multiply_add(Pack<T> a, Pack<T> b, Pack<T> c) {
    return {multiply_add(a.low, b.low, c.low), multiply_add(a.high, b.high, c.high)};
}

// The first `count` lanes of `head`, and the others of `rest`.
template <class T>
ND_INLINE Pack<T> splice(Pack<T> head, Pack<T> rest, Index count) {
    static constexpr T lanes[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const Vector<T> low = read<Vector<T>>(lanes), high = low + T(Pack<T>::size / 2), limit = broadcast(T(count)).low;
    return {low < limit ? head.low : rest.low, high < limit ? head.high : rest.high};
}

// A vector that every instruction set has, for the last steps of a reduction.
template <class T>
using Short = Vector<T, 16>;

template <class T, int Bytes = kVectorBytes>
ND_INLINE Short<T> fold(Vector<T, Bytes> lanes) {
    if constexpr (Bytes == 16) {
        return lanes;
    } else {
        Vector<T, Bytes / 2> halves[2];
        __builtin_memcpy(halves, &lanes, Bytes);
        return fold<T, Bytes / 2>(halves[0] + halves[1]);
    }
}

// Lane i of the result is the sum of the lanes of rows[i]; every row is added in the same order.
ND_INLINE Short<float> sum_each(const Short<float>* rows) {
    const auto add_pairs = [](Short<float> a, Short<float> b) ND_INLINE_LAMBDA {
#if defined(__SSE2__)
        return _mm_shuffle_ps(a, b, 0x88) + _mm_shuffle_ps(a, b, 0xdd);
#else
        return Short<float>{a[0], a[2], b[0], b[2]} + Short<float>{a[1], a[3], b[1], b[3]};
#endif
    };
    return add_pairs(add_pairs(rows[0], rows[1]), add_pairs(rows[2], rows[3]));
}

ND_INLINE Short<double> sum_each(const Short<double>* rows) {
    return Short<double>{rows[0][0], rows[1][0]} + Short<double>{rows[0][1], rows[1][1]};
}

ND_INLINE Short<float> square_root(Short<float> v) {
#if defined(__SSE2__)
    return _mm_sqrt_ps(v);
#else
    return Short<float>{__builtin_sqrtf(v[0]), __builtin_sqrtf(v[1]), __builtin_sqrtf(v[2]), __builtin_sqrtf(v[3])};
#endif
}

ND_INLINE Short<double> square_root(Short<double> v) {
    return Short<double>{__builtin_sqrt(v[0]), __builtin_sqrt(v[1])};
}

}  // namespace nd::ND_ISA
