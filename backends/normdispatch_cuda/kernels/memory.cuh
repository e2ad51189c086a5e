// Reading and writing chunks: 128 bits at a time where a chunk is whole and aligned, and by element where it is not.
#pragma once

#include "conversions.cuh"

#define UNROLLED _Pragma("unroll")
#define DEVICE __device__ __forceinline__

using Index = long long;

struct Operand {
    char* data;  // null if absent
    int dtype;
};

// Every kernel's parameters begin with this, and go on in fields of 8 bytes. launch.py packs them so.
template <int Count>
struct Operands {
    char* data[Count];
    Index dtype[Count];

    DEVICE Operand operator[](int i) const { return {data[i], int(dtype[i])}; }
};

template <class T, int N>
struct Values {
    T at[N];

    DEVICE T& operator[](int i) { return at[i]; }
    DEVICE const T& operator[](int i) const { return at[i]; }
};

template <int N>
using Floats = Values<float, N>;

// 128 bits as they lie in memory, which take half the registers that half-precision values would as floats.
using Chunk = Values<unsigned, 4>;

template <Dtype D>
constexpr int kPerChunk = D == kFloat32 ? 4 : 8;

template <int Bytes>
DEVICE bool is_aligned(const char* address) {
    return reinterpret_cast<unsigned long long>(address) % (Bytes < 16 ? Bytes : 16) == 0;
}

// The read-only cache may be stale for memory that the same launch writes.
enum Access { kReadOnly, kWritten };

template <Access A, class T>
DEVICE T fetch(const char* address, int index = 0) {
    const T* element = reinterpret_cast<const T*>(address) + index;
    return A == kReadOnly ? __ldg(element) : *element;
}

// `count` of N elements, and zeros for the rest.
template <int N, int Bytes, Access A = kReadOnly>
DEVICE Values<unsigned, N * Bytes / 4> read_words(const char* data, Index index, int count) {
    constexpr int kWords = N * Bytes / 4;
    const char* address = data + index * Bytes;
    Values<unsigned, kWords> words = {};
    if (count == N && is_aligned<N * Bytes>(address)) {
        if constexpr (kWords == 2) {
            const uint2 pair = fetch<A, uint2>(address);
            words = {{pair.x, pair.y}};
        } else {
            UNROLLED for (int i = 0; i < kWords; i += 4) {
                const uint4 four = fetch<A, uint4>(address, i / 4);
                words[i] = four.x, words[i + 1] = four.y, words[i + 2] = four.z, words[i + 3] = four.w;
            }
        }
    } else if (count > 0) {
        UNROLLED for (int i = 0; i < N; ++i) {
            if constexpr (Bytes == 4) {
                if (i < count) words[i] = fetch<A, unsigned>(address, i);
            } else {
                if (i < count) words[i / 2] |= unsigned(fetch<A, unsigned short>(address, i)) << i % 2 * 16;
            }
        }
    }
    return words;
}

template <int N, int Bytes>
DEVICE void write_words(char* data, Index index, int count, const Values<unsigned, N * Bytes / 4>& words) {
    constexpr int kWords = N * Bytes / 4;
    char* address = data + index * Bytes;
    if (count == N && is_aligned<N * Bytes>(address)) {
        if constexpr (kWords == 2) {
            *reinterpret_cast<uint2*>(address) = uint2{words[0], words[1]};
        } else {
            UNROLLED for (int i = 0; i < kWords; i += 4) {
                *reinterpret_cast<uint4*>(address + 4 * i) = uint4{words[i], words[i + 1], words[i + 2], words[i + 3]};
            }
        }
    } else if (count > 0) {
        UNROLLED for (int i = 0; i < N; ++i) {
            if constexpr (Bytes == 4) {
                if (i < count) reinterpret_cast<unsigned*>(address)[i] = words[i];
            } else {
                auto* halves = reinterpret_cast<unsigned short*>(address);
                if (i < count) halves[i] = (unsigned short)(words[i / 2] >> i % 2 * 16);
            }
        }
    }
}

template <Dtype D, int Words>
DEVICE Floats<Words * kPerChunk<D> / 4> unpack(const Values<unsigned, Words>& words) {
    Floats<Words * kPerChunk<D> / 4> values;
    UNROLLED for (int i = 0; i < Words * kPerChunk<D> / 4; ++i) {
        if constexpr (D == kFloat32) values[i] = __uint_as_float(words[i]);
        else values[i] = unpack_half<D>(words[i / 2], i % 2);
    }
    return values;
}

template <Dtype D, int N>
DEVICE Values<unsigned, N * 4 / kPerChunk<D>> pack(const Floats<N>& values) {
    Values<unsigned, N * 4 / kPerChunk<D>> words;
    UNROLLED for (int i = 0; i < N * 4 / kPerChunk<D>; ++i) {
        if constexpr (D == kFloat32) words[i] = __float_as_uint(values[i]);
        else words[i] = pack_pair<D>(values[2 * i], values[2 * i + 1]);
    }
    return words;
}

// The dtype is the same for the whole grid, so the branches on it cost little, and spare a kernel for each mixture.
template <int N>
DEVICE Floats<N> load(Operand source, Index index, int count) {
    if (source.dtype == kFloat32) return unpack<kFloat32>(read_words<N, 4>(source.data, index, count));
    const auto words = read_words<N, 2>(source.data, index, count);
    return source.dtype == kFloat16 ? unpack<kFloat16>(words) : unpack<kBfloat16>(words);
}

template <int N>
DEVICE void store(Operand target, Index index, int count, const Floats<N>& values) {
    if (target.dtype == kFloat32) return write_words<N, 4>(target.data, index, count, pack<kFloat32>(values));
    const auto words = target.dtype == kFloat16 ? pack<kFloat16>(values) : pack<kBfloat16>(values);
    write_words<N, 2>(target.data, index, count, words);
}

// The source has the dtype D, unless that is float32. Nothing here waits for the data, so several loads overlap.
template <Dtype D>
DEVICE Chunk load_chunk(Operand source, Index index, int count) {
    if constexpr (D == kFloat32) {
        if (source.dtype != kFloat32) return pack<D>(load<4>(source, index, count));
    }
    return read_words<kPerChunk<D>, 16 / kPerChunk<D>>(source.data, index, count);
}

template <Dtype D>
DEVICE void store_chunk(Operand target, Index index, int count, const Chunk& chunk) {
    write_words<kPerChunk<D>, 16 / kPerChunk<D>>(target.data, index, count, chunk);
}

DEVICE float load_one(Operand source, Index index) {
    if (source.dtype == kFloat32) return __ldg(reinterpret_cast<const float*>(source.data) + index);
    const unsigned bits = __ldg(reinterpret_cast<const unsigned short*>(source.data) + index);
    return source.dtype == kFloat16 ? unpack_half<kFloat16>(bits, false) : unpack_half<kBfloat16>(bits, false);
}

DEVICE void store_one(Operand target, Index index, float value) { store<4>(target, index, 1, {{value}}); }

template <int N>
DEVICE Floats<N> rounded(const Floats<N>& values, int dtype) {
    if (dtype == kFloat32) return values;
    return dtype == kFloat16 ? unpack<kFloat16>(pack<kFloat16>(values)) : unpack<kBfloat16>(pack<kBfloat16>(values));
}

// A variance that overflowed would normalise to zeros, and one that underflowed has lost its digits.
DEVICE float normal_or_nan(float square) {
    return square >= 0x1p-126f && square <= 0x1.fffffep127f ? square : __uint_as_float(0x7fc00000u);
}
