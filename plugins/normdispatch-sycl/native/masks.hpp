// mask_add and masked_softmax.
#pragma once

#include <limits>

#include "column_sums.hpp"
#include "masked_row.hpp"

namespace nd {

constexpr float kHidden = -std::numeric_limits<float>::infinity();

struct MaskedForward {
    Tensor scores, mask, padding, y;
};

struct MaskedBackward {
    Tensor grad, mask, padding, y, dscores, dmask;
};

inline void mask_add_forward(Launcher& launcher, Masked call, MaskedForward t) {
    launcher.for_rows(call.rows(), call.keys(), [=](auto team, Index index) {
        const MaskedRow row(call, t.mask, t.padding, index);
        team.for_chunks(call.keys(), [&](Index column, int count) {
            const Floats total = row.logits(t.scores, column, call.lowest);
            t.y.store(row.start + column, count, where(~(total < call.lowest), total, call.lowest));  // keeps a NaN
        });
    });
}

// Each work-item keeps a running largest logit, and rescales its sum when that grows.
inline void masked_softmax_forward(Launcher& launcher, Masked call, MaskedForward t) {
    launcher.for_rows(call.rows(), call.keys(), [=](auto team, Index index) {
        const MaskedRow row(call, t.mask, t.padding, index);
        float own_largest = std::numeric_limits<float>::lowest();  // finite, so that a row of -inf gives no NaN
        Sum<Floats> sum;
        team.for_chunks(row.visible, [&](Index column, int) {
            const Floats logits = row.logits(t.scores, column, kHidden);
            const float earlier = own_largest;
#pragma unroll
            for (int i = 0; i < kChunk; ++i) own_largest = sycl::fmax(own_largest, logits[i]);
            if (own_largest != earlier) sum *= sycl::exp(earlier - own_largest);
            sum += sycl::exp(logits - own_largest);
        });
        const float largest = team.largest(own_largest);
        const float inverse = 1 / team.sum(sum_of(sum.total()) * sycl::exp(own_largest - largest));
        team.for_chunks(call.keys(), [&](Index column, int count) {
            const Floats logits = row.logits(t.scores, column, kHidden);
            t.y.store(row.start + column, count, where(logits != kHidden, sycl::exp(logits - largest) * inverse, 0));
        });
    });
}

// Where the kernel puts the logits' gradient for the mask, and how that is then summed over the axes that broadcast.
class MaskGradient {
public:
    MaskGradient(Launcher& launcher, const Masked& call, Tensor dmask) : call_(call), dmask_(dmask), unsummed(dmask) {
        if (call.wants_mask && !is_done(call.shape)) unsummed = launcher.scratch(call.rows() * call.keys());
    }

    void sum(Launcher& launcher) {
        Index* shape = call_.shape;
        Tensor source = unsummed;
        Index outer = 1, inner = call_.rows() * call_.keys();
        for (Index axis = 0; call_.wants_mask && axis < call_.rank; outer *= shape[axis++]) {
            inner /= shape[axis];
            if (shape[axis] == call_.mask.shape[axis]) continue;
            const Index length = std::exchange(shape[axis], 1);
            const Tensor target = is_done(shape) ? dmask_ : launcher.scratch(outer * inner);
            sum_columns(launcher, std::exchange(source, target), outer, length, inner, target);
        }
    }

private:
    bool is_done(const Index* shape) const { return std::equal(shape, shape + call_.rank, call_.mask.shape); }

    Masked call_;
    Tensor dmask_;

public:
    Tensor unsummed;
};

inline void mask_add_backward(Launcher& launcher, Masked call, MaskedBackward t) {
    MaskGradient dmask(launcher, call, t.dmask);
    launcher.for_rows(call.rows(), call.keys(), [=, unsummed = dmask.unsummed](auto team, Index index) {
        const MaskedRow row(call, t.mask, t.padding, index);
        team.for_chunks(call.keys(), [&](Index column, int count) {
            const Floats kept = where(row.keep(column), t.grad.load(row.start + column, count), 0);
            if (t.dscores) t.dscores.store(row.start + column, count, kept);
            if (unsummed) unsummed.store(row.start + column, count, kept);
        });
    });
    dmask.sum(launcher);
}

// y * (grad - sum(grad * y)), in which a position of weight 0 takes no part.
inline void masked_softmax_backward(Launcher& launcher, Masked call, MaskedBackward t) {
    MaskGradient dmask(launcher, call, t.dmask);
    launcher.for_rows(call.rows(), call.keys(), [=, unsummed = dmask.unsummed](auto team, Index row) {
        const Index start = row * call.keys();
        const auto weighted = [&](Index column, int count, float subtrahend) {
            const Floats y = t.y.load(start + column, count);
            return where(y != 0.0f, y * (t.grad.load(start + column, count) - subtrahend), 0);
        };
        Sum<Floats> own_sum;
        team.for_chunks(call.keys(), [&](Index column, int count) { own_sum += weighted(column, count, 0); });
        const float sum = team.sum(sum_of(own_sum.total()));
        team.for_chunks(call.keys(), [&](Index column, int count) {
            const Floats dlogits = weighted(column, count, sum);
            if (t.dscores) t.dscores.store(start + column, count, dlogits * call.scale);
            if (unsummed) unsummed.store(start + column, count, dlogits);
        });
    });
    dmask.sum(launcher);
}

}  // namespace nd
