// GroupNorm. With r = 1 / sqrt(variance + epsilon) and n = (x - mean) * r in each group of each sample, and with g the
// gradient that reaches n * weight + bias:
//
//   y = n * weight + bias, or its SiLU      dweight = sum(g * n)      dbias = sum(g)
//   dx = r * (g * weight - mean(g * weight) - n * mean(g * weight * n))
#pragma once

#include "dtype.h"

namespace nd {

// Tensors are contiguous and not empty. Either all dtypes are float64 or none is.
struct GroupNormPlan {
    Index batch, channels, positions, groups;
    bool channels_last, silu;
    Dtype dtype, weight_dtype, bias_dtype;
    double epsilon;
    int max_threads;

    Index elements() const { return batch * channels * positions; }
    Index members() const { return channels / groups; }
    void validate() const;

    // The parameters and the gradients may be null.
    // Both return among how many threads they split a group, which nothing but speed would show otherwise.
    Index forward(const void* x, const void* weight, const void* bias, void* y) const;
    Index backward(const void* grad, const void* x, const void* weight, const void* bias, void* dx, void* dweight,
                   void* dbias) const;
};

}  // namespace nd
