// The forward pass for a few rows on a cache. Each split of the keys gets a softmax of its own, and they are merged.
#pragma once

#include "decode_products.h"
#include "visibility.h"
#include "weights.h"

namespace nd::ND_ISA {
namespace {

// Keys that go through all of a task's heads together, so that a cache with adjacent heads is read nearly in order.
constexpr Index kStepKeys = 16;

// The spare line takes what `score_keys` and whole vectors write past the end.
template <class C>
constexpr Index kScoreStride = kSplitKeys + kCacheLine / sizeof(C);

// A decoded row is its weighted values in whole packs, its largest logit, and the sum of its weights.
template <class C>
ND_INLINE Index decoded_stride(const Attention& call) {
    return round_up(call.value.width, Pack<C>::size) + kCacheLine / sizeof(C);
}

template <class C>
ND_INLINE Index decoded_statistics(const Attention& call) {
    return round_up(call.value.width, Pack<C>::size);
}

template <class C>
class Decode {
public:
    Decode(const Attention& call, Index batch, Span key_heads, Index rows, Scratch& scratch)
        : call_(call),
          batch_(batch),
          key_heads_(key_heads),
          head_rows_(call.queries * call.group),
          query_stride_(packed_stride<C>(call.query.width)),
          packed_(scratch.take<C>(kStepKeys * packed_stride<C>(greater(call.key.width, call.value.width)))),
          queries_(scratch.take<C>(rows * query_stride_)),
          scores_(scratch.take<C>(rows * kScoreStride<C>)) {}

    void run(Span keys, C* decoded) {
        keys_ = keys;
        const Index stride = decoded_stride<C>(call_);
        const Region region{batch_, {key_heads_.first * call_.group, key_heads_.end * call_.group}, {0, call_.queries}};
        for (Index i = 0; i < kBlocks; ++i) {
            const Span block = overlap(block_at(call_, keys.first + i * kBlockKeys), keys);
            visible_[i] = visible_in(call_, region, block);
        }
        decoded += key_heads_.first * head_rows_ * stride;
        fill(decoded, length(key_heads_) * head_rows_ * stride, C(0));
        for_each_row([&](Index row, Index head, Index query) {
            const HeadRows& tensor = call_.query;
            const char* source = row_at(tensor, batch_, query, head);
            pack_rows<C>({&source, 1, tensor.width, tensor.column_stride, tensor.dtype}, C(call_.scale),
                         queries_ + row * query_stride_, 0);
            fill(scores_ + row * kScoreStride<C>, padded_keys(), C(0));
        });
        for_each_step([&](Index row, Index key_head, Span step) { score(row, key_head, step); });
        for_each_row([&](Index row, Index head, Index query) {
            C* scores = scores_ + row * kScoreStride<C>;
            make_logits(head, query, scores);
            make_weights(scores, decoded + row * stride + decoded_statistics<C>(call_));
            if (call_.dropout.drops) drop(head, query, scores);
        });
        add_all_values<false>(decoded);
    }

private:
    static constexpr Index kBlocks = kSplitKeys / kBlockKeys;

    Index padded_keys() const { return round_up(length(keys_), kLanes<C>); }

    template <class Body>
    ND_INLINE void for_each_row(Body body) const {
        Index row = 0;
        for (Index key_head = key_heads_.first; key_head < key_heads_.end; ++key_head) {
            for (Index query = 0; query < call_.queries; ++query) {
                for (Index i = 0; i < call_.group; ++i) body(row++, key_head * call_.group + i, query);
            }
        }
    }

    // Calls body(first row, key head, keys). Steps end at fixed keys, so that trimming a block changes no sum.
    template <class Body>
    ND_INLINE void for_each_step(Body body) const {
        for (Index first = keys_.first; first < keys_.end; first += kStepKeys) {
            const Span step = overlap({first, first + kStepKeys}, visible_[(first - keys_.first) / kBlockKeys].keys);
            for (Index i = 0; !is_empty(step) && i < length(key_heads_); ++i) {
                body(i * head_rows_, key_heads_.first + i, step);
            }
        }
    }

    CacheRows cache_rows(const HeadRows& tensor, Index key_head, Span step) const {
        const Index vectors = divide_up(tensor.width, kLanes<C>);
        if (tensor.column_stride == size_of(tensor.dtype) && tensor.width % kLanes<C> == 0) {
            // What is read next is the next head's rows, or else the first head's in the next step.
            const Index next_step = kStepKeys * tensor.position_stride - (length(key_heads_) - 1) * tensor.head_stride;
            const Index ahead = key_head + 1 < key_heads_.end ? tensor.head_stride : next_step;
            const char* first = row_at(tensor, batch_, step.first, key_head);
            return {first, tensor.position_stride, length(step), vectors, tensor.dtype, ahead};
        }
        const Index stride = packed_stride<C>(tensor.width);
        pack_positions(tensor, batch_, key_head, step, packed_, stride);
        const char* first = reinterpret_cast<const char*>(packed_);
        return {first, Index(stride * sizeof(C)), length(step), vectors, compute_dtype(tensor.dtype), 0};
    }

    void score(Index row, Index key_head, Span step) const {
        const CacheRows keys = cache_rows(call_.key, key_head, step);
        with_type<C>(keys.dtype, [&](auto element) {
            score_keys<decltype(element)>(keys, queries_ + row * query_stride_, query_stride_, head_rows_,
                                          scores_ + row * kScoreStride<C> + step.first - keys_.first, kScoreStride<C>);
        });
    }

    void make_logits(Index head, Index query, C* scores) const {
        if (call_.softcap) cap_scores<C>(scores, padded_keys() / kLanes<C>, kLanes<C>, C(call_.softcap), nullptr);
        const Span band = band_of(call_, {query, query + 1});
        Index done = 0;
        for (const Visible& visible : visible_) {
            const Span keys = overlap(visible.keys, band);
            if (is_empty(keys)) continue;
            const Index first = keys.first - keys_.first;
            fill(scores + done, first - done, kHidden<C>);
            apply_masks(visible, head, query, keys, scores + first);
            done = first + length(keys);
        }
        fill(scores + done, padded_keys() - done, kHidden<C>);
    }

    void apply_masks(const Visible& visible, Index head, Index query, Span keys, C* scores) const {
        const Index count = length(keys);
        if (visible.masked) {
            C mask[kBlockKeys];
            const char* source = mask_at(call_.mask, batch_, head, query, keys.first);
            pack_mask(call_.mask, &source, 1, count, mask);
            Index i = 0;
            for (; i + kLanes<C> <= count; i += kLanes<C>) put(scores + i, masked(get(scores + i), get(mask + i)));
            for (; i < count; ++i) scores[i] = masked(scores[i], mask[i]);
        }
        for (Index i = 0; visible.padded && i < count; ++i) {
            if (is_padding(call_, batch_, keys.first + i)) scores[i] = kHidden<C>;
        }
        if (!visible.ranged) return;
        const Index own = ranges_head(call_, head);
        for (Index i = 0; i < count; ++i) {
            const Both<Span> hidden = hidden_queries(call_, batch_, own, keys.first + i);
            if (contains(hidden.first, query) || contains(hidden.second, query)) scores[i] = kHidden<C>;
        }
    }

    void make_weights(C* logits, C* statistics) const {
        const Index count = padded_keys();
        Vector<C> lanes = splat(kLowest<C>), sum{};
        for (Index i = 0; i < count; i += kLanes<C>) lanes = larger_lanes(get(logits + i), lanes);
        const C largest = largest_lane<C>(lanes);
        for (Index i = 0; i < count; i += kLanes<C>) {
            const Vector<C> weights = weight_of(get(logits + i) - largest);
            put(logits + i, weights);
            sum += weights;
        }
        statistics[0] = largest;
        statistics[1] = lane_sum<C>(sum);
    }

    void drop(Index head, Index query, C* weights) const {
        const Hashes<C> keys = __builtin_convertvector(lane_numbers<C>(), Hashes<C>) + std::uint32_t(keys_.first);
        Hashes<C> x = keys * kKeyIncrement + dropout_key(call_, batch_, head, query);
        for (Index i = 0; i < length(keys_); i += kLanes<C>, x += kLanes<C> * kKeyIncrement) {
            clear_dropped(weights + i, kept_lanes<C>(x, call_.dropout.last_dropped));
        }
    }

    bool has_weight(const C* weights, Index count) const {
        for (Index row = 0; row < head_rows_; ++row) {
            for (Index i = 0; i < count; ++i) {
                if (weights[row * kScoreStride<C> + i] != 0) return true;
            }
        }
        return false;
    }

    // Reading the values to look for NaNs would cost a pass, so the sums are taken again only if they show one.
    template <bool SkipsZeros>
    void add_all_values(C* decoded) const {
        const Index stride = decoded_stride<C>(call_), width = decoded_statistics<C>(call_);
        for_each_step([&](Index row, Index key_head, Span step) {
            const C* weights = scores_ + row * kScoreStride<C> + step.first - keys_.first;
            if (!has_weight(weights, length(step))) return;
            const CacheRows values = cache_rows(call_.value, key_head, step);
            with_type<C>(values.dtype, [&](auto element) {
                const WeightedRows<C> rows{weights, kScoreStride<C>, decoded + row * stride, stride};
                add_values<decltype(element), SkipsZeros>(values, rows, head_rows_);
            });
        });
        if constexpr (!SkipsZeros) {
            const Index rows = length(key_heads_) * head_rows_;
            Vector<C> zero_if_finite{};
            for (Index row = 0; row < rows; ++row) {
                for (Index i = 0; i < width; i += kLanes<C>) zero_if_finite += get(decoded + row * stride + i) * 0;
            }
            if (lane_sum<C>(zero_if_finite) == 0) return;
            for (Index row = 0; row < rows; ++row) fill(decoded + row * stride, width, C(0));
            add_all_values<true>(decoded);
        }
    }

    const Attention& call_;
    const Index batch_;
    const Span key_heads_;
    const Index head_rows_, query_stride_;
    C *const packed_, *const queries_, *const scores_;
    Span keys_{};
    Visible visible_[kBlocks];
};

template <class C>
void decode_split(const Attention& call, Index batch, Span key_heads, Span keys, char* decoded, char* memory) {
    Scratch scratch(memory);
    const Index rows = length(key_heads) * call.queries * call.group;
    Decode<C>(call, batch, key_heads, rows, scratch).run(keys, reinterpret_cast<C*>(decoded));
}

// `row` is the result of the first split, and those of the others follow `stride` elements apart.
template <class C>
void merge_row(const Attention& call, const C* row, Index splits, Index stride, C sink, char* target) {
    const C* statistics = row + decoded_statistics<C>(call);
    C largest = sink > kLowest<C> ? sink : kLowest<C>;
    for (Index i = 0; i < splits; ++i) largest = statistics[i * stride] > largest ? statistics[i * stride] : largest;
    const auto factor_of = [&](Index i) ND_INLINE_LAMBDA {
        return double(weight_of_one(statistics[i * stride] - largest));
    };
    double total = weight_of_one(sink - largest);
    for (Index i = 0; i < splits; ++i) total += factor_of(i) * statistics[i * stride + 1];
    const double inverse = inverse_of_sum(total) * call.dropout.factor;
    constexpr Index piece = Pack<C>::size;
    for (Index column = 0; column < call.y.width; column += piece) {
        double sums[piece] = {};
        for (Index i = 0; i < splits; ++i) {
            const double factor = factor_of(i);
            if (factor == 0) continue;
            for (Index j = 0; j < piece; ++j) sums[j] += factor * row[i * stride + column + j];
        }
        C result[piece];
        for (Index j = 0; j < piece; ++j) result[j] = C(sums[j] * inverse);
        store_row<C>(result, 1, smaller(piece, call.y.width - column), call.y.dtype,
                     target + column * call.y.column_stride);
    }
}

template <class C>
void merge_decoded(const Attention& call, Index batch, Index key_head, const char* decoded, Index splits) {
    const Index stride = decoded_stride<C>(call), split_stride = call.heads * call.queries * stride;
    const C* row = reinterpret_cast<const C*>(decoded) + key_head * call.queries * call.group * stride;
    for (Index query = 0; query < call.queries; ++query) {
        for (Index head = key_head * call.group; head < (key_head + 1) * call.group; ++head, row += stride) {
            merge_row(call, row, splits, split_stride, sink_of<C>(call, head), row_at(call.y, batch, query, head));
        }
    }
}

}  // namespace
}  // namespace nd::ND_ISA
