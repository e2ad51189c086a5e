#include "plan.h"

#include <cmath>
#include <limits>
#include <stdexcept>

#include "channel_coefficients.h"
#include "channel_sums.h"
#include "isa.h"

namespace nd {
namespace {

// What every step after the moments needs: the mean, and r.
template <class C>
class Standardiser {
public:
    Standardiser(const KernelTable& kernels, const BatchNormPlan& plan, const Statistics& statistics)
        : mean(kernels, statistics.mean, plan.mean_dtype, plan.layout.channels),
          r_(plan.layout.channels * sizeof(double)) {
        const Index channels = plan.layout.channels;
        const PerChannel<C> variance(kernels, statistics.variance, plan.variance_dtype, channels);
        for (Index i = 0; i < channels; ++i) {
            const double scale = statistics.rescalings ? statistics.rescalings[i].scale : 1;
            const double square = variance[i] + statistics.epsilon * scale * scale;
            // A variance that overflowed would give zeros, and one that underflowed has lost its digits.
            r()[i] = square >= std::numeric_limits<C>::min() && square < HUGE_VAL ? 1 / std::sqrt(square) : NAN;
        }
    }

    double* r() const { return reinterpret_cast<double*>(r_.data()); }

    const PerChannel<C> mean;

private:
    Buffer r_;
};

}  // namespace

void BatchNormPlan::validate() const {
    if (layout.outer < 1 || layout.channels < 1 || layout.inner < 1) {
        throw std::invalid_argument("outer, channels and inner must be positive");
    }
    for (Dtype dtype : {mean_dtype, variance_dtype, weight_dtype, bias_dtype, dweight_dtype, dbias_dtype}) {
        if (compute_dtype(dtype) != compute_dtype(layout.dtype)) {
            throw std::invalid_argument("float64 cannot be mixed with other dtypes");
        }
    }
}

void BatchNormPlan::moments(const void* x, void* mean, void* variance) const {
    with_compute_type(layout.dtype, [&](auto compute) {
        using C = decltype(compute);
        channel_moments<C>(active_kernels(), layout, max_threads, x, static_cast<C*>(mean), static_cast<C*>(variance));
    });
}

void BatchNormPlan::normalise(const void* x, const Statistics& statistics, const void* weight, const void* bias,
                              void* y) const {
    const KernelTable& kernels = active_kernels();
    with_compute_type(layout.dtype, [&](auto compute) {
        using C = decltype(compute);
        const Standardiser<C> standard(kernels, *this, statistics);
        const PerChannel<C> weights(kernels, weight, weight_dtype, layout.channels);
        const PerChannel<C> biases(kernels, bias, bias_dtype, layout.channels);
        const ChannelMap<C> map(kernels, layout);
        map.set(map.centre, [&](Index i) { return standard.mean[i]; });
        map.set(map.slope, [&](Index i) { return standard.r()[i] * (weights ? weights[i] : 1); });
        map.set(map.shift, [&](Index i) { return biases ? biases[i] : 0; });
        map.run(x, nullptr, y, max_threads, is_training);
    });
}

void BatchNormPlan::sums(const void* x, const void* grad, const Statistics& statistics, void* dweight,
                         void* dbias) const {
    const KernelTable& kernels = active_kernels();
    with_compute_type(layout.dtype, [&](auto compute) {
        using C = decltype(compute);
        const Standardiser<C> standard(kernels, *this, statistics);
        channel_gradient_sums(kernels, layout, max_threads, x, grad, standard.mean.data(), standard.r(),
                              static_cast<C*>(dbias), static_cast<C*>(dweight));
    });
}

void BatchNormPlan::input_gradient(const void* x, const void* grad, const Statistics& statistics, const void* weight,
                                   const void* dweight, const void* dbias, double count, void* dx) const {
    const KernelTable& kernels = active_kernels();
    with_compute_type(layout.dtype, [&](auto compute) {
        using C = decltype(compute);
        const Standardiser<C> standard(kernels, *this, statistics);
        const PerChannel<C> weights(kernels, weight, weight_dtype, layout.channels);
        const auto scale = [&](Index i) { return standard.r()[i] * (weights ? weights[i] : 1); };
        const ChannelMap<C> map(kernels, layout);
        if (!dweight || !dbias) {
            map.set(map.centre, [](Index) { return 0; });
            map.set(map.slope, scale);
            map.set(map.shift, [](Index) { return 0; });
            return map.run(grad, nullptr, dx, max_threads, is_training);
        }
        const PerChannel<C> dweights(kernels, dweight, dweight_dtype, layout.channels);
        const PerChannel<C> dbiases(kernels, dbias, dbias_dtype, layout.channels);
        const double share = 1 / count;
        map.set(map.centre, [&](Index i) { return standard.mean[i]; });
        map.set(map.slope, [&](Index i) { return -dweights[i] * share * standard.r()[i]; });
        map.set(map.shift, [&](Index i) { return -dbiases[i] * share; });
        map.set(map.scale, scale);
        map.run(x, grad, dx, max_threads, is_training);
    });
}

void blend_running(Dtype dtype, Index channels, double momentum, const void* old, const void* batch, void* result) {
    with_compute_type(dtype, [&](auto compute) {
        using C = decltype(compute);
        const C *before = static_cast<const C*>(old), *now = static_cast<const C*>(batch);
        C* blended = static_cast<C*>(result);
        for (Index i = 0; i < channels; ++i) blended[i] = C(before[i] * momentum + now[i] * (1 - momentum));
    });
}

}  // namespace nd
