// A tensor of any float dtype in device memory, read and written in chunks of float32.
#pragma once

#include <algorithm>
#include <cstdint>
#include <sycl/sycl.hpp>
#include <utility>

namespace nd {

using Index = std::int64_t;

constexpr int kChunk = 8;
using Floats = sycl::vec<float, kChunk>;
using Lanes = sycl::vec<std::int32_t, kChunk>;  // what a comparison gives: -1 for true

enum Dtype : Index { kFloat32, kFloat16, kBfloat16 };  // as DTYPES in library.py

inline Index ceiling(Index count, Index size) { return (count + size - 1) / size; }
inline int elements_before(Index end, Index column) { return int(std::clamp<Index>(end - column, 0, kChunk)); }
inline Lanes first_lanes(int count) { return Lanes(0, 1, 2, 3, 4, 5, 6, 7) < Lanes(count); }
inline Floats where(const Lanes& is_kept, const Floats& values, float otherwise) {
    return sycl::select(Floats(otherwise), values, is_kept);
}

inline float sum_of(const Floats& v) { return ((v[0] + v[4]) + (v[1] + v[5])) + ((v[2] + v[6]) + (v[3] + v[7])); }

// A float32 sum drifts with its length, so a long one is made of short ones.
template <class T>
class Sum {
public:
    void operator+=(const T& term) {
        recent_ += term;
        if (++count_ % 64 == 0) earlier_ += std::exchange(recent_, T(0));
    }
    void operator*=(float factor) { recent_ *= factor, earlier_ *= factor; }
    T total() const { return earlier_ + recent_; }

private:
    T earlier_ = T(0), recent_ = T(0);
    unsigned count_ = 0;
};

using Halves = sycl::vec<std::uint16_t, kChunk>;
using Words = sycl::vec<std::uint32_t, kChunk>;

inline Floats widened(const Halves& bits, Dtype dtype) {
    if (dtype == kFloat16) return bits.as<sycl::vec<sycl::half, kChunk>>().convert<float>();
    return (bits.convert<std::uint32_t>() << 16).as<Floats>();
}

// To nearest, ties to even.
inline Halves narrowed(const Floats& values, Dtype dtype) {
    if (dtype == kFloat16) return values.convert<sycl::half, sycl::rounding_mode::rte>().as<Halves>();
    const Words bits = values.as<Words>(), nearest = (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16;
    return sycl::select(nearest, Words(0x7fffu), sycl::isnan(values)).convert<std::uint16_t>();
}

inline Floats rounded(const Floats& values, Dtype dtype) {
    return dtype == kFloat32 ? values : widened(narrowed(values, dtype), dtype);
}

struct Tensor {
    void* data;  // null if absent
    Dtype dtype;

    explicit operator bool() const { return data != nullptr; }

    // `count` elements, and zeros for the rest.
    Floats load(Index index, int count) const {
        return dtype == kFloat32 ? read<float>(index, count) : widened(read<std::uint16_t>(index, count), dtype);
    }

    Floats load_or(float absent, Index index, int count) const { return data ? load(index, count) : Floats(absent); }

    float at(Index index) const {
        if (dtype == kFloat32) return static_cast<const float*>(data)[index];
        const std::uint16_t bits = static_cast<const std::uint16_t*>(data)[index];
        return dtype == kFloat16 ? float(sycl::bit_cast<sycl::half>(bits))
                                 : sycl::bit_cast<float>(std::uint32_t(bits) << 16);
    }

    float at_or(float absent, Index index) const { return data ? at(index) : absent; }

    void store(Index index, int count, const Floats& values) const {
        if (dtype == kFloat32) write<float>(index, count, values);
        else write<std::uint16_t>(index, count, narrowed(values, dtype));
    }

private:
    // One vector access where the chunk is whole and aligned. A tensor is promised only its element's alignment.
    template <class T>
    static bool is_vector(const T* address, int count) {
        return count == kChunk && reinterpret_cast<std::uintptr_t>(address) % sizeof(sycl::vec<T, kChunk>) == 0;
    }

    template <class T>
    sycl::vec<T, kChunk> read(Index index, int count) const {
        const T* address = static_cast<const T*>(data) + index;
        if (is_vector(address, count)) return *reinterpret_cast<const sycl::vec<T, kChunk>*>(address);
        sycl::vec<T, kChunk> values(0);
#pragma unroll
        for (int i = 0; i < kChunk; ++i) {
            if (i < count) values[i] = address[i];
        }
        return values;
    }

    template <class T>
    void write(Index index, int count, const sycl::vec<T, kChunk>& values) const {
        T* address = static_cast<T*>(data) + index;
        if (is_vector(address, count)) {
            *reinterpret_cast<sycl::vec<T, kChunk>*>(address) = values;
            return;
        }
#pragma unroll
        for (int i = 0; i < kChunk; ++i) {
            if (i < count) address[i] = values[i];
        }
    }
};

}  // namespace nd
