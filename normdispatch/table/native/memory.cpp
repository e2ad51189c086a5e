#include "memory.h"

#include <immintrin.h>

#include <algorithm>
#include <cstring>

#include "call.h"

namespace nd::table {
namespace {

constexpr int64_t kStretches = 16, kStretchLength = 4096;

struct Span {
    int64_t first, count;  // The first is negative if a stride is.
};

Span extent_of(const Tensor& tensor) {
    const auto& meta = tensor.meta();
    if (meta.strides.size() != meta.dims.size() || tensor.numel() <= 0) return {0, tensor.numel()};
    Span span{0, 1};
    for (int axis = 0; axis < meta.dims.size(); ++axis) {
        const int64_t reach = (meta.dims[axis] - 1) * meta.strides[axis];
        span.first += std::min<int64_t>(reach, 0), span.count += std::abs(reach);
    }
    return span;
}

int64_t size_of(DataType dtype) { return phi::SizeOf(dtype); }

char* lowest_address(const Tensor& tensor) {
    return static_cast<char*>(const_cast<void*>(tensor.data())) + extent_of(tensor).first * size_of(tensor.dtype());
}

// The tensor's whole span, with one axis.
Tensor flat(const Tensor& tensor) {
    const Span span = extent_of(tensor);
    Tensor result(tensor);
    meta_of(result).offset += span.first * size_of(tensor.dtype());
    meta_of(result).dims = phi::DDim{span.count}, meta_of(result).strides = phi::DDim{1};
    return result;
}

// The reverse of `flat`, for a span that has been copied.
Tensor shaped_like(const Tensor& like, Tensor span) {
    auto& meta = meta_of(span);
    const DataType dtype = meta.dtype;
    const size_t offset = meta.offset - extent_of(like).first * size_of(dtype);
    meta = like.meta(), meta.dtype = dtype, meta.offset = offset;
    return span;
}

void copy_bytes(const phi::Place& to, void* target, const phi::Place& from, const void* source, size_t bytes,
                const Context& context) {
    if (is_cpu(to) && is_cpu(from)) return void(std::memmove(target, source, bytes));
    context.Wait();
    phi::memory_utils::Copy(to, target, from, source, bytes);
    if (!is_cpu(to)) context.Wait();
}

__attribute__((target("avx,f16c"))) int64_t widen_with_f16c(const uint16_t* from, float* to, int64_t count) {
    for (int64_t i = 0; i + 8 <= count; i += 8) {
        _mm256_storeu_ps(to + i, _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i))));
    }
    return count / 8 * 8;
}

// A model in a half type has all its weights widened at each step, and Paddle's cast takes several times as long.
void widen_half(const Tensor& source, float* to) {
    const int64_t count = source.numel();
    const auto* from = static_cast<const uint16_t*>(source.data());
    if (source.dtype() == DataType::BFLOAT16) {
        auto* bits = reinterpret_cast<uint32_t*>(to);
        for (int64_t i = 0; i < count; ++i) bits[i] = uint32_t(from[i]) << 16;
        return;
    }
    const auto* halves = reinterpret_cast<const phi::dtype::float16*>(from);
    const int64_t done = __builtin_cpu_supports("avx2") ? widen_with_f16c(from, to, count) : 0;
    std::transform(halves + done, halves + count, to + done, [](auto value) { return float(value); });
}

const Kernel& cast_kernel(const phi::Place& place, DataType dtype) {
    const KernelKey key(phi::TransToPhiBackend(place), phi::DataLayout::ALL_LAYOUT, dtype);
    return phi::KernelFactory::Instance().SelectKernel("cast", key);
}

Tensor cast(const Tensor& source, DataType dtype, const Context& context) {
    Tensor result = blank(source, dtype);
    if (is_cpu(source.place()) && is_half(source.dtype()) && dtype == DataType::FLOAT32) {
        widen_half(source, static_cast<float*>(host().Alloc(&result, dtype)));
    } else if (const Kernel& kernel = cast_kernel(source.place(), source.dtype()); kernel.IsValid()) {
        Arguments{{is_cpu(source.place()) ? &host() : &context, {&source}, {&result}, {1}, {1}}, {dtype}}.run(kernel);
    } else if (is_cpu(source.place())) {
        throw std::runtime_error("the CPU cannot cast " + phi::DataTypeToString(source.dtype()));
    } else {
        context.Alloc(&result, dtype);
        overwrite(result, cast(copy_to_host(source, context), dtype, context), context);
    }
    return result;
}

}  // namespace

const Context& host() {
    static const Context* context = phi::DeviceContextPool::Instance().Get(phi::CPUPlace());
    return *context;
}

int64_t span_of(const Tensor& tensor) { return extent_of(tensor).count; }

Tensor whole_holder(const Tensor& tensor) {
    Tensor result(tensor);
    auto& meta = meta_of(result);
    meta.offset = 0;
    meta.dims = phi::DDim{int64_t(result.memory_size()) / size_of(meta.dtype)}, meta.strides = phi::DDim{1};
    return result;
}

Tensor blank(const Tensor& like, DataType dtype) {
    Tensor result;
    auto& meta = meta_of(result);
    meta = like.meta(), meta.dtype = dtype, meta.offset = 0;
    meta.strides = phi::DenseTensorMeta::calc_strides(meta.dims);
    return result;
}

Tensor allocated_on_host(const phi::DDim& dims, DataType dtype) {
    Tensor result;
    host().Alloc(&result.Resize(dims), dtype);
    return result;
}

Tensor copy_to_host(const Tensor& tensor, const Context& context) {
    Tensor span = allocated_on_host(phi::DDim{span_of(tensor)}, tensor.dtype());
    read(tensor, 0, span.numel(), span.data(), context);
    return shaped_like(tensor, std::move(span));
}

Tensor converted(const Tensor& tensor, DataType dtype, const Context& context) {
    return tensor.dtype() == dtype ? tensor : shaped_like(tensor, cast(flat(tensor), dtype, context));
}

void overwrite(const Tensor& target, const Tensor& source, const Context& context) {
    if (!has_values(&source) || share_values(&target, &source)) return;
    const size_t bytes = span_of(source) * size_of(source.dtype());
    copy_bytes(target.place(), lowest_address(target), source.place(), lowest_address(source), bytes, context);
}

void read(const Tensor& tensor, int64_t start, int64_t count, void* target, const Context& context) {
    const int64_t size = size_of(tensor.dtype());
    copy_bytes(phi::CPUPlace(), target, tensor.place(), lowest_address(tensor) + start * size, count * size, context);
}

std::vector<double> sampled_values(const Tensor& tensor, const Context& context) {
    const int64_t span = span_of(tensor), count = std::min(span, kStretches * kStretchLength);
    const int64_t stretches = count < span ? kStretches : 1, length = count / stretches;
    Tensor sample = allocated_on_host(phi::DDim{count}, tensor.dtype());
    for (int64_t i = 0; i < stretches; ++i) {
        char* target = static_cast<char*>(sample.data()) + i * length * size_of(tensor.dtype());
        read(tensor, (span - length) * i / (kStretches - 1), length, target, context);
    }
    if (is_half(sample.dtype())) sample = converted(sample, DataType::FLOAT32, context);
    const bool has_pairs = is_complex(sample.dtype());
    sample = converted(sample, has_pairs ? DataType::COMPLEX128 : DataType::FLOAT64, context);
    const auto* values = static_cast<const double*>(sample.data());
    return {values, values + count * (1 + has_pairs)};
}

}  // namespace nd::table
