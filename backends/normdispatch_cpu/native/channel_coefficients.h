// Values that have one entry per channel, and the elementwise pass that applies them to a tensor.
#pragma once

#include <algorithm>

#include "caches.h"
#include "channel_tiles.h"
#include "columns.h"

namespace nd {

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

// Lays out coefficients for `map_channels`, and runs it.
template <class C>
class ChannelMap {
public:
    enum Coefficient { centre, slope, shift, scale, weight, bias, kinds };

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

    // Batch norm's formulas. `scale` is needed only with `grad`.
    void run(const void* x, const void* grad, void* target, int max_threads, bool is_training) const {
        const Index item = size_of(layout_.dtype), stride = layout_.stride();
        const Index tensor_bytes = layout_.outer * stride * item, bytes = tensor_bytes * (grad ? 3 : 2);
        const bool is_block = layout_.other_channels > 0;
        // In training x, y and both their gradients compete for the cache.
        const bool stream = worth_streaming(is_training ? 4 * tensor_bytes : bytes, max_threads) &&
                            can_stream(target, is_block ? stride * item : kCacheLine);
        ChannelMapArgs args = arguments(grad ? ChannelFormula::gradient : ChannelFormula::affine, x, grad, target);
        args.stream = stream;
        if (is_block) {
            // This block is in the cache, so fetching the next one keeps memory busy in both directions.
            args.rows = layout_.outer, args.stride = stride, args.ahead = layout_.next_block * layout_.inner;
            return kernels_.map_channels(args, 0, layout_.width());
        }
        run(args, max_threads);
    }

    // They prefetch within the tensor, and do not stream.
    ChannelMapArgs arguments(ChannelFormula formula, const void* x, const void* grad, void* target) const {
        return {x, grad, target, layout_.dtype, formula, row(centre), row(slope), row(shift), row(scale), row(weight),
                row(bias), run_, period_, 1, 0, kPrefetchBytes / size_of(layout_.dtype), false, paired_};
    }

    // For a layout without other channels.
    void run(const ChannelMapArgs& args, int max_threads) const {
        const Index elements = layout_.elements(), bytes = layout_.bytes() * (args.grad ? 3 : 2);
        const int threads = useful_threads(bytes, max_threads);
        const RowChunks chunks{elements, whole_packs(balanced_chunks(elements, bytes, threads).rows_per_chunk)};
        parallel_for(chunks.count(), threads,
                     [&](Index chunk, int) { kernels_.map_channels(args, chunks.first(chunk), chunks.end(chunk)); });
    }

private:
    // Both lane orders give the same bits. Reordering the coefficients pays only over enough rows.
    static constexpr Index kMinRowsToPair = 16;

    C* row(Coefficient kind) const { return reinterpret_cast<C*>(table_.data()) + kind * stride_; }

    const KernelTable& kernels_;
    ChannelLayout layout_;
    Index run_, row_entries_, period_, stride_;
    bool paired_;
    Buffer table_;
};

}  // namespace nd
