// The element types that kernels read and write.
#pragma once

#include <cstdint>

namespace nd {

using Index = std::int64_t;

enum class Dtype { float32, float64, float16, bfloat16 };

// Static, so that code built for different instruction sets never shares a copy.
static constexpr Index size_of(Dtype dtype) {
    return dtype == Dtype::float64 ? 8 : dtype == Dtype::float32 ? 4 : 2;
}

static constexpr Dtype compute_dtype(Dtype dtype) {
    return dtype == Dtype::float64 ? Dtype::float64 : Dtype::float32;
}

constexpr Index kCacheLine = 64;

}  // namespace nd
