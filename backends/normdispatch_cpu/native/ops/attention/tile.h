// A tile of query rows, a block of keys, and their logits.
//
// A tile's arrays are [anything][kTileRows], with one row in each lane. So softmax needs no sums across lanes, keys
// and values are used as they lie, and no head size needs padding.
#pragma once

#include "product.h"
#include "visibility.h"
#include "weights.h"

namespace nd::ND_ISA {
namespace {

template <class C>
constexpr Index kTileRows = kTileVectors * kLanes<C>;

template <class C>
ND_INLINE C* take_lanes(Scratch& scratch, Index width) {
    return scratch.take<C>(round_up(width, kLanes<C>) * kTileRows<C>);
}

inline Region region_of(const RowRange& range) {
    return {range.batch,
            {range.first_head, range.first_head + range.heads},
            {range.rows.first / range.heads, divide_up(range.rows.end, range.heads)}};
}

template <class C>
struct Tile {
    Region region;
    Index first_row, rows, vectors;
    bool loaded;    // whether what follows has been filled in
    C* queries;     // times the scale
    C query_bound;  // their largest magnitude
    C largest[kTileRows<C>];
    std::uint32_t dropout_keys[kTileRows<C>];

    // Calls body(lane, head, query) for each row.
    template <class Body>
    ND_INLINE void for_each_row(Body body) const {
        Index query = region.queries.first, head = region.heads.first + first_row - query * length(region.heads);
        for (Index lane = 0; lane < rows; ++lane) {
            body(lane, head, query);
            if (++head == region.heads.end) head = region.heads.first, ++query;
        }
    }

    ND_INLINE Index lanes() const { return vectors * kLanes<C>; }
};

// Packs the tile's rows of a tensor, with zeros for the lanes that have no row.
template <class C>
C pack_tile(const Tile<C>& tile, const HeadRows& tensor, C factor, C* target) {
    const char* rows[kTileRows<C>];
    tile.for_each_row([&](Index lane, Index head, Index query) ND_INLINE_LAMBDA {
        rows[lane] = row_at(tensor, tile.region.batch, query, head);
    });
    const Index stride = packed_stride<C>(tensor.width);
    fill(target + tile.rows * stride, (tile.lanes() - tile.rows) * stride, C(0));
    return pack_rows<C>({rows, tile.rows, tensor.width, tensor.column_stride, tensor.dtype}, factor, target, stride);
}

// Makes `tile` the tile of `range` with this index.
template <class C>
void place_tile(RowRange range, Index index, Tile<C>& tile) {
    range.rows.first += index * kTileRows<C>;
    range.rows.end = smaller(range.rows.end, range.rows.first + kTileRows<C>);
    tile.region = region_of(range);
    tile.first_row = range.rows.first;
    tile.rows = length(range.rows);
    tile.vectors = divide_up(tile.rows, kLanes<C>);
    tile.loaded = false;
}

template <class C>
ND_INLINE bool is_last_block(const Attention& call, const Tile<C>& tile, Span block) {
    return contains(block, band_of(call, tile.region.queries).end - 1);
}

template <class C>
void prefetch_tile(const Tile<C>& tile, const HeadRows tensor, Prefetcher& prefetcher) {
    const Index batch = tile.region.batch, bytes = bytes_to_prefetch(tensor);
    tile.for_each_row([&](Index, Index head, Index query) ND_INLINE_LAMBDA {
        prefetcher.add(row_at(tensor, batch, query, head), bytes);
    });
}

// Replaces what is left to fetch by the keys and values that follow `block`.
inline void prefetch_next_block(const Attention& call, const RowRange& range, Span block, Prefetcher& prefetcher) {
    const Span next = overlap(block_at(call, block.end), band_of(call, region_of(range).queries));
    prefetcher.clear();
    if (is_empty(next)) return;
    const auto add_rows = [&](const HeadRows& tensor) {
        const char* first = row_at(tensor, range.batch, next.first, range.first_head / call.group);
        const Index stride = tensor.position_stride, bytes = bytes_to_prefetch(tensor);
        for (Index i = length(next) - 1; i >= 0; --i) prefetcher.add(first + i * stride, bytes);
    };
    add_rows(call.value);
    add_rows(call.key);
}

template <class C>
ND_INLINE bool has_whole_squares(const Tile<C>& tile, const HeadRows& tensor) {
    return is_plain<C>(tensor) && tile.rows == tile.lanes() && tensor.width >= kLanes<C>;
}

// Calls body(rows, lane, column) for squares that cover the tile's rows of a tensor. The last may overlap another.
template <class C, class Body>
ND_INLINE void for_each_square(const Tile<C>& tile, const HeadRows& tensor, Body body) {
    C* rows[kTileRows<C>];
    tile.for_each_row([&](Index lane, Index head, Index query) ND_INLINE_LAMBDA {
        rows[lane] = reinterpret_cast<C*>(row_at(tensor, tile.region.batch, query, head));
    });
    for (Index lane = 0, width = tensor.width; lane < tile.rows; lane += kLanes<C>) {
        for (Index column = 0; column < width; column += kLanes<C>) {
            body(rows + lane, lane, smaller(column, width - kLanes<C>));
        }
    }
}

template <class C>
C transpose_queries(const Attention& call, const Tile<C>& tile) {
    const C scale = C(call.scale);
    Bound<C> bound;
    for_each_square(tile, call.query, [&](C* const* rows, Index lane, Index column) ND_INLINE_LAMBDA {
        C* to = tile.queries + column * kTileRows<C> + lane;
        move_square<C>([&](int i) ND_INLINE_LAMBDA { return bound.include(get(rows[i] + column) * scale); },
                       [=](int i, Vector<C> lanes) ND_INLINE_LAMBDA { put(to + i * kTileRows<C>, lanes); });
    });
    return bound.value();
}

// `rows` is scratch, unless the caller asks for the scaled queries there too.
template <class C>
void load_queries(const Attention& call, Tile<C>& tile, C* rows, bool fills_rows) {
    tile.loaded = true;
    if (!fills_rows && has_whole_squares(tile, call.query)) {
        tile.query_bound = transpose_queries(call, tile);
    } else {
        tile.query_bound = pack_tile(tile, call.query, C(call.scale), rows);
        transpose(rows, packed_stride<C>(call.query.width), tile.rows, call.query.width, tile.queries, kTileRows<C>);
    }
    fill(tile.largest, kTileRows<C>, C(0));
    fill(tile.dropout_keys, kTileRows<C>, 0u);
    if (!call.dropout.drops) return;
    tile.for_each_row([&](Index lane, Index head, Index query) ND_INLINE_LAMBDA {
        tile.dropout_keys[lane] = dropout_key(call, tile.region.batch, head, query);
    });
}

// Writes the lanes of `source`, each times its factor, as the tile's rows of a tensor. `rows` is scratch.
template <class C>
void store_tile(const Tile<C>& tile, const C* source, const C* factors, const HeadRows& tensor, C* rows) {
    if (has_whole_squares(tile, tensor)) {
        return for_each_square(tile, tensor, [&](C* const* targets, Index lane, Index column) ND_INLINE_LAMBDA {
            const C* from = source + column * kTileRows<C> + lane;
            const Vector<C> factor = get(factors + lane);
            move_square<C>([=](int i) ND_INLINE_LAMBDA { return get(from + i * kTileRows<C>) * factor; },
                           [=](int i, Vector<C> row) ND_INLINE_LAMBDA { put(targets[i] + column, row); });
        });
    }
    const Index stride = packed_stride<C>(tensor.width);
    transpose(source, kTileRows<C>, tensor.width, tile.rows, rows, stride);
    // `store_row` multiplies whole packs, and stale subnormals there would be slow.
    const Index written = round_up(tensor.width, kLanes<C>);
    tile.for_each_row([&](Index lane, Index head, Index query) ND_INLINE_LAMBDA {
        if (written % Pack<C>::size) put(rows + lane * stride + written, Vector<C>{});
        store_row(rows + lane * stride, factors[lane], tensor.width, tensor.dtype,
                  row_at(tensor, tile.region.batch, query, head));
    });
}

// A block of one head's keys or values. It is packed when the first of a task's tiles needs it.
template <class C>
class Block {
public:
    Block(const HeadRows& tensor, bool in_place, Scratch& scratch)
        : stride(in_place ? tensor.position_stride / Index(sizeof(C)) : packed_stride<C>(tensor.width)),
          tensor_(tensor),
          in_place_(in_place),
          rows_(scratch.take<C>(kBlockKeys * packed_stride<C>(tensor.width))) {}

    void move_to(Index batch, Index head, Span positions) {
        batch_ = batch, head_ = head, positions_ = positions;
        packed_ = false;
    }

    const C* from(Index position) {
        if (in_place_) return reinterpret_cast<const C*>(row_at(tensor_, batch_, position, head_));
        return pack(), rows_ + (position - positions_.first) * stride;
    }

    // The largest magnitude, or NaN.
    C bound() { return pack(), bound_; }

    const Index stride;

private:
    void pack() {
        if (packed_) return;
        bound_ = pack_positions(tensor_, batch_, head_, positions_, rows_, packed_stride<C>(tensor_.width));
        packed_ = true;
    }

    const HeadRows& tensor_;
    const bool in_place_;
    C* const rows_;
    Index batch_ = 0, head_ = 0;
    Span positions_{};
    C bound_ = 0;
    bool packed_ = false;
};

// Whether a float mask puts every logit so far below its row's largest that the weight is 0, whatever the scores are.
template <class C>
bool has_no_weight(const Attention& call, const Tile<C>& tile, const Visible& visible, Block<C>& keys) {
    C lowest = tile.largest[0];
    for (Index lane = 1; lane < tile.rows; ++lane) lowest = tile.largest[lane] < lowest ? tile.largest[lane] : lowest;
    // The factor of 2 covers the rounding of the scores. A NaN or an infinity fails the comparison.
    const C score_bound = tile.query_bound * keys.bound() * C(2 * call.query.width);
    return score_bound + C(visible.largest_added) - lowest < Exponential<C>::cutoff;
}

// Hides one key from the tile's rows of these queries.
template <class C>
ND_INLINE void hide(const Tile<C>& tile, Span queries, C* logits) {
    queries = overlap(queries, tile.region.queries);
    if (is_empty(queries)) return;
    const Index heads = length(tile.region.heads);
    const C first = C(queries.first * heads - tile.first_row), end = C(queries.end * heads - tile.first_row);
    for (Index lane = 0; lane < tile.lanes(); lane += kLanes<C>) {
        const Vector<C> numbers = lane_numbers<C>() + C(int(lane));
        put(logits + lane, (numbers >= first) & (numbers < end) ? splat(kHidden<C>) : get(logits + lane));
    }
}

template <class C>
void hide_ranges(const Attention& call, const Tile<C>& tile, Span keys, C* logits) {
    const Region& region = tile.region;
    const Index shared = ranges_head(call, region.heads.first);
    if (shared == ranges_head(call, region.heads.end - 1)) {
        for (Index key = keys.first; key < keys.end; ++key, logits += kTileRows<C>) {
            const Both<Span> hidden = hidden_queries(call, region.batch, shared, key);
            hide(tile, hidden.first, logits);
            hide(tile, hidden.second, logits);
        }
        return;
    }
    tile.for_each_row([&](Index lane, Index head, Index query) ND_INLINE_LAMBDA {
        for (Index i = 0; i < length(keys); ++i) {
            const Both<Span> hidden = hidden_queries(call, region.batch, head, keys.first + i);
            if (contains(hidden.first, query) || contains(hidden.second, query)) {
                logits[i * kTileRows<C> + lane] = kHidden<C>;
            }
        }
    });
}

template <class C>
void apply_mask(const DenseMask& mask, const Tile<C>& tile, Span keys, C* logits) {
    alignas(kCacheLine) C rows[kLanes<C> * kBlockKeys] = {}, lanes[kBlockKeys * kLanes<C>];
    const char* sources[kTileRows<C>];
    tile.for_each_row([&](Index lane, Index head, Index query) ND_INLINE_LAMBDA {
        sources[lane] = mask_at(mask, tile.region.batch, head, query, keys.first);
    });
    for (Index lane = 0; lane < tile.rows; lane += kLanes<C>) {
        pack_mask(mask, sources + lane, smaller(kLanes<C>, tile.rows - lane), length(keys), rows);
        transpose(rows, kBlockKeys, kLanes<C>, length(keys), lanes, kLanes<C>);
        for (Index i = 0; i < length(keys); ++i) {
            C* target = logits + i * kTileRows<C> + lane;
            put(target, masked(get(target), get(lanes + i * kLanes<C>)));
        }
    }
}

// Writes the logits of the visible keys, and with a soft cap its derivatives, unless `slopes` is null.
template <class C>
void find_logits(const Attention& call, const Tile<C>& tile, const Visible& visible, Block<C>& block, C* logits,
                 C* slopes, Prefetcher& prefetcher) {
    constexpr Index stride = kTileRows<C>;
    const Span keys = visible.keys, queries = tile.region.queries;
    multiply<C>(prefetcher, {block.from(keys.first), block.stride, 1, tile.queries, stride, logits, stride,
                             length(keys), call.query.width, tile.vectors});
    for (Index lane = 0; call.softcap && lane < tile.lanes(); lane += kLanes<C>) {
        cap_scores(logits + lane, length(keys), stride, C(call.softcap), slopes ? slopes + lane : nullptr);
    }
    if (visible.masked) apply_mask(call.mask, tile, keys, logits);
    if (visible.ranged) hide_ranges(call, tile, keys, logits);
    const auto logits_of = [&](Index key) ND_INLINE_LAMBDA { return logits + (key - keys.first) * stride; };
    for (Index key = keys.first; visible.padded && key < keys.end; ++key) {
        if (is_padding(call, tile.region.batch, key)) fill(logits_of(key), stride, kHidden<C>);
    }
    for (Index key = greater(keys.first, queries.first + call.highest + 1); key < keys.end; ++key) {
        hide(tile, {0, key - call.highest}, logits_of(key));
    }
    for (Index key = keys.first; key < smaller(keys.end, queries.end - 1 + call.lowest); ++key) {
        hide(tile, {key - call.lowest + 1, call.queries}, logits_of(key));
    }
}

// Calls body(offset, kept) for each vector of a tile's weights.
template <class C, class Body>
ND_INLINE void for_each_draw(const Attention& call, const Tile<C>& tile, Span keys, Body body) {
    const std::uint32_t last_dropped = call.dropout.last_dropped;
    for (Index lane = 0; lane < tile.lanes(); lane += kLanes<C>) {
        Hashes<C> x = read<Hashes<C>>(tile.dropout_keys + lane) + std::uint32_t(keys.first) * kKeyIncrement;
        for (Index i = 0; i < length(keys); ++i, x += kKeyIncrement) {
            body(i * kTileRows<C> + lane, kept_lanes<C>(x, last_dropped));
        }
    }
}

}  // namespace
}  // namespace nd::ND_ISA
