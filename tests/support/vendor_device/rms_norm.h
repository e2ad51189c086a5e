// RMSNorm as the vendors offer it: as custom ops, and as Paddle's own fused kernel.
#pragma once

#include "paddle/phi/api/ext/op_meta_info.h"
#include "paddle/phi/api/include/context_pool.h"
#include "values.h"

namespace {

constexpr int64_t kWidestRowInSharedMemory = 16000;

struct Normalised {
    Values y, inverse_rms;
};

Normalised normalise(const Values& x, const Values& weight, float epsilon) {
    const size_t width = weight.size();
    Normalised result{x, Values(x.size() / width)};
    for (size_t row = 0; row < result.inverse_rms.size(); ++row) {
        double *y = &result.y[row * width], squares = 0;
        for (size_t i = 0; i < width; ++i) squares += y[i] * y[i];
        const float inverse = result.inverse_rms[row] = 1 / std::sqrt(squares / width + epsilon);
        for (size_t i = 0; i < width; ++i) y[i] *= inverse * weight[i];
    }
    return result;
}

struct Gradients {
    Values x, weight;
};

Gradients differentiate(const Values& x, const Values& weight, const Values& inverse_rms, const Values& grad) {
    const size_t width = weight.size();
    Gradients result{Values(x.size()), Values(width)};
    for (size_t start = 0; start < x.size(); start += width) {
        const double inverse = inverse_rms[start / width], *h = &x[start], *g = &grad[start];
        double slope = 0;
        for (size_t i = 0; i < width; ++i) slope += g[i] * weight[i] * h[i] * inverse / width;
        for (size_t i = 0; i < width; ++i) {
            result.x[start + i] = (g[i] * weight[i] - h[i] * inverse * slope) * inverse;
            result.weight[i] += g[i] * h[i] * inverse;
        }
    }
    return result;
}

Values sum_of(Values left, const Values& right) {
    for (size_t i = 0; i < left.size(); ++i) left[i] += right[i % right.size()];
    return left;
}

void fused_rms_norm(const Context& context, const Dense& x, const Optional&, const Optional& residual,
                    const Dense& weight, const Optional& bias, float epsilon, int axis, float, int, float, float,
                    Dense* out, Dense* total, Dense* inverse_rms) {
    launched += "fused_rms_norm ";
    PD_CHECK(vendor != "npu", "Unimplemented: this kernel is registered only for export");
    PD_CHECK(axis == x.dims().size() - 1 && weight.dtype() == x.dtype(), "the stand-in got another axis or dtype");
    PD_CHECK(vendor != "intel_hpu" || x.dims().size() == 3, "x must have rank 3");
    for (const Dense* input : {&x, &weight, residual.get_ptr(), bias.get_ptr()}) {
        if (input) check_aligned(*input);
    }
    const bool takes_options = vendor != "intel_hpu";
    if (residual) write(context, takes_options ? sum_of(read(x), read(*residual)) : unwritten(x), x.dtype(), total);
    Normalised result = normalise(read(residual && takes_options ? *total : x), read(weight), epsilon);
    if (bias && takes_options) result.y = sum_of(result.y, read(*bias));
    const bool is_launched = vendor != "gcu" && !(is_cuda_port && width_of(x) > kWidestRowInSharedMemory);
    write(context, is_launched ? result.y : unwritten(x), x.dtype(), out);
    write(context, result.inverse_rms, DataType::FLOAT32, inverse_rms);
}

void fused_rms_norm_grad(const Context& context, const Dense& x, const Optional&, const Optional& residual,
                         const Dense& weight, const Optional& bias, const Dense& inverse_rms, const Dense& grad, float,
                         int, float, Dense* dx, Dense* dweight, Dense*) {
    launched += "fused_rms_norm_grad ";
    PD_CHECK(!residual && !bias, "Unimplemented: the backward takes no bias or residual");
    check_aligned(grad);
    PD_CHECK(dx && dweight, "the tensor to allocate is nullptr");
    const Gradients result = differentiate(read(x), read(weight), read(inverse_rms), read(grad));
    write(context, result.x, x.dtype(), dx);
    write(context, result.weight, x.dtype(), dweight);
}

using paddle::Tensor;
using Tensors = std::vector<Tensor>;

const Dense& dense(const Tensor& tensor) { return *static_cast<const Dense*>(tensor.impl().get()); }

Tensor new_tensor(const Values& values, const std::vector<int64_t>& shape, DataType dtype, const Tensor& beside) {
    auto result = std::make_shared<Dense>();
    result->Resize(common::make_ddim(shape));
    const auto* context = paddle::experimental::DeviceContextPool::Instance().Get(beside.place());
    write(*static_cast<const Context*>(context), values, dtype, result.get());
    return Tensor(result);
}

// y has the weight's dtype. Only gcu keeps no statistic, since it has no backward.
Tensors custom_norm(const Tensor& x, const Tensor& weight, float epsilon) {
    launched += "custom_norm ";
    std::vector<int64_t> per_row = x.shape();
    per_row.back() = 1;
    if (vendor == "sdaa") {
        PD_CHECK(x.dtype() == DataType::FLOAT32 && weight.dtype() == DataType::FLOAT32, "only float32 is supported");
        PD_CHECK(per_row.size() <= 4 && weight.shape().size() == 1, "x must have rank 4 or less, and weight rank 1");
        per_row = {x.numel() / weight.numel()};
    }
    const Normalised result = normalise(read(dense(x)), read(dense(weight)), epsilon);
    const Tensor y = new_tensor(result.y, x.shape(), weight.dtype(), x);
    if (vendor == "gcu") return {y};
    return {y, new_tensor(result.inverse_rms, per_row, DataType::FLOAT32, x)};
}

Tensors custom_norm_grad(const Tensor& x, const Tensor& weight, const Tensor& inverse_rms, const Tensor& grad, float) {
    launched += "custom_norm_grad ";
    const Gradients result =
        differentiate(read(dense(x)), read(dense(weight)), read(dense(inverse_rms)), read(dense(grad)));
    return {new_tensor(result.x, x.shape(), x.dtype(), x),
            new_tensor(result.weight, weight.shape(), vendor == "npu" ? DataType::FLOAT32 : x.dtype(), x)};
}

Tensors custom_add_norm(const Tensor& x, const Tensor& residual, const Tensor& weight, float epsilon) {
    launched += "custom_add_norm ";
    PD_CHECK(x.shape().size() == 2, "x must have rank 2");
    const Tensor total = new_tensor(sum_of(read(dense(x)), read(dense(residual))), x.shape(), weight.dtype(), x);
    const Values y = normalise(read(dense(total)), read(dense(weight)), epsilon).y;
    return {new_tensor(y, x.shape(), weight.dtype(), x), total};
}

}  // namespace
