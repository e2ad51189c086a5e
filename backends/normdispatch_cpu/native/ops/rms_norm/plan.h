// What is fixed for all RMSNorm calls of one signature, and how such a call is split over threads.
#pragma once

#include <optional>

#include "dtype.h"

namespace nd {

// Tensors are contiguous and not empty. Either all dtypes are float64 or none is.
struct RmsNormPlan {
    Index rows, width;
    Dtype x_dtype, y_dtype;
    std::optional<Dtype> weight_dtype, bias_dtype, residual_dtype, round_to;
    double epsilon, weight_offset;
    int max_threads;

    Index elements() const { return rows * width; }
    void validate() const;

    void forward(const void* x, const void* weight, const void* bias, const void* residual, void* y, void* total) const;

    // With a residual, `x` is the total. Null stands for a gradient that is absent or not wanted.
    void backward(const void* grad, const void* x, const void* weight, const void* total_grad, void* dx, void* dweight,
                  void* dbias) const;

private:
    Dtype total_dtype() const;
    Index tile_rows() const;
};

}  // namespace nd
