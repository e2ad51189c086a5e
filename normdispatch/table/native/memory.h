// Reading, writing and converting the values of tensors, on the host and on devices. Each copy waits for its device.
#pragma once

#include <vector>

#include "paddle.h"

namespace nd::table {

// It is looked up once, since a predictor's thread may have contexts of its own, and none for the CPU.
const Context& host();

inline phi::DenseTensorMeta& meta_of(Tensor& tensor) { return const_cast<phi::DenseTensorMeta&>(tensor.meta()); }
inline bool is_cpu(const phi::Place& place) { return place.GetType() == phi::AllocationType::CPU; }
inline bool is_half(DataType dtype) { return dtype == DataType::FLOAT16 || dtype == DataType::BFLOAT16; }
inline bool is_complex(DataType dtype) { return dtype == DataType::COMPLEX64 || dtype == DataType::COMPLEX128; }
inline bool is_real(DataType dtype) {
    return is_half(dtype) || dtype == DataType::FLOAT32 || dtype == DataType::FLOAT64;
}

// An input of which a gradient needs only the shape has none, and nor has an empty tensor.
inline bool has_values(const Tensor* tensor) { return tensor && tensor->initialized() && tensor->numel() > 0; }
inline bool share_values(const Tensor* a, const Tensor* b) {
    return has_values(a) && has_values(b) && a->Holder() == b->Holder() && a->meta().offset == b->meta().offset;
}

// The number of elements from a tensor's lowest address to its highest, which for a view includes the gaps.
int64_t span_of(const Tensor& tensor);

// All the memory that a tensor is a view of, with one axis.
Tensor whole_holder(const Tensor& tensor);

// A contiguous tensor like this one, without memory.
Tensor blank(const Tensor& like, DataType dtype);
Tensor allocated_on_host(const phi::DDim& dims, DataType dtype);

// These two keep the strides. `context` is that of the tensor's device.
Tensor copy_to_host(const Tensor& tensor, const Context& context);
Tensor converted(const Tensor& tensor, DataType dtype, const Context& context);

// The two have the same dtype and span, and either may be on the device of `context`.
void overwrite(const Tensor& target, const Tensor& source, const Context& context);

// Copies some elements of the tensor's span to the host.
void read(const Tensor& tensor, int64_t start, int64_t count, void* target, const Context& context);

// All values of a small tensor, or else stretches that include both ends. A complex value gives two.
std::vector<double> sampled_values(const Tensor& tensor, const Context& context);

}  // namespace nd::table
