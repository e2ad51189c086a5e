// The forward pass for many rows: an online softmax, which takes each block of keys through all of a task's tiles.
#pragma once

#include "tile.h"

namespace nd::ND_ISA {
namespace {

// After this many blocks, a tile's sums move into float64, so that they do not drift with the number of keys.
constexpr Index kBlocksPerSettling = 32;

template <class C>
struct ForwardTile : Tile<C> {
    C* sums;          // of the weighted values, and then one entry for the weights themselves
    double* settled;  // the same for earlier blocks, relative to `settled_largest`
    C settled_largest[kTileRows<C>];
    Index blocks;

    void take_arrays(const Attention& call, Scratch& scratch) {
        this->queries = take_lanes<C>(scratch, call.query.width);
        sums = take_lanes<C>(scratch, call.value.width + 1);
        settled = scratch.take<double>(settled_size(call));
    }

    static Index settled_size(const Attention& call) {
        return call.keys > (kBlocksPerSettling - 1) * kBlockKeys ? (call.value.width + 1) * kTileRows<C> : 0;
    }
};

template <class C>
ND_INLINE Vector<C> largest_of(const C* logits, Index keys, Vector<C> start) {
    Vector<C> largest[4] = {start, start, start, start};
    Index key = 0;
    for (; key + 4 <= keys; key += 4) {
        ND_UNROLL
        for (int i = 0; i < 4; ++i) largest[i] = larger_lanes(get(logits + (key + i) * kTileRows<C>), largest[i]);
    }
    for (; key < keys; ++key) largest[0] = larger_lanes(get(logits + key * kTileRows<C>), largest[0]);
    return larger_lanes(larger_lanes(largest[0], largest[1]), larger_lanes(largest[2], largest[3]));
}

// Turns logits into weights relative to each row's new maximum. `factors` gets what earlier sums must be scaled by.
template <class C>
void update_softmax(Tile<C>& tile, Index keys, C* logits, C* totals, C* factors) {
    for (Index lane = 0; lane < tile.lanes(); lane += kLanes<C>) {
        const Vector<C> before = get(tile.largest + lane), largest = largest_of(logits + lane, keys, before);
        const auto weigh = [&](Index key) ND_INLINE_LAMBDA {
            C* entry = logits + key * kTileRows<C> + lane;
            const Vector<C> weight = weight_of(get(entry) - largest);
            return put(entry, weight), weight;
        };
        Vector<C> sum{};
        Index key = 0;
        for (; key + 4 <= keys; key += 4) sum += (weigh(key) + weigh(key + 1)) + (weigh(key + 2) + weigh(key + 3));
        for (; key < keys; ++key) sum += weigh(key);
        const Vector<C> factor = weight_of(before - largest);
        put(tile.largest + lane, largest);
        put(factors + lane, factor);
        put(totals + lane, multiply_add(get(totals + lane), factor, sum));
    }
}

template <class C>
class Prefill {
public:
    Prefill(const Attention& call, Scratch& scratch)
        : call_(call),
          keys_(call.key, reads_keys_in_place(call), scratch),
          values_(call.value, false, scratch),
          weights_(take_lanes<C>(scratch, kBlockKeys)),
          rows_(scratch.take<C>(kTileRows<C> * packed_stride<C>(greater(call.query.width, call.value.width)))) {}

    void run(const RowRange& range, Scratch& scratch) {
        const Index count = divide_up(length(range.rows), kTileRows<C>);
        ForwardTile<C>* tiles = scratch.take<ForwardTile<C>>(count);
        for (Index i = 0; i < count; ++i) {
            tiles[i].take_arrays(call_, scratch);
            place_tile(range, i, tiles[i]);
        }
        // Faint blocks wait until each row has a maximum to compare them with.
        if (add_blocks(range, tiles, count, false)) add_blocks(range, tiles, count, true);
        for (Index i = 0; i < count; ++i) finish(tiles[i]);
    }

private:
    // The scores read a few keys at a time along their rows, which is fast unless all fall into one set of the cache.
    static bool reads_keys_in_place(const Attention& call) {
        return is_plain<C>(call.key) && call.key.position_stride % 4096 != 0;
    }

    C* totals(const ForwardTile<C>& tile) const { return tile.sums + call_.value.width * kTileRows<C>; }

    void start(ForwardTile<C>& tile) {
        load_queries(call_, tile, rows_, false);
        // The first block writes the values' sums. Only the totals, and the padding of a last square, need zeros.
        fill(totals(tile), greater(-call_.value.width & (kLanes<C> - 1), 1) * kTileRows<C>, C(0));
        fill(tile.largest, tile.rows, kLowest<C>);
        tile.blocks = 0;
        if (!call_.sinks) return;
        tile.for_each_row([&](Index lane, Index head, Index) {
            const C sink = sink_of<C>(call_, head);
            if (sink > kLowest<C>) tile.largest[lane] = sink;
            totals(tile)[lane] = weight_of_one(sink - tile.largest[lane]);
        });
    }

    // Adds the blocks that are faint, or the others. Returns whether it has passed over any.
    bool add_blocks(const RowRange& range, ForwardTile<C>* tiles, Index count, bool faint) {
        const Region region = region_of(range);
        const Span band = band_of(call_, region.queries);
        const Index key_head = range.first_head / call_.group;
        bool passed_over = false;
        for (Index first = band.first / kBlockKeys * kBlockKeys; first < band.end; first += kBlockKeys) {
            const Span block = block_at(call_, first);
            if (is_empty(visible_in(call_, region, block).keys)) continue;
            keys_.move_to(range.batch, key_head, block);
            values_.move_to(range.batch, key_head, block);
            prefetch_next_block(call_, range, block, prefetcher_);
            for (Index i = 0; i < count; ++i) {
                const Visible visible = visible_in(call_, tiles[i].region, block);
                if (is_empty(visible.keys)) continue;
                if (visible.faint() != faint) {
                    passed_over = true;
                    continue;
                }
                if (!tiles[i].loaded) start(tiles[i]);
                if (faint && has_no_weight(call_, tiles[i], visible, keys_)) continue;
                if (is_last_block(call_, tiles[i], block)) prefetch_tile(tiles[i], call_.y, prefetcher_);
                if (i + 1 < count && !tiles[i + 1].loaded) prefetch_tile(tiles[i + 1], call_.query, prefetcher_);
                add_block(tiles[i], visible);
            }
        }
        return passed_over;
    }

    void add_block(ForwardTile<C>& tile, const Visible& visible) {
        constexpr Index stride = kTileRows<C>;
        const Span keys = visible.keys;
        C factors[stride];
        C* const weights = weights_;
        find_logits<C>(call_, tile, visible, keys_, weights, nullptr, prefetcher_);
        update_softmax(tile, length(keys), weights, totals(tile), factors);
        if (call_.dropout.drops) {
            for_each_draw(call_, tile, keys,
                          [=](Index i, auto kept) ND_INLINE_LAMBDA { clear_dropped(weights + i, kept); });
        }
        multiply<C>(prefetcher_, {values_.from(keys.first), 1, values_.stride, weights, stride, tile.sums, stride,
                                  call_.value.width, length(keys), tile.vectors, tile.blocks > 0, factors,
                                  is_finite(values_.bound()) ? Zeros::multiply : Zeros::skip_in_b});
        if (++tile.blocks % kBlocksPerSettling == 0) settle(tile);
    }

    void settle(ForwardTile<C>& tile) {
        constexpr Index stride = kTileRows<C>;
        const Index size = (call_.value.width + 1) * stride, lanes = tile.lanes();
        const bool first = tile.blocks <= kBlocksPerSettling;
        if (first) fill(tile.settled, size, 0.0);
        double factors[stride];
        for (Index lane = 0; lane < lanes; ++lane) {
            factors[lane] = first ? 0 : weight_of_one(tile.settled_largest[lane] - tile.largest[lane]);
            tile.settled_largest[lane] = tile.largest[lane];
        }
        for (Index i = 0; i < size; i += stride) {
            double* __restrict settled = tile.settled + i;
            const C* __restrict sums = tile.sums + i;
            for (Index lane = 0; lane < lanes; ++lane) settled[lane] = settled[lane] * factors[lane] + sums[lane];
        }
        fill(tile.sums, size, C(0));
    }

    void finish(ForwardTile<C>& tile) {
        if (!tile.loaded) start(tile);
        if (!tile.blocks) fill(tile.sums, call_.value.width * kTileRows<C>, C(0));
        if (tile.blocks >= kBlocksPerSettling) {
            if (tile.blocks % kBlocksPerSettling) settle(tile);
            for (Index i = 0; i < (call_.value.width + 1) * kTileRows<C>; ++i) tile.sums[i] = C(tile.settled[i]);
        }
        C factors[kTileRows<C>];
        tile.for_each_row([&](Index lane, Index head, Index query) ND_INLINE_LAMBDA {
            factors[lane] = inverse_of_sum(totals(tile)[lane]) * C(call_.dropout.factor);
            if (!call_.statistics) return;
            C* statistics = statistics_of<C>(call_, tile.region.batch, head, query);
            statistics[0] = tile.largest[lane];
            statistics[1] = totals(tile)[lane];
        });
        store_tile(tile, tile.sums, factors, call_.y, rows_);
    }

    const Attention& call_;
    Prefetcher prefetcher_;
    Block<C> keys_, values_;
    C* const weights_;
    C* const rows_;
};

template <class C>
void prefill(const Attention& call, const RowRange& range, char* memory) {
    Scratch scratch(memory);
    Prefill<C>(call, scratch).run(range, scratch);
}

}  // namespace
}  // namespace nd::ND_ISA
