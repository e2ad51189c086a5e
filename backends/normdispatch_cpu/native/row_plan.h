// What is fixed for all RMSNorm or LayerNorm calls of one signature, and how such a call is split over threads.
#pragma once

#include <optional>

#include "row_kernels.h"

namespace nd {

// Tensors are contiguous and not empty. Either all dtypes are float64 or none is. A gate excludes a residual.
struct RowPlan {
    const RowKernels& (*row_kernels)(Isa);
    Index rows, width;
    Dtype x_dtype, y_dtype;
    std::optional<Dtype> weight_dtype, bias_dtype, residual_dtype, gate_dtype, round_to;
    double epsilon, weight_offset;
    int max_threads;

    Index elements() const { return rows * width; }
    const RowPlan& validated() const;

    void normalise(const void* x, const void* weight, const void* bias, const void* residual, const void* gate, void* y,
                   void* total, float* means = nullptr, float* variances = nullptr) const;

    // With a residual, `x` is the total. Null stands for a gradient that is absent or not wanted.
    void differentiate(const void* grad, const void* x, const void* weight, const void* bias, const void* gate,
                       const void* total_grad, void* dx, void* dweight, void* dbias, void* dgate) const;

private:
    Dtype total_dtype() const;
    Index tile_rows() const;
    Index tile_bytes(Dtype dtype) const;
};

// The methods of a plan that has no gate.
template <class Plan>
void forward_ungated(const Plan& plan, const void* x, const void* weight, const void* bias, const void* residual,
                     void* y, void* total) {
    plan.normalise(x, weight, bias, residual, nullptr, y, total);
}

template <class Plan>
void backward_ungated(const Plan& plan, const void* grad, const void* x, const void* weight, const void* total_grad,
                      void* dx, void* dweight, void* dbias) {
    plan.differentiate(grad, x, weight, nullptr, nullptr, total_grad, dx, dweight, dbias, nullptr);
}

}  // namespace nd
