// The four local steps of batch norm. Per channel, with r = 1 / sqrt(variance + epsilon) and n = (x - mean) * r:
//
//   y = n * weight + bias      dweight = sum(grad * n)      dbias = sum(grad)
//   dx = weight * r * (grad - dbias / count - n * dweight / count)
#pragma once

#include "channel_tiles.h"
#include "rescaling.h"

namespace nd {

struct Statistics {
    const void *mean, *variance;
    double epsilon;
    const Rescaling* rescalings = nullptr;  // by channel, if these are the statistics of a rescaled x
};

// Tensors are contiguous and not empty. Either all dtypes are float64 or none is.
// Per-channel results have the compute dtype. `weight` and `bias` may be null.
struct BatchNormPlan {
    ChannelLayout layout;
    Dtype mean_dtype, variance_dtype, weight_dtype, bias_dtype, dweight_dtype, dbias_dtype;  // as inputs
    int max_threads;
    bool is_training = false;  // set by the two methods of that name, for their steps

    Index elements() const { return layout.elements(); }
    void validate() const;

    void moments(const void* x, void* mean, void* variance) const;
    void normalise(const void* x, const Statistics& statistics, const void* weight, const void* bias, void* y) const;
    void sums(const void* x, const void* grad, const Statistics& statistics, void* dweight, void* dbias) const;

    // Without `dweight` and `dbias` the statistics are constants: dx = weight * r * grad, and x is not read.
    void input_gradient(const void* x, const void* grad, const Statistics& statistics, const void* weight,
                        const void* dweight, const void* dbias, double count, void* dx) const;

    // `moments` and `normalise`; `sums` and `input_gradient`. All per-channel tensors have the compute dtype.
    // Both return how many blocks of channels they took, which nothing but speed would show otherwise.
    Index training(const void* x, const void* weight, const void* bias, double epsilon, void* y, void* mean,
                   void* variance) const;
    // `dx` may be null.
    Index training_backward(const void* x, const void* grad, const Statistics& statistics, const void* weight, void* dx,
                            void* dweight, void* dbias) const;
};

// result = old * momentum + batch * (1 - momentum), all in float32 or all in float64.
void blend_running(Dtype dtype, Index channels, double momentum, const void* old, const void* batch, void* result);

}  // namespace nd
