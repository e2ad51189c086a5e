// Batch norm's steps in pairs. Where it can, a pair takes a few channels at a time, so that its second step finds
// them in the cache.
#include <atomic>
#include <new>
#include <type_traits>

#include "caches.h"
#include "channel_coefficients.h"
#include "channel_sums.h"
#include "isa.h"
#include "plan.h"
#include "rescaled_channels.h"

namespace nd {
namespace {

constexpr Index kMinPlaneBytes = 4096;  // shorter runs defeat the prefetchers
constexpr Index kMinBlockBytes = 128 << 10, kMaxBlockBytes = 2 << 20;
constexpr Index kMinBlocks = 16;  // threads take whole blocks

// A tensor that fills less than half of the cache is still there for the second step anyway. Blocks change no bit.
RowChunks channel_blocks(const ChannelLayout& layout) {
    const Index plane = layout.inner * size_of(layout.dtype), channel = layout.outer * plane;
    const RowChunks blocks{layout.channels, (kMinBlockBytes + channel - 1) / channel};
    const bool pays = layout.bytes() >= cache_sizes().last_level / 2 && plane >= kMinPlaneBytes &&
                      plane % kCacheLine == 0 && channel <= kMaxBlockBytes && blocks.count() >= kMinBlocks &&
                      blocks.count() <= kMaxChunks;
    return pays ? blocks : RowChunks{layout.channels, layout.channels};
}

// Where a block's part of each tensor starts. Null stays null.
struct Offsets {
    Index first_channel;
    const ChannelLayout& layout;

    template <class Void>
    Void* planes(Void* tensor) const {
        return shifted(tensor, layout.inner * size_of(layout.dtype));
    }

    template <class Void>
    Void* vector(Void* values) const {
        return shifted(values, size_of(compute_dtype(layout.dtype)));
    }

    template <class Void>
    Void* shifted(Void* start, Index bytes_per_channel) const {
        using Byte = std::conditional_t<std::is_const_v<Void>, const char, char>;
        return start ? static_cast<Byte*>(start) + first_channel * bytes_per_channel : nullptr;
    }
};

// Calls steps(plan of a block, its offsets), and returns the number of blocks.
// `tensors` is how many of x's size the steps read and write.
template <class Steps>
Index for_each_block(BatchNormPlan whole, int tensors, const Steps& steps) {
    whole.is_training = true;
    const RowChunks blocks = channel_blocks(whole.layout);
    if (blocks.count() == 1) {
        steps(whole, Offsets{0, whole.layout});
        return 1;
    }
    std::atomic<bool> out_of_memory{false};
    const int threads = useful_threads(tensors * whole.layout.bytes(), whole.max_threads);
    parallel_for(blocks.count(), threads, [&](Index block, int slot) {
        BatchNormPlan part = whole;
        part.max_threads = 1;
        part.layout.channels = blocks.end(block) - blocks.first(block);
        part.layout.other_channels = whole.layout.channels - part.layout.channels;
        part.layout.next_block = slot == 0 ? blocks.rows_per_chunk : -blocks.rows_per_chunk;  // workers go backwards
        try {
            steps(part, Offsets{blocks.first(block), whole.layout});
        } catch (const std::bad_alloc&) {
            out_of_memory = true;
        }
    });
    if (out_of_memory) throw std::bad_alloc();
    return blocks.count();
}

template <class C>
RescaledChannels<C> rescaled(const BatchNormPlan& plan, const void* x, const void* variance, double epsilon) {
    return {active_kernels(), plan.layout, 1, x, epsilon, [=](Index i) { return static_cast<const C*>(variance)[i]; }};
}

// Runs forward again if the variance of a channel shows that its squares left C's range.
template <class C>
void rescue_forward(const BatchNormPlan& plan, const void* x, const void* weight, const void* bias, double epsilon,
                    void* y, C* mean, C* variance) {
    const RescaledChannels<C> input = rescaled<C>(plan, x, variance, epsilon);
    if (!input) return;
    plan.moments(input.x(), mean, variance);
    plan.normalise(input.x(), {mean, variance, epsilon, input.all()}, weight, bias, y);
    for (Index i = 0; i < plan.layout.channels; ++i) {
        const Rescaling by = input.of(i);
        mean[i] = C(mean[i] / by.scale + by.origin);
        variance[i] = C(variance[i] / by.scale / by.scale);
    }
}

// Runs backward if a saved variance is beyond C's range, and returns whether it did.
template <class C>
bool rescue_backward(const BatchNormPlan& plan, const void* x, const void* grad, const Statistics& saved,
                     const void* weight, void* dx, void* dweight, void* dbias) {
    const RescaledChannels<C> input = rescaled<C>(plan, x, saved.variance, saved.epsilon);
    if (!input) return false;
    const Rows<C> moments(2, plan.layout.channels);
    plan.moments(input.x(), moments[0], moments[1]);
    const Statistics found{moments[0], moments[1], saved.epsilon, input.all()};
    plan.sums(input.x(), grad, found, dweight, dbias);
    if (!dx) return true;
    const double count = double(plan.layout.outer * plan.layout.inner);
    plan.input_gradient(input.x(), grad, found, weight, dweight, dbias, count, dx);
    input.restore_gradient(dx);
    return true;
}

}  // namespace

Index BatchNormPlan::training(const void* x, const void* weight, const void* bias, double epsilon, void* y, void* mean,
                              void* variance) const {
    const Index blocks = for_each_block(*this, 2, [&](const BatchNormPlan& plan, const Offsets& at) {
        plan.moments(at.planes(x), at.vector(mean), at.vector(variance));
        const Statistics found{at.vector(mean), at.vector(variance), epsilon};
        plan.normalise(at.planes(x), found, at.vector(weight), at.vector(bias), at.planes(y));
    });
    with_compute_type(layout.dtype, [&](auto compute) {
        using C = decltype(compute);
        rescue_forward(*this, x, weight, bias, epsilon, y, static_cast<C*>(mean), static_cast<C*>(variance));
    });
    return blocks;
}

Index BatchNormPlan::training_backward(const void* x, const void* grad, const Statistics& statistics,
                                       const void* weight, void* dx, void* dweight, void* dbias) const {
    const auto rescue = layout.dtype == Dtype::float64 ? rescue_backward<double> : rescue_backward<float>;
    if (rescue(*this, x, grad, statistics, weight, dx, dweight, dbias)) return 1;
    if (!dx) {
        sums(x, grad, statistics, dweight, dbias);
        return 1;
    }
    return for_each_block(*this, 3, [&](const BatchNormPlan& plan, const Offsets& at) {
        const Statistics own{at.vector(statistics.mean), at.vector(statistics.variance), statistics.epsilon};
        plan.sums(at.planes(x), at.planes(grad), own, at.vector(dweight), at.vector(dbias));
        plan.input_gradient(at.planes(x), at.planes(grad), own, at.vector(weight), at.vector(dweight),
                            at.vector(dbias), double(layout.outer * layout.inner), at.planes(dx));
    });
}

}  // namespace nd
