#include "plan.h"

#include <cmath>
#include <stdexcept>

#include "blocks.h"
#include "channel_coefficients.h"
#include "channel_sums.h"
#include "isa.h"
#include "rescaled_channels.h"

namespace nd {
namespace {

// The steps of one call. C is the compute type.
template <class C>
class Steps {
public:
    // `tensors` is how many of x's size the call reads and writes.
    Steps(const GroupNormPlan& plan, const void* weight, const void* bias, int tensors)
        : plan_(plan),
          kernels_(active_kernels()),
          blocks_(plan, kernels_, tensors),
          streams_(worth_streaming(tensors * plan.elements() * size_of(plan.dtype), plan.max_threads)),
          parameters_(2, blocks_.most_samples() * plan.channels),
          narrow_(blocks_.slots() * Scratch::narrow_rows, blocks_.most_channels()),
          wide_(blocks_.slots() * Scratch::wide_rows, blocks_.most_channels()) {
        repeat(weight, plan.weight_dtype, 1, parameters_[0]);
        repeat(bias, plan.bias_dtype, 0, parameters_[1]);
    }

    Index forward(const void* x, void* y) const {
        blocks_.for_each([&](const GroupBlock& block, int slot) {
            const Scratch own = scratch(block, slot);
            const RescaledChannels<C> input = measure(block, at(block, x), own);
            const ChannelMap<C> map(kernels_, block.layout);
            map.set(map.centre, [&](Index i) { return own.centre[i]; });
            map.set(map.slope, [&](Index i) { return own.affine_slope(i); });
            map.set(map.shift, [&](Index i) { return own.affine_shift(i); });
            const ChannelFormula formula = plan_.silu ? ChannelFormula::silu : ChannelFormula::affine;
            run(map, block, map.arguments(formula, input.x(), nullptr, at(block, y)));
        });
        return blocks_.threads_per_block();
    }

    Index backward(const void* grad, const void* x, void* dx, void* dweight, void* dbias) const {
        const Index channels = plan_.channels, bands = blocks_.bands();
        const Rows<double> dweights(dweight ? bands : 0, channels), dbiases(dbias ? bands : 0, channels);
        for (Index band = 0; band < bands; ++band) {
            if (dweight) std::fill_n(dweights[band], channels, 0.0);
            if (dbias) std::fill_n(dbiases[band], channels, 0.0);
        }
        // dx can hold g between the two passes, which spares the second its exponentials. A half type would round g.
        const bool keeps = plan_.silu && dx && size_of(plan_.dtype) == sizeof(C);
        blocks_.for_each([&](const GroupBlock& block, int slot) {
            const Scratch own = scratch(block, slot);
            const RescaledChannels<C> input = measure(block, at(block, x), own);
            sum_gradients(block, input.x(), at(block, grad), keeps ? at(block, dx) : nullptr, own);
            if (dweight) add_samples(block, own.products, dweights[block.band]);
            if (dbias) add_samples(block, own.sums, dbiases[block.band]);
            if (!dx) return;
            differentiate(block, input.x(), at(block, keeps ? dx : grad), at(block, dx), own);
            input.restore_gradient(at(block, dx));
        });
        if (dweight) kernels_.merge_sums(dweights[0], bands, dweights.stride(), channels, plan_.weight_dtype, dweight);
        if (dbias) kernels_.merge_sums(dbiases[0], bands, dbiases.stride(), channels, plan_.bias_dtype, dbias);
        return blocks_.threads_per_block();
    }

private:
    // A value for each channel of a block's layout. The centre is the mean rounded to C, and `excess` makes up for that
    // rounding, which would show at a large mean: n = (x - centre) * r - excess.
    struct Scratch {
        static constexpr Index narrow_rows = 3, wide_rows = 4;
        const C *weight, *bias;
        C *centre, *slope, *shift;
        double *r, *excess, *sums, *products;

        C affine_slope(Index i) const { return C(r[i] * weight[i]); }
        C affine_shift(Index i) const { return C(bias[i] - excess[i] * weight[i]); }
    };

    Scratch scratch(const GroupBlock& block, int slot) const {
        const Index narrow = slot * Scratch::narrow_rows, wide = slot * Scratch::wide_rows;
        return {parameters_[0] + block.first_channel, parameters_[1] + block.first_channel,
                narrow_[narrow], narrow_[narrow + 1], narrow_[narrow + 2],
                wide_[wide], wide_[wide + 1], wide_[wide + 2], wide_[wide + 3]};
    }

    // Gives a parameter in the compute type, once for each sample of a block.
    void repeat(const void* values, Dtype dtype, C absent, C* row) const {
        const Index channels = plan_.channels;
        values ? kernels_.widen(values, dtype, 0, channels, row) : void(std::fill_n(row, channels, absent));
        for (Index sample = 1; sample < blocks_.most_samples(); ++sample) {
            std::copy_n(row, channels, row + sample * channels);
        }
    }

    const void* at(const GroupBlock& block, const void* tensor) const {
        return static_cast<const char*>(tensor) + block.offset * size_of(plan_.dtype);
    }

    void* at(const GroupBlock& block, void* tensor) const {
        return static_cast<char*>(tensor) + block.offset * size_of(plan_.dtype);
    }

    void find_moments(const GroupBlock& block, const void* x, double* means, double* variances) const {
        const Index members = plan_.members(), groups = block.layout.channels / members;
        const ChannelLayout by_groups{1, groups, members * plan_.positions, plan_.dtype};
        channel_moments<C>(kernels_, plan_.channels_last ? block.layout : by_groups, block.threads, x, means,
                           variances);
        if (plan_.channels_last && members > 1) merge_members(groups, means, variances);
    }

    // Fills `centre`, `r` and `excess`, which describe the x that it returns.
    RescaledChannels<C> measure(const GroupBlock& block, const void* x, const Scratch& own) const {
        const Index members = plan_.members(), groups = block.layout.channels / members;
        double *means = own.sums, *variances = own.products;
        find_moments(block, x, means, variances);
        RescaledChannels<C> input(kernels_, block.layout, members, x, plan_.epsilon,
                                  [=](Index group) { return variances[group]; });
        if (input) find_moments(block, input.x(), means, variances);
        for (Index group = 0; group < groups; ++group) {
            const double scale = input.of(group).scale, epsilon = plan_.epsilon * scale * scale;
            const C centre = C(means[group]);
            const double r = 1 / std::sqrt(variances[group] + epsilon), excess = (means[group] - centre) * r;
            for (Index i = group * members; i < (group + 1) * members; ++i) {
                own.centre[i] = centre, own.r[i] = r, own.excess[i] = excess;
            }
        }
        return input;
    }

    // Replaces the moments of channels with those of groups. Equal means give exactly that mean.
    void merge_members(Index groups, double* means, double* variances) const {
        const Index members = plan_.members();
        const double share = 1.0 / members;
        for (Index group = 0; group < groups; ++group) {
            const Index first = group * members;
            double excess = 0, spread = 0;
            for (Index i = first; i < first + members; ++i) excess += means[i] - means[first];
            const double mean = means[first] + excess * share;
            for (Index i = first; i < first + members; ++i) {
                spread += variances[i] + (means[i] - mean) * (means[i] - mean);
            }
            means[group] = mean;
            variances[group] = spread * share;
        }
    }

    // Fills `sums` with sum(g), and `products` with sum(g * n).
    void sum_gradients(const GroupBlock& block, const void* x, const void* grad, void* kept, const Scratch& own) const {
        const Index channels = block.layout.channels;
        ThroughSilu<C> silu;
        if (plan_.silu) {
            for (Index i = 0; i < channels; ++i) own.slope[i] = own.affine_slope(i);
            for (Index i = 0; i < channels; ++i) own.shift[i] = own.affine_shift(i);
            silu = {own.slope, own.shift, kept};
        }
        channel_gradient_sums(kernels_, block.layout, block.threads, x, grad, own.centre, own.r, own.sums, own.products,
                              silu);
        for (Index i = 0; i < channels; ++i) own.products[i] -= own.excess[i] * own.sums[i];
    }

    static void add_samples(const GroupBlock& block, const double* values, double* totals) {
        for (Index first = 0; first < block.layout.channels; first += block.channels) {
            for (Index i = 0; i < block.channels; ++i) totals[block.first_channel + i] += values[first + i];
        }
    }

    // If `grad` is dx, it is already g.
    void differentiate(const GroupBlock& block, const void* x, const void* grad, void* dx, const Scratch& own) const {
        const Index members = plan_.members();
        const double share = 1.0 / (members * plan_.positions);
        for (Index first = 0; first < block.layout.channels; first += members) {
            double sum = 0, product = 0;
            for (Index i = first; i < first + members; ++i) {
                sum += own.weight[i] * own.sums[i];
                product += own.weight[i] * own.products[i];
            }
            std::fill_n(own.slope + first, members, C(-product * share * own.r[first]));
            std::fill_n(own.shift + first, members, C((product * own.excess[first] - sum) * share));
        }
        const bool through_silu = plan_.silu && grad != dx;
        const ChannelMap<C> map(kernels_, block.layout);
        map.set(map.centre, [&](Index i) { return own.centre[i]; });
        map.set(map.slope, [&](Index i) { return own.slope[i]; });
        map.set(map.shift, [&](Index i) { return own.shift[i]; });
        map.set(map.scale, [&](Index i) { return own.r[i]; });
        map.set(map.weight, [&](Index i) { return own.weight[i]; });
        if (through_silu) map.set(map.bias, [&](Index i) { return own.affine_shift(i); });
        const ChannelFormula formula = through_silu ? ChannelFormula::silu_gradient : ChannelFormula::weighted_gradient;
        run(map, block, map.arguments(formula, x, grad, dx));
    }

    void run(const ChannelMap<C>& map, const GroupBlock& block, ChannelMapArgs args) const {
        args.stream = streams_ && args.target != args.grad && can_stream(args.target, kCacheLine);
        // This block is in the cache, so fetching the next one keeps memory busy in both directions.
        if (block.layout.bytes() <= cache_sizes().second_level) args.ahead = block.next;
        map.run(args, block.threads);
    }

    const GroupNormPlan& plan_;
    const KernelTable& kernels_;
    GroupBlocks blocks_;
    bool streams_;
    Rows<C> parameters_, narrow_;
    Rows<double> wide_;
};

}  // namespace

void GroupNormPlan::validate() const {
    if (batch < 1 || channels < 1 || positions < 1 || groups < 1 || channels % groups) {
        throw std::invalid_argument("the sizes must be positive, and groups must divide channels");
    }
    if (compute_dtype(weight_dtype) != compute_dtype(dtype) || compute_dtype(bias_dtype) != compute_dtype(dtype)) {
        throw std::invalid_argument("float64 cannot be mixed with other dtypes");
    }
}

Index GroupNormPlan::forward(const void* x, const void* weight, const void* bias, void* y) const {
    return dtype == Dtype::float64 ? Steps<double>(*this, weight, bias, 2).forward(x, y)
                                   : Steps<float>(*this, weight, bias, 2).forward(x, y);
}

Index GroupNormPlan::backward(const void* grad, const void* x, const void* weight, const void* bias, void* dx,
                              void* dweight, void* dbias) const {
    const int tensors = dx ? 3 : 2;
    return dtype == Dtype::float64 ? Steps<double>(*this, weight, bias, tensors).backward(grad, x, dx, dweight, dbias)
                                   : Steps<float>(*this, weight, bias, tensors).backward(grad, x, dx, dweight, dbias);
}

}  // namespace nd
