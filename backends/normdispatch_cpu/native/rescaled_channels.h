// The slow way of GroupNorm and batch norm. Where the squares of a group overflow or underflow, the usual steps run
// again on a copy of x in which that group is rescaled. The other groups keep their bits.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>
#include <vector>

#include "buffer_pool.h"
#include "channel_tiles.h"
#include "rescaling.h"

namespace nd {

template <class C>
class RescaledChannels {
public:
    // A group is `members` adjacent channels of a layout without other channels. variance(group) is the one found.
    template <class Variance>
    RescaledChannels(const KernelTable& kernels, const ChannelLayout& layout, Index members, const void* x,
                     double epsilon, Variance variance)
        : kernels_(kernels), layout_(layout), run_(members * layout.inner), x_(x) {
        for (Index group = 0, groups = layout.channels / members; group < groups; ++group) {
            const double square = variance(group) + epsilon;
            if (square > kSafeSquare && square < HUGE_VAL) continue;
            if (is_extreme<C>(1 / std::sqrt(square))) rescale(group, groups, epsilon);
        }
    }

    explicit operator bool() const { return bool(copy_); }
    const void* x() const { return copy_ ? copy_->data() : x_; }
    Rescaling of(Index group) const { return copy_ ? rescalings_[group] : Rescaling{0, 1}; }
    const Rescaling* all() const { return rescalings_.data(); }

    // Turns the gradient of the copy into that of x.
    void restore_gradient(void* dx) const {
        for (Index group = 0; group < Index(rescalings_.size()); ++group) {
            const double scale = rescalings_[group].scale;
            if (scale != 1) map(group, dx, dx, [=](double value) { return value * scale; });
        }
    }

private:
    static constexpr double kSafeSquare = 1e-20;  // spares ordinary groups a square root

    void rescale(Index group, Index groups, double epsilon) {
        double lowest = HUGE_VAL, highest = -HUGE_VAL;
        bool finite = true;
        map(group, x_, nullptr, [&](double value) {
            lowest = std::min(lowest, value), highest = std::max(highest, value), finite &= std::isfinite(value);
            return value;
        });
        if (!finite || (lowest == highest && epsilon == 0)) return;
        if (!copy_) {
            copy_ = std::make_unique<Buffer>(layout_.bytes());
            std::memcpy(copy_->data(), x_, layout_.bytes());
            rescalings_.assign(groups, {0, 1});
        }
        const Rescaling by = rescalings_[group] = rescaling_for(lowest, highest, epsilon, true);
        map(group, x_, copy_->data(), [=](double value) { return (value - by.origin) * by.scale; });
    }

    // `target` may be null.
    template <class Change>
    void map(Index group, const void* source, void* target, Change change) const {
        constexpr Index most = 256;
        const Dtype dtype = layout_.dtype;
        C values[most];
        double changed[most];
        for (Index row = 0; row < layout_.outer; ++row) {
            for (Index first = 0; first < run_; first += most) {
                const Index count = std::min(most, run_ - first);
                const Index offset = (row * layout_.stride() + group * run_ + first) * size_of(dtype);
                kernels_.widen(static_cast<const char*>(source) + offset, dtype, 0, count, values);
                for (Index i = 0; i < count; ++i) changed[i] = change(values[i]);
                if (target) kernels_.merge_sums(changed, 1, 0, count, dtype, static_cast<char*>(target) + offset);
            }
        }
    }

    const KernelTable& kernels_;
    ChannelLayout layout_;
    Index run_;
    const void* x_;
    std::unique_ptr<Buffer> copy_;
    std::vector<Rescaling> rescalings_;
};

}  // namespace nd
