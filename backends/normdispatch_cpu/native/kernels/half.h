// float16 and bfloat16 to and from float32. Rounds to nearest even; keeps infinities and NaN.
#pragma once

#include "simd.h"

namespace nd::ND_ISA {

enum class Float16 : std::uint16_t {};
enum class BFloat16 : std::uint16_t {};

// bfloat16 read with a pack's even elements in one vector and its odd ones in the other, which takes
// no shuffles. It serves wherever lane order does not matter or all operands have that order.
enum class PairedBFloat16 : std::uint16_t {};

using Halves = Vector<std::uint16_t>;  // a Pack<float> in 16 bits
using HalfOfHalves = Vector<std::uint16_t, kVectorBytes / 2>;
constexpr int kFloatLanes = kVectorBytes / 4;

ND_INLINE Words select(Vector<std::int32_t> mask, Words chosen, Words other) {
    return ((Words)mask & chosen) | (~(Words)mask & other);
}

ND_INLINE Halves join(HalfOfHalves low, HalfOfHalves high) {
#if defined(ND_ISA_avx512)
    return (Halves)_mm512_inserti32x8(_mm512_castsi256_si512((__m256i)low), (__m256i)high, 1);
#elif defined(ND_ISA_avx2)
    return (Halves)_mm256_set_m128i((__m128i)high, (__m128i)low);
#else
    return (Halves)Vector<std::uint64_t>{(std::uint64_t)low, (std::uint64_t)high};
#endif
}

// Puts each 16-bit value in the upper half of a word.
ND_INLINE Words read_upper_halves(const void* source) {
#if defined(ND_ISA_avx512)
    return (Words)_mm512_maskz_cvtepu16_epi32(0xffff, read<__m256i>(source)) << 16;
#elif defined(ND_ISA_avx2)
    const __m256i spread = _mm256_setr_epi8(-1, -1, 0, 1, -1, -1, 2, 3, -1, -1, 4, 5, -1, -1, 6, 7,  //
                                            -1, -1, 8, 9, -1, -1, 10, 11, -1, -1, 12, 13, -1, -1, 14, 15);
    return (Words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(source)), spread);
#elif defined(__SSE2__)
    return (Words)_mm_unpacklo_epi16(_mm_setzero_si128(), _mm_loadl_epi64(static_cast<const __m128i*>(source)));
#else
    return __builtin_convertvector(read<HalfOfHalves>(source), Words) << 16;
#endif
}

ND_INLINE Halves upper_halves(Words low, Words high) {
#if defined(ND_ISA_baseline) && defined(__SSE2__)
    return (Halves)_mm_packs_epi32(_mm_srai_epi32((__m128i)low, 16), _mm_srai_epi32((__m128i)high, 16));
#else
    return join(__builtin_convertvector(low >> 16, HalfOfHalves), __builtin_convertvector(high >> 16, HalfOfHalves));
#endif
}

ND_INLINE Floats decode(const BFloat16* source) { return (Floats)read_upper_halves(source); }

ND_INLINE Pack<float> decode(const PairedBFloat16* source) {
    const Words pairs = read<Words>(source);
    return {(Floats)(pairs << 16), (Floats)(pairs & 0xffff0000)};
}

// Values to be encoded must come out of arithmetic, so that any NaN is quiet and shows in its upper half.
#if defined(ND_ISA_avx2)

// Rounds a whole pack at once, given the lower and upper halves of its values.
ND_INLINE __m256i round_upper_halves(__m256i lower, __m256i upper) {
    const __m256i is_even = _mm256_andnot_si256(upper, _mm256_set1_epi16(1));
    const __m256i carry = _mm256_srli_epi16(_mm256_subs_epu16(lower, is_even), 15);
    // The carry must not wrap a NaN to zero: saturation stops 0xffff, and the signed maximum 0x7fff.
    return _mm256_max_epi16(_mm256_adds_epu16(upper, carry), upper);
}

ND_INLINE Halves encode(Pack<float> pack, BFloat16) {
    const __m256i sort = _mm256_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15,  //
                                          0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
    const __m256i a = _mm256_shuffle_epi8((__m256i)pack.low, sort), b = _mm256_shuffle_epi8((__m256i)pack.high, sort);
    const __m256i rounded = round_upper_halves(_mm256_unpacklo_epi64(a, b), _mm256_unpackhi_epi64(a, b));
    return (Halves)_mm256_permute4x64_epi64(rounded, 0xd8);
}

ND_INLINE Halves encode(Pack<float> pack, PairedBFloat16) {
    const __m256i even = (__m256i)pack.low, odd = (__m256i)pack.high;
    return (Halves)round_upper_halves(_mm256_blend_epi16(even, _mm256_slli_epi32(odd, 16), 0xaa),
                                      _mm256_blend_epi16(_mm256_srli_epi32(even, 16), odd, 0xaa));
}

#elif defined(ND_ISA_avx512)

// Sorts the lower and the upper halves of a pack's values into a vector each, and rounds them all at once.
ND_INLINE Halves encode(Pack<float> pack, PairedBFloat16) {
    constexpr __mmask64 even_halves = 0x3333333333333333;
    const __m512i swap = _mm512_set4_epi32(0x0d0c0f0e, 0x09080b0a, 0x05040706, 0x01000302);
    const __m512i even = (__m512i)pack.low, odd = (__m512i)pack.high, one = _mm512_set1_epi16(1);
    const __m512i lower = _mm512_mask_shuffle_epi8(even, ~even_halves, odd, swap);
    const __m512i upper = _mm512_mask_shuffle_epi8(odd, even_halves, even, swap);
    const __mmask32 carries = _mm512_cmpgt_epu16_mask(lower | (upper & one), _mm512_set1_epi16(-0x8000));
    // The carry must not wrap a NaN to zero: saturation stops 0xffff, and the signed maximum 0x7fff.
    return (Halves)_mm512_max_epi16(_mm512_mask_adds_epu16(upper, carries, upper, one), upper);
}

ND_INLINE Halves encode(Pack<float> pack, BFloat16) {
    const Halves order = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30,
                          1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31};
    return (Halves)_mm512_permutexvar_epi16((__m512i)order, (__m512i)encode(pack, PairedBFloat16{}));
}

#else

ND_INLINE Words round_upper_halves(Floats values) {
    const Words bits = (Words)values;
    return bits + ((0x7fff + ((bits >> 16) & 1)) & (Words)(values == values));  // a carry could wrap a NaN
}

ND_INLINE Halves encode(Pack<float> pack, BFloat16) {
    return upper_halves(round_upper_halves(pack.low), round_upper_halves(pack.high));
}

ND_INLINE Halves encode(Pack<float> pack, PairedBFloat16) {
    return (Halves)(round_upper_halves(pack.low) >> 16 | (round_upper_halves(pack.high) & 0xffff0000));
}

#endif

// Veltkamp's splitting keeps the leading eight bits, to nearest even, in half the instructions.
// It is for normalised values: it overflows beyond 2^111, and leaves subnormals a few bits too many.
ND_INLINE Pack<float> round_normalised(Pack<float> pack, BFloat16) {
    const Pack<float> scaled = pack * broadcast(0x1p16f + 1);
    return scaled - (scaled - pack);
}

#if defined(ND_ISA_avx512) || defined(ND_ISA_avx2) || defined(ND_ISA_neon)

#if defined(ND_ISA_avx512)
// The full masks cost nothing; the unmasked forms set off false warnings in GCC 12.
ND_INLINE Floats from_float16(HalfOfHalves bits) { return _mm512_maskz_cvtph_ps(0xffff, (__m256i)bits); }
ND_INLINE HalfOfHalves to_float16(Floats values) {
    return (HalfOfHalves)_mm512_maskz_cvtps_ph(0xffff, values, _MM_FROUND_TO_NEAREST_INT);
}
#elif defined(ND_ISA_avx2)
ND_INLINE Floats from_float16(HalfOfHalves bits) { return _mm256_cvtph_ps((__m128i)bits); }
ND_INLINE HalfOfHalves to_float16(Floats values) {
    return (HalfOfHalves)_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
}
#else
ND_INLINE Floats from_float16(HalfOfHalves bits) { return (Floats)vcvt_f32_f16((float16x4_t)bits); }
ND_INLINE HalfOfHalves to_float16(Floats values) { return (HalfOfHalves)vcvt_f16_f32((float32x4_t)values); }
#endif

ND_INLINE Floats decode(const Float16* source) { return from_float16(read<HalfOfHalves>(source)); }
ND_INLINE Halves encode(Pack<float> pack, Float16) { return join(to_float16(pack.low), to_float16(pack.high)); }
ND_INLINE Pack<float> round_normalised(Pack<float> pack, Float16) {
    return {from_float16(to_float16(pack.low)), from_float16(to_float16(pack.high))};
}

#else

// Without conversion instructions. No step makes a subnormal float32, so flush-to-zero changes nothing.
constexpr std::uint32_t kSignBit = 0x80000000;
constexpr std::uint32_t kExponentShift = (127 - 15) << 23;  // the difference between the two biases

ND_INLINE Floats from_float16_words(Words words) {
    const Words shifted = (words & ~kSignBit) >> 3;
    const auto magnitude = (Vector<std::int32_t>)shifted;
    const Words subnormal = (Words)((Floats)(shifted + kExponentShift + (1 << 23)) - 0x1p-14f);
    const Words finite = select(magnitude < (1 << 23), subnormal, shifted + kExponentShift);
    return (Floats)(select(magnitude >= (31 << 23), shifted + 2 * kExponentShift, finite) | (words & kSignBit));
}

ND_INLINE Words to_float16_words(Floats values) {
    const Words bits = (Words)values & ~kSignBit;
    const Floats magnitude = (Floats)bits;
    // Floats next to 0.5 are as far apart as float16's subnormals, so the addition rounds.
    const Words subnormal = (Words)(magnitude + 0.5f);
    const Words normal = (bits - kExponentShift + 0xfff + ((bits >> 13) & 1)) >> 13;
    const Words special = select(magnitude != magnitude, Words{} + 0x7e00, Words{} + 0x7c00);
    const Words result = select(magnitude < 0x1p-14f, subnormal, select(magnitude < 0x1p16f, normal, special));
    return result << 16 | ((Words)values & kSignBit);
}

ND_INLINE Floats decode(const Float16* source) { return from_float16_words(read_upper_halves(source)); }
ND_INLINE Halves encode(Pack<float> pack, Float16) {
    return upper_halves(to_float16_words(pack.low), to_float16_words(pack.high));
}
ND_INLINE Pack<float> round_normalised(Pack<float> pack, Float16) {
    return {from_float16_words(to_float16_words(pack.low)), from_float16_words(to_float16_words(pack.high))};
}

#endif

// Rounding to the compute type itself changes nothing.
template <class T>
ND_INLINE Pack<T> round_normalised(Pack<T> pack, T) {
    return pack;
}

}  // namespace nd::ND_ISA
