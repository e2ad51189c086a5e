// Reductions over all values of each channel. C, the compute type, is float or double.
#pragma once

#include "channel_tiles.h"

namespace nd {

// The mean and the biased variance.
template <class C>
void channel_moments(const KernelTable& kernels, const ChannelLayout& layout, int max_threads, const void* x, C* mean,
                     C* variance);

// sum(grad), and sum(grad * (x - mean)) * factor.
template <class C>
void channel_gradient_sums(const KernelTable& kernels, const ChannelLayout& layout, int max_threads, const void* x,
                           const void* grad, const C* mean, const double* factor, C* sums, C* products);

}  // namespace nd
