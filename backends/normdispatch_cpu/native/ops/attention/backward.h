// The backward pass. With e = exp(logit - largest), g = grad / sum, and `drop` for dropout and its factor:
//
//   dlogit = e * (drop(g . value) - g . y)      dscore = dlogit * the soft cap's slope
//   dvalue = drop(e)' g      dkey = dscore' query * scale      dquery = dscore key * scale
//
// The logits are found by the same code as in prefill, so they have the same bits, and none exceeds `largest`.
#pragma once

#include "tile.h"

namespace nd::ND_ISA {
namespace {

template <class C>
struct BackwardTile : Tile<C> {
    C *query_rows, *grad_rows;  // a row after a row, for the sums over rows
    C *grads, *dqueries;        // a row in each lane
    C means[kTileRows<C>];      // g . y
    bool finite_grads;

    void take_arrays(const Attention& call, Scratch& scratch) {
        this->queries = take_lanes<C>(scratch, call.query.width);
        query_rows = scratch.take<C>(kTileRows<C> * packed_stride<C>(call.query.width));
        grad_rows = scratch.take<C>(kTileRows<C> * packed_stride<C>(call.value.width));
        grads = take_lanes<C>(scratch, call.value.width);
        dqueries = take_lanes<C>(scratch, call.query.width);
    }
};

template <class C>
ND_INLINE C dot(const C* a, const C* b, Index width) {
    Vector<C> sum{};
    for (Index i = 0; i < width; i += kLanes<C>) sum = multiply_add(get(a + i), get(b + i), sum);
    return lane_sum<C>(sum);
}

// Finds the weights and the gradients of the logits, for a tile and a block at a time.
template <class C>
class LogitGradients {
public:
    LogitGradients(const Attention& call, Scratch& scratch)
        : keys(call.key, false, scratch),
          values(call.value, false, scratch),
          weights(take_lanes<C>(scratch, kBlockKeys)),
          gradients(take_lanes<C>(scratch, kBlockKeys)),
          slopes(take_lanes<C>(scratch, kBlockKeys)),
          call_(call),
          y_rows_(scratch.take<C>(kTileRows<C> * packed_stride<C>(call.value.width))) {}

    void start(BackwardTile<C>& tile) const {
        const Index width = call_.value.width, stride = packed_stride<C>(width);
        load_queries(call_, tile, tile.query_rows, true);
        pack_tile<C>(tile, call_.grad, 1, tile.grad_rows);
        pack_tile<C>(tile, call_.y, 1, y_rows_);
        fill(tile.means, kTileRows<C>, C(0));
        Vector<C> zero_if_finite{};
        tile.for_each_row([&](Index lane, Index head, Index query) ND_INLINE_LAMBDA {
            const C* statistics = statistics_of<C>(call_, tile.region.batch, head, query);
            const C inverse = inverse_of_sum(statistics[1]), factor = inverse * C(call_.dropout.factor);
            C* grad = tile.grad_rows + lane * stride;
            tile.largest[lane] = statistics[0];
            tile.means[lane] = dot(grad, y_rows_ + lane * stride, width) * inverse;
            for (Index i = 0; i < width; i += kLanes<C>) {
                put(grad + i, get(grad + i) * factor);
                zero_if_finite += get(grad + i) * 0;
            }
        });
        tile.finite_grads = lane_sum<C>(zero_if_finite) == 0;
        transpose(tile.grad_rows, stride, tile.rows, width, tile.grads, kTileRows<C>);
    }

    void move_to(const RowRange& range, Span block) {
        prefetch_next_block(call_, range, block, prefetcher);
        keys.move_to(range.batch, range.first_head / call_.group, block);
        values.move_to(range.batch, range.first_head / call_.group, block);
    }

    // Returns the keys that have any weight. Their `weights` are those after dropout.
    Span find(const BackwardTile<C>& tile, Span block, bool needs_gradients) {
        constexpr Index stride = kTileRows<C>;
        const Visible visible = visible_in(call_, tile.region, block);
        const Span seen = visible.keys;
        if (is_empty(seen) || (visible.faint() && has_no_weight(call_, tile, visible, keys))) return {};
        find_logits(call_, tile, visible, keys, weights, slopes, prefetcher);
        if (needs_gradients) {
            multiply<C>(prefetcher, {values.from(seen.first), values.stride, 1, tile.grads, stride, gradients, stride,
                                     length(seen), call_.value.width, tile.vectors});
        } else {
            fill(gradients, length(seen) * stride, C(0));
        }
        call_.dropout.drops ? weigh<true>(tile, seen) : weigh<false>(tile, seen);
        return seen;
    }

    Prefetcher prefetcher;
    Block<C> keys, values;
    C *const weights, *const gradients, *const slopes;

private:
    template <bool Drops>
    void weigh(const BackwardTile<C>& tile, Span seen) const {
        using B = Vector<Bits<C>>;
        const std::uint32_t last_dropped = call_.dropout.last_dropped;
        for (Index lane = 0; lane < tile.lanes(); lane += kLanes<C>) {
            const Vector<C> largest = get(tile.largest + lane), mean = get(tile.means + lane);
            Hashes<C> x = read<Hashes<C>>(tile.dropout_keys + lane) + std::uint32_t(seen.first) * kKeyIncrement;
            C *logit = weights + lane, *gradient = gradients + lane;
            for (Index left = length(seen); left; --left, logit += kTileRows<C>, gradient += kTileRows<C>) {
                const B kept = Drops ? kept_lanes<C>(x, last_dropped) : ~B{};
                const Vector<C> weight = weight_of(get(logit) - largest);
                const Vector<C> product = weight * ((Vector<C>)((B)get(gradient) & kept) - mean);
                put(gradient, weight != 0 ? product : Vector<C>{});
                put(logit, (Vector<C>)((B)weight & kept));
                x += kKeyIncrement;
            }
        }
    }

    const Attention& call_;
    C* const y_rows_;
};

// A key's sums are its dkey and then its dvalue, each in whole packs.
template <class C>
struct KeySumsLayout {
    Index dvalue, stride;

    explicit KeySumsLayout(const Attention& call)
        : dvalue(call.dkey.data ? round_up(call.key.width, Pack<C>::size) : 0),
          stride(dvalue + (call.dvalue.data ? round_up(call.value.width, Pack<C>::size) : 0)) {}
};

template <class C>
ND_INLINE void add_to(C* sums, const C* terms, Index count) {
    for (Index i = 0; i < count; i += kLanes<C>) put(sums + i, get(sums + i) + get(terms + i));
}

template <class C>
class Backward {
public:
    Backward(const Attention& call, Scratch& scratch)
        : call_(call),
          logits_(call, scratch),
          layout_(call),
          block_sums_(scratch.take<C>(kBlockKeys * layout_.stride)) {}

    void run(const RowRange& range, C* key_sums, Scratch& scratch) {
        const Index count = divide_up(length(range.rows), kTileRows<C>);
        BackwardTile<C>* tiles = scratch.take<BackwardTile<C>>(count);
        for (Index i = 0; i < count; ++i) {
            tiles[i].take_arrays(call_, scratch);
            place_tile(range, i, tiles[i]);
            fill(tiles[i].dqueries, round_up(call_.query.width, kLanes<C>) * kTileRows<C>, C(0));
        }
        const Region region = region_of(range);
        const Span band = band_of(call_, region.queries);
        for (Index first = band.first / kBlockKeys * kBlockKeys; first < band.end; first += kBlockKeys) {
            const Span block = block_at(call_, first);
            if (is_empty(visible_in(call_, region, block).keys)) continue;
            logits_.move_to(range, block);
            add_block(tiles, count, block, key_sums + first * layout_.stride);
        }
        C factors[kTileRows<C>];
        fill(factors, kTileRows<C>, C(call_.scale));
        for (Index i = 0; call_.dquery.data && i < count; ++i) {
            store_tile(tiles[i], tiles[i].dqueries, factors, call_.dquery, tiles[i].query_rows);
        }
    }

private:
    // The task's terms are added up first, which keeps the sums over all rows short.
    void add_block(BackwardTile<C>* tiles, Index count, Span block, C* key_sums) {
        const Index size = length(block) * layout_.stride;
        bool any = false;
        for (Index i = 0; i < count; ++i) {
            if (!tiles[i].loaded) logits_.start(tiles[i]);
            prefetch_rows(tiles[i], i + 1 < count ? tiles + i + 1 : nullptr, block);
            const Span keys = logits_.find(tiles[i], block, call_.dquery.data || call_.dkey.data);
            if (is_empty(keys)) continue;
            if (!any) fill(block_sums_, size, C(0));
            any = true;
            if (call_.softcap) apply_slopes(tiles[i], length(keys));
            add_products(tiles[i], keys, block_sums_ + (keys.first - block.first) * layout_.stride);
        }
        if (any) add_to(key_sums, block_sums_, size);
    }

    void prefetch_rows(const Tile<C>& tile, const Tile<C>* next, Span block) {
        Prefetcher& prefetcher = logits_.prefetcher;
        if (call_.dquery.data && is_last_block(call_, tile, block)) prefetch_tile(tile, call_.dquery, prefetcher);
        if (!next || next->loaded) return;
        prefetch_tile(*next, call_.y, prefetcher);
        prefetch_tile(*next, call_.grad, prefetcher);
        prefetch_tile(*next, call_.query, prefetcher);
    }

    void apply_slopes(const Tile<C>& tile, Index keys) const {
        for (Index key = 0; key < keys; ++key) {
            for (Index i = key * kTileRows<C>; i < key * kTileRows<C> + tile.lanes(); i += kLanes<C>) {
                const Vector<C> gradient = get(logits_.gradients + i);
                put(logits_.gradients + i, gradient != 0 ? gradient * get(logits_.slopes + i) : Vector<C>{});
            }
        }
    }

    void add_products(const BackwardTile<C>& tile, Span keys, C* sums) {
        constexpr Index stride = kTileRows<C>;
        const auto sum_over_rows = [&](const C* weights, const C* rows, Index width, bool finite, C* target) {
            multiply<C>(logits_.prefetcher, {weights, stride, 1, rows, packed_stride<C>(width), target, layout_.stride,
                                             length(keys), tile.rows, divide_up(width, kLanes<C>), true, nullptr,
                                             finite ? Zeros::multiply : Zeros::skip_in_a});
        };
        if (call_.dvalue.data) {
            sum_over_rows(logits_.weights, tile.grad_rows, call_.value.width, tile.finite_grads, sums + layout_.dvalue);
        }
        if (call_.dkey.data) {
            sum_over_rows(logits_.gradients, tile.query_rows, call_.query.width, is_finite(tile.query_bound), sums);
        }
        if (call_.dquery.data) {
            Block<C>& block = logits_.keys;
            multiply<C>(logits_.prefetcher, {block.from(keys.first), 1, block.stride, logits_.gradients, stride,
                                             tile.dqueries, stride, call_.query.width, length(keys), tile.vectors, true,
                                             nullptr, is_finite(block.bound()) ? Zeros::multiply : Zeros::skip_in_b});
        }
    }

    const Attention& call_;
    LogitGradients<C> logits_;
    const KeySumsLayout<C> layout_;
    C* const block_sums_;
};

template <class C>
void backward(const Attention& call, const RowRange& range, char* key_sums, char* memory) {
    Scratch scratch(memory);
    Backward<C>(call, scratch).run(range, reinterpret_cast<C*>(key_sums), scratch);
}

template <class C>
ND_INLINE Index key_sums_bytes(const Attention& call) {
    return round_up(call.keys * KeySumsLayout<C>(call).stride * sizeof(C), kCacheLine);
}

template <class C>
void merge_key_sums(const Attention& call, Index batch, Index key_head, Span keys, char* key_sums, Index parts) {
    const KeySumsLayout<C> layout(call);
    const Index part_stride = key_sums_bytes<C>(call) / sizeof(C);
    const auto write_row = [&](const C* sums, const HeadRows& tensor, Index key) {
        if (tensor.data) store_row<C>(sums, 1, tensor.width, tensor.dtype, row_at(tensor, batch, key, key_head));
    };
    for (Index key = keys.first; key < keys.end; ++key) {
        C* sums = reinterpret_cast<C*>(key_sums) + key * layout.stride;
        for (Index part = 1; part < parts; ++part) add_to(sums, sums + part * part_stride, layout.stride);
        write_row(sums, call.dkey, key);
        write_row(sums + layout.dvalue, call.dvalue, key);
    }
}

}  // namespace
}  // namespace nd::ND_ISA
