// Tensors of any dtype as doubles, so that each kernel is written and compiled once.
#pragma once

#include <algorithm>
#include <cmath>
#include <string>
#include <vector>

#include "../device/memory.h"
#include "paddle/common/exception.h"
#include "paddle/phi/backends/custom/custom_context.h"
#include "paddle/phi/core/dense_tensor.h"

namespace {

using Context = phi::CustomContext;
using Dense = phi::DenseTensor;
using Optional = paddle::optional<Dense>;
using Values = std::vector<double>;
using phi::DataType;

const std::string vendor = device_name;
const bool is_cuda_port = vendor == "metax_gpu" || vendor == "iluvatar_gpu";
std::string launched;  // the name of each fused kernel that has run

// Paddle's own half types truncate in some releases, where accelerators round to nearest.
template <int kFractionBits>
struct Half {
    static constexpr int kBias = (1 << (14 - kFractionBits)) - 1;
    static constexpr uint32_t kInfinity = 0x7fff >> kFractionBits << kFractionBits;
    static constexpr int kDropped = 23 - kFractionBits;
    uint16_t bits;

    Half(float value) {
        const uint32_t wide = __builtin_bit_cast(uint32_t, std::fabs(value)) - ((127 - kBias) << 23);
        uint32_t rounded = (wide + (1 << (kDropped - 1)) - 1 + (wide >> kDropped & 1)) >> kDropped;
        const bool is_subnormal = int32_t(wide) < 1 << 23;
        if (is_subnormal) rounded = std::rint(std::ldexp(std::fabs(value), kBias - 1 + kFractionBits));
        bits = (std::isnan(value) ? 0x7fff : std::min(rounded, kInfinity)) | std::signbit(value) << 15;
    }

    operator float() const {
        const uint32_t size = bits & 0x7fff;
        const float special = size == kInfinity ? INFINITY : NAN;
        const float rebias = __builtin_bit_cast(float, (254 - kBias) << 23);
        const float value = size < kInfinity ? __builtin_bit_cast(float, size << kDropped) * rebias : special;
        return bits >> 15 ? -value : value;
    }
};

template <class Visit>
void visit_elements(const Dense& tensor, Visit visit) {
    void* address = to_host_address(const_cast<void*>(tensor.data()));
    switch (tensor.dtype()) {
        case DataType::FLOAT64: return visit(static_cast<double*>(address), 0.0);
        case DataType::FLOAT32: return visit(static_cast<float*>(address), 0.0f);
        case DataType::FLOAT16: return visit(static_cast<Half<10>*>(address), 0.0f);
        case DataType::BFLOAT16: return visit(static_cast<Half<7>*>(address), 0.0f);
        case DataType::INT64: return visit(static_cast<int64_t*>(address), 0.0);
        case DataType::INT32: return visit(static_cast<int32_t*>(address), 0.0);
        case DataType::BOOL: return visit(static_cast<bool*>(address), 0.0);
        default: PD_THROW("the stand-in does not know this dtype");
    }
}

Values read(const Dense& tensor) {
    Values values(tensor.numel());
    if (values.empty()) return values;
    visit_elements(tensor, [&](auto* elements, auto wide) {
        for (double& value : values) value = decltype(wide)(*elements++);
    });
    return values;
}

void store(const Values& values, const Dense& tensor) {
    if (values.empty()) return;
    visit_elements(tensor, [&](auto* elements, auto wide) {
        for (double value : values) *elements++ = decltype(wide)(value);
    });
}

// Autograd gives a null output for each frozen input.
void write(const Context& context, const Values& values, DataType dtype, Dense* tensor) {
    if (!tensor) return;
    tensor->set_type(dtype);
    context.Alloc(tensor, dtype);
    store(values, *tensor);
}

// The allocator reuses memory, in which a right answer could linger.
Values unwritten(const Dense& like) { return Values(like.numel(), NAN); }

int64_t width_of(const Dense& tensor) { return tensor.dims()[tensor.dims().size() - 1]; }

void check_aligned(const Dense& tensor) {
    PD_CHECK(!is_cuda_port || reinterpret_cast<std::uintptr_t>(tensor.data()) % 16 == 0, "misaligned address");
}

}  // namespace
