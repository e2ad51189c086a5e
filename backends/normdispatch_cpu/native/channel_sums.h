// Reductions over all values of each channel. C, the compute type, is float or double; R is C or double.
#pragma once

#include "buffer_pool.h"
#include "channel_tiles.h"

namespace nd {

// Uninitialised rows that share no cache line.
template <class T>
class Rows {
public:
    Rows(Index rows, Index width) : stride_(padded(width * sizeof(T))), buffer_(rows * stride_) {}
    T* operator[](Index row) const { return reinterpret_cast<T*>(buffer_.data() + row * stride_); }
    Index stride() const { return stride_ / sizeof(T); }

private:
    Index stride_;
    Buffer buffer_;
};

// The mean and the biased variance.
template <class C, class R>
void channel_moments(const KernelTable& kernels, const ChannelLayout& layout, int max_threads, const void* x, R* mean,
                     R* variance);

// Takes grad back through a SiLU whose input was (x - mean) * slope + shift, with coefficients per channel.
template <class C>
struct ThroughSilu {
    const C *slopes = nullptr, *shifts = nullptr;
    void* kept = nullptr;  // receives the result, unless it is null; not for half types
};

// sum(grad), and sum(grad * (x - mean)) * factor.
template <class C, class R>
void channel_gradient_sums(const KernelTable& kernels, const ChannelLayout& layout, int max_threads, const void* x,
                           const void* grad, const C* mean, const double* factor, R* sums, R* products,
                           const ThroughSilu<C>& silu = {});

}  // namespace nd
