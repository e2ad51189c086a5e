#include "batch_norm_plan.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "channel_sums.h"
#include "columns.h"
#include "isa.h"

namespace nd {
namespace {

template <class Visit>
void with_compute_type(Dtype dtype, Visit visit) {
    dtype == Dtype::float64 ? visit(double{}) : visit(float{});
}

// A per-channel input in the compute type. Converts to false if it is absent.
template <class C>
class PerChannel {
public:
    PerChannel(const KernelTable& kernels, const void* values, Dtype dtype, Index channels)
        : values_(Parameter::shift(kernels, values, dtype, channels, Parameter::Order::plain)) {}

    const C* data() const { return static_cast<const C*>(values_.data()); }
    explicit operator bool() const { return data(); }
    double operator[](Index channel) const { return data()[channel]; }

private:
    Parameter values_;
};

// What every step after the moments needs: the mean, and r.
template <class C>
class Standardiser {
public:
    Standardiser(const KernelTable& kernels, const BatchNormPlan& plan, const Statistics& statistics)
        : mean(kernels, statistics.mean, plan.mean_dtype, plan.layout.channels),
          r_(plan.layout.channels * sizeof(double)) {
        const Index channels = plan.layout.channels;
        const PerChannel<C> variance(kernels, statistics.variance, plan.variance_dtype, channels);
        const double epsilon = statistics.epsilon;
        for (Index i = 0; i < channels; ++i) r()[i] = 1 / std::sqrt(variance[i] + epsilon);
    }

    double* r() const { return reinterpret_cast<double*>(r_.data()); }

    const PerChannel<C> mean;

private:
    Buffer r_;
};

// Lays out coefficients for `map_channels`, and runs it.
template <class C>
class ChannelMap {
public:
    enum Coefficient { centre, slope, shift, scale, kinds };

    ChannelMap(const KernelTable& kernels, const ChannelLayout& layout)
        : kernels_(kernels),
          layout_(layout),
          run_(layout.by_planes(kernels) ? layout.inner : 1),
          row_entries_(layout.width() / run_),
          period_(row_entries_ * ((kMaxPackSize + row_entries_ - 1) / row_entries_)),
          stride_(whole_packs(period_) + kMaxPackSize),
          paired_(layout.dtype == Dtype::bfloat16 && run_ == 1 && period_ % kPairedWidthMultiple == 0 &&
                  layout.outer >= kMinRowsToPair),
          table_(kinds * stride_ * sizeof(C)) {}

    template <class OfChannel>
    void set(Coefficient kind, OfChannel value) const {
        C* entries = row(kind);
        const Index channels = layout_.channels, repeats = row_entries_ / channels;
        if (repeats == 1) {
            for (Index i = 0; i < channels; ++i) entries[i] = C(value(i));
        } else {
            for (Index i = 0; i < channels; ++i) std::fill_n(entries + i * repeats, repeats, C(value(i)));
        }
        for (Index i = row_entries_; i < period_ + kMaxPackSize; ++i) entries[i] = entries[i - row_entries_];
        if (paired_) kernels_.pair_lanes(reinterpret_cast<float*>(entries), period_);
    }

    // `scale` is needed only with `grad`.
    void run(const void* x, const void* grad, void* target, const BatchNormPlan& plan) const {
        const Index item = size_of(layout_.dtype), stride = layout_.stride();
        const Index tensor_bytes = layout_.outer * stride * item, bytes = tensor_bytes * (grad ? 3 : 2);
        const bool is_block = layout_.other_channels > 0;
        // In training x, y and both their gradients compete for the cache.
        const bool stream = worth_streaming(plan.is_training ? 4 * tensor_bytes : bytes) &&
                            can_stream(target, is_block ? stride * item : kCacheLine);
        ChannelMapArgs args{x, grad, target, layout_.dtype, row(centre), row(slope), row(shift), row(scale),
                            run_, period_, 1, 0, kPrefetchBytes / item, stream, paired_};
        if (is_block) {
            // This block is in the cache, so fetching the next one keeps memory busy in both directions.
            args.rows = layout_.outer, args.stride = stride, args.ahead = layout_.next_block * layout_.inner;
            return kernels_.map_channels(args, 0, layout_.width());
        }
        const Index elements = layout_.elements();
        const int threads = useful_threads(bytes, plan.max_threads);
        const RowChunks chunks{elements, whole_packs(balanced_chunks(elements, bytes, threads).rows_per_chunk)};
        parallel_for(chunks.count(), threads,
                     [&](Index chunk, int) { kernels_.map_channels(args, chunks.first(chunk), chunks.end(chunk)); });
    }

private:
    // Both lane orders give the same bits. Reordering the coefficients pays only over enough rows.
    static constexpr Index kMinRowsToPair = 16;
    static constexpr Index kPrefetchBytes = 2048;

    C* row(Coefficient kind) const { return reinterpret_cast<C*>(table_.data()) + kind * stride_; }

    const KernelTable& kernels_;
    ChannelLayout layout_;
    Index run_, row_entries_, period_, stride_;
    bool paired_;
    Buffer table_;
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
        channel_moments(active_kernels(), layout, max_threads, x, static_cast<C*>(mean), static_cast<C*>(variance));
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
        map.run(x, nullptr, y, *this);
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
            return map.run(grad, nullptr, dx, *this);
        }
        const PerChannel<C> dweights(kernels, dweight, dweight_dtype, layout.channels);
        const PerChannel<C> dbiases(kernels, dbias, dbias_dtype, layout.channels);
        const double share = 1 / count;
        map.set(map.centre, [&](Index i) { return standard.mean[i]; });
        map.set(map.slope, [&](Index i) { return -dweights[i] * share * standard.r()[i]; });
        map.set(map.shift, [&](Index i) { return -dbiases[i] * share; });
        map.set(map.scale, scale);
        map.run(x, grad, dx, *this);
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
