// This folder has the kernels that take the place of Paddle's own under nd.enable. Each file offers its own:
//
//   const Offered relu("relu", "t::t", kFloats, run_relu);
#pragma once

#include <cstring>

#include "dtype.h"
#include "normdispatch/table/native/substitute.h"

namespace nd {

using substitute::Array;
using substitute::kMostAxes;
using substitute::Request;
using substitute::Type;
using substitute::Value;

constexpr std::uint32_t bit(Type type) { return 1u << int(type); }
// float64 stays Paddle's. It is rare in models, and it is the reference of our checks.
constexpr std::uint32_t kFloat32 = bit(Type::float32), kFloats = kFloat32 | bit(Type::float16) | bit(Type::bfloat16);

constexpr std::uint32_t kInPlace = ~0u;

inline bool is_float(const Array& array) { return kFloats & bit(array.type); }

inline Dtype dtype_of(const Array& array) {
    return array.type == Type::float16    ? Dtype::float16
           : array.type == Type::bfloat16 ? Dtype::bfloat16
                                          : Dtype::float32;
}

// Whether the first `count` inputs have values, and they and all outputs that are wanted have one type.
bool are_alike(const Request& request, int count);

inline Index product_of(const Index* dims, int first, int end) {
    Index product = 1;
    for (int axis = first; axis < end; ++axis) product *= dims[axis];
    return product;
}

inline bool is(const Value& value, const char* text) { return std::strcmp(value.text, text) == 0; }

// Adds a substitute to the offer as the library loads.
class Offered : substitute::Substitute {
public:
    Offered(const char* name, const char* signature, std::uint32_t types, bool (*run)(Request&),
            std::uint32_t in_place = 0);
};

substitute::Offer& offer();

}  // namespace nd
