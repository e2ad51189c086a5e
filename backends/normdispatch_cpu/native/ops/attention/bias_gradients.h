// The gradients of the mask and the sinks. A task owns its part of the result, and sums it in float64 in a fixed order.
#pragma once

#include "backward.h"

namespace nd::ND_ISA {
namespace {

// Finds the gradients of the logits again. Keeping those of the main pass would take a whole score matrix.
template <class C>
class MaskGradient {
public:
    MaskGradient(const Attention& call, Scratch& scratch)
        : call_(call),
          mask_(call.mask),
          logits_(call, scratch),
          sums_(scratch.take<double>(kSplitKeys * kTileRows<C>)) {
        tile_.take_arrays(call, scratch);
    }

    void run(Index batch, Index head, Span queries, Span keys) {
        fill(sums_, length(keys) * kTileRows<C>, 0.0);
        const auto sharing = [](Axis axis, Span own, Index size) { return axis.size > 1 ? own : Span{0, size}; };
        const Span batches = sharing(mask_.batch, {batch, batch + 1}, call_.batch);
        const Span heads = sharing(mask_.head, {head, head + 1}, call_.heads);
        for (Index b = batches.first; b < batches.end; ++b) {
            for (Index h = heads.first; h < heads.end; ++h) {
                add_head({b, h, 1, sharing(mask_.query, queries, call_.queries)}, sharing(mask_.key, keys, call_.keys));
            }
        }
        for (Index query = queries.first; query < queries.end; ++query) {
            C row[kSplitKeys] = {};
            for (Index i = 0; i < length(keys); ++i) row[i] = C(total(sums_ + i * kTileRows<C>, query - queries.first));
            const Index offset = mask_at(mask_, batch, head, query, keys.first) - mask_.data;
            store_row<C>(row, 1, length(keys), mask_.dtype, call_.dmask + offset);
        }
    }

private:
    void add_head(const RowRange& range, Span keys) {
        for (Index index = 0; index * kTileRows<C> < length(range.rows); ++index) {
            place_tile(range, index, tile_);
            logits_.start(tile_);
            for (Index first = keys.first; first < keys.end; first += kBlockKeys) {
                logits_.move_to(range, block_at(call_, first));
                const Span seen = logits_.find(tile_, block_at(call_, first), true);
                for (Index key = seen.first; key < seen.end; ++key) {
                    double* __restrict sums = sums_ + (mask_.key.size > 1 ? key - keys.first : 0) * kTileRows<C>;
                    const C* __restrict terms = logits_.gradients + (key - seen.first) * kTileRows<C>;
                    for (Index lane = 0; lane < tile_.rows; ++lane) sums[lane] += terms[lane];
                }
            }
        }
    }

    double total(const double* lanes, Index own) const {
        if (mask_.query.size > 1) return lanes[own];
        double sum = 0;
        for (Index lane = 0; lane < kTileRows<C>; ++lane) sum += lanes[lane];
        return sum;
    }

    const Attention& call_;
    const DenseMask& mask_;
    LogitGradients<C> logits_;
    double* const sums_;
    BackwardTile<C> tile_;
};

template <class C>
void mask_gradient(const Attention& call, Index batch, Index head, Span queries, Span keys, char* memory) {
    Scratch scratch(memory);
    MaskGradient<C>(call, scratch).run(batch, head, queries, keys);
}

template <class C>
ND_INLINE Index sink_gradient_bytes(const Attention& call) {
    return 2 * kBlockKeys * packed_stride<C>(call.value.width) * sizeof(C);
}

// A sink has no value, so its logit's gradient is -weight * (grad . y).
template <class C>
void sink_gradient(const Attention& call, Index head, char* memory) {
    const Index width = call.value.width, stride = packed_stride<C>(width);
    C *grads = reinterpret_cast<C*>(memory), *ys = grads + kBlockKeys * stride;
    const C sink = sink_of<C>(call, head);
    double sum = 0;
    for (Index batch = 0; batch < call.batch; ++batch) {
        for (Index first = 0; first < call.queries; first += kBlockKeys) {
            const Span queries{first, smaller(first + kBlockKeys, call.queries)};
            pack_positions(call.grad, batch, head, queries, grads, stride);
            pack_positions(call.y, batch, head, queries, ys, stride);
            for (Index i = 0; i < length(queries); ++i) {
                const C* statistics = statistics_of<C>(call, batch, head, first + i);
                const C weight = weight_of_one(sink - statistics[0]);
                C* grad = grads + i * stride;
                const C* y = ys + i * stride;
                // A row that sees no key has a y of zeros, and gives no gradient even if its grad is NaN.
                for (Index j = 0; j < width; j += kLanes<C>) {
                    put(grad + j, get(y + j) != 0 ? get(grad + j) : Vector<C>{});
                }
                if (weight != 0) sum -= double(weight) / statistics[1] * dot(grad, y, width);
            }
        }
    }
    const C result[Pack<C>::size] = {C(sum)};
    store_row<C>(result, 1, 1, call.sinks_dtype, call.dsinks + head * size_of(call.sinks_dtype));
}

}  // namespace
}  // namespace nd::ND_ISA
