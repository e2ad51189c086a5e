// Reads the masks, and finds out what some rows see of a block of keys before any product is taken.
#pragma once

#include "packing.h"

namespace nd::ND_ISA {
namespace {

// Keys under a float mask below this are tried last, when their weights can often be proved to be zero.
constexpr double kFaintMask = -1000;

// The rows of some queries and heads.
struct Region {
    Index batch;
    Span heads, queries;
};

ND_INLINE bool is_empty(Span span) { return span.first >= span.end; }
ND_INLINE Index length(Span span) { return span.end - span.first; }
ND_INLINE bool contains(Span span, Index i) { return span.first <= i && i < span.end; }
ND_INLINE Span overlap(Span a, Span b) { return {greater(a.first, b.first), smaller(a.end, b.end)}; }

// The keys that `causal` and `window` leave to any of these queries.
ND_INLINE Span band_of(const Attention& call, Span queries) {
    return overlap({queries.first + call.lowest, queries.end + call.highest}, {0, call.keys});
}

ND_INLINE Span block_at(const Attention& call, Index first) { return {first, smaller(first + kBlockKeys, call.keys)}; }

ND_INLINE bool is_set(const char* element, MaskType type) {
    const int sign = type.floating;  // -0.0 is zero too
    if (type.bytes == 1) return *element;
    if (type.bytes == 2) return std::uint16_t(read<std::uint16_t>(element) << sign) != 0;
    if (type.bytes == 4) return read<std::uint32_t>(element) << sign != 0;
    return read<std::uint64_t>(element) << sign != 0;
}

ND_INLINE bool is_padding(const Attention& call, Index batch, Index key) {
    const PaddingMask& padding = call.padding;
    return !is_set(padding.data + batch * padding.batch.stride + key * padding.type.bytes, padding.type);
}

ND_INLINE Index ranges_head(const Attention& call, Index head) {
    return call.ranges.head.size == 1 ? 0 : call.ranges.head.size == call.heads ? head : head / call.group;
}

// The queries from which startend_row_indices hides a key. `head` is from `ranges_head`.
ND_INLINE Both<Span> hidden_queries(const Attention& call, Index batch, Index head, Index key) {
    const HiddenRanges& ranges = call.ranges;
    const char* row = ranges.data + batch * ranges.batch.stride + head * ranges.head.stride;
    const std::int32_t* bounds = reinterpret_cast<const std::int32_t*>(row) + key * ranges.bounds;
    if (ranges.bounds == 1) return {{bounds[0], call.queries}, {}};
    if (ranges.bounds == 4) return {{bounds[0], bounds[1]}, {bounds[2], bounds[3]}};
    if (ranges.causal) return {{bounds[0], bounds[1]}, {}};
    return {{bounds[0], call.queries}, {0, bounds[1]}};
}

ND_INLINE const char* mask_at(const DenseMask& mask, Index batch, Index head, Index query, Index key) {
    return mask.data + batch * mask.batch.stride + head * mask.head.stride + query * mask.query.stride +
           key * mask.key.stride;
}

// Writes rows of kBlockKeys: a float mask's values, or else 0 where kept and -inf where hidden.
template <class C>
void pack_mask(const DenseMask& mask, const char* const* rows, Index count, Index keys, C* target) {
    if (mask.type.floating) {
        return void(pack_rows<C>({rows, count, keys, mask.key.stride, mask.dtype}, 1, target, kBlockKeys));
    }
    for (Index row = 0; row < count; ++row, target += kBlockKeys) {
        const char* __restrict from = rows[row];
        if (mask.key.stride == 1 && keys == kBlockKeys) {
            const auto hidden = read<Bits<C>>(&kHidden<C>);
            Bits<C> bits[kBlockKeys];
            for (Index i = 0; i < kBlockKeys; ++i) bits[i] = -Bits<C>(from[i] == 0) & hidden;
            __builtin_memcpy(target, bits, sizeof bits);
        } else {
            for (Index i = 0; i < keys; ++i) target[i] = is_set(from + i * mask.key.stride, mask.type) ? 0 : kHidden<C>;
        }
    }
}

// `mask` is from `pack_mask`. Merely adding -inf would not hide a score of NaN or +inf.
template <class V>
ND_INLINE V masked(V scores, V mask) {
    return mask == kHidden<float> ? mask : scores + mask;
}

ND_INLINE MaskSummary join(MaskSummary a, MaskSummary b) {
    return {a.smallest < b.smallest ? a.smallest : b.smallest, a.largest > b.largest ? a.largest : b.largest};
}

constexpr MaskSummary kNoValues = {-kHidden<double>, kHidden<double>};

ND_INLINE bool is_neutral(MaskSummary summary) { return summary.smallest == 0 && summary.largest == 0; }

template <class C>
MaskSummary summarise_rows(const DenseMask& mask, const char* const* rows, Index count, Index keys) {
    alignas(kCacheLine) C values[kSummaryQueries * kBlockKeys];
    pack_mask(mask, rows, count, keys, values);
    for (Index row = 0; row < count; ++row) fill(values + row * kBlockKeys + keys, kBlockKeys - keys, values[0]);
    Vector<C> largest = splat(kHidden<C>), negated = largest;
    for (Index i = 0; i < count * kBlockKeys; i += kLanes<C>) {
        const Vector<C> lanes = get(values + i);
        largest = larger_lanes(largest, lanes == lanes ? lanes : splat(-kHidden<C>));
        negated = larger_lanes(-lanes, negated);
    }
    return {-largest_lane<C>(negated), largest_lane<C>(largest)};
}

template <class C>
void summarise(const Attention& call, Index row) {
    const DenseMask& mask = call.mask;
    const Index matrix = row / mask.query_groups, first = row % mask.query_groups * kSummaryQueries;
    const Index batch = matrix / mask.head.size, head = matrix % mask.head.size;
    const Index count = smaller(kSummaryQueries, mask.query.size - first);
    const bool dense = mask.query.size > 1 && mask.key.size > 1;
    const Span band = dense ? band_of(call, {first, first + count}) : Span{0, mask.key.size};
    for (Index block = 0; block < mask.key_blocks; ++block) {
        const Span keys = overlap({block * kBlockKeys, (block + 1) * kBlockKeys}, band);
        MaskSummary& summary = mask.summaries[row * mask.key_blocks + block] = kNoValues;
        if (is_empty(keys)) continue;
        const char* rows[kSummaryQueries];
        for (Index i = 0; i < count; ++i) rows[i] = mask_at(mask, batch, head, first + i, keys.first);
        // The first row of a bias shows that the block must be applied, and the rest need not be read twice.
        summary = summarise_rows<C>(mask, rows, 1, length(keys));
        if (count == 1 || !(is_neutral(summary) || summary.largest < kFaintMask)) continue;
        summary = join(summary, summarise_rows<C>(mask, rows + 1, count - 1, length(keys)));
    }
}

inline MaskSummary summary_of(const DenseMask& mask, const Region& region, Index key) {
    const Index batch = mask.batch.size > 1 ? region.batch : 0, block = mask.key.size > 1 ? key / kBlockKeys : 0;
    const Span heads = mask.head.size > 1 ? region.heads : Span{0, 1};
    const Span queries = mask.query.size > 1 ? region.queries : Span{0, 1};
    MaskSummary summary = kNoValues;
    for (Index head = heads.first; head < heads.end; ++head) {
        const MaskSummary* matrix =
            mask.summaries + (batch * mask.head.size + head) * mask.query_groups * mask.key_blocks;
        for (Index group = queries.first / kSummaryQueries; group * kSummaryQueries < queries.end; ++group) {
            summary = join(summary, matrix[group * mask.key_blocks + block]);
        }
    }
    return summary;
}

// What a region sees of a block. Each flag says that its mask has to be applied within `keys`.
struct Visible {
    Span keys;
    bool padded = false, ranged = false, masked = false;
    double largest_added = 0;

    bool faint() const { return largest_added < kFaintMask; }
};

// Drops the keys at both ends for which hidden(key) holds.
template <class Hidden>
ND_INLINE void trim(Span& keys, Hidden hidden) {
    while (!is_empty(keys) && hidden(keys.first)) ++keys.first;
    while (!is_empty(keys) && hidden(keys.end - 1)) --keys.end;
}

inline void narrow_by_ranges(const Attention& call, const Region& region, Visible& visible) {
    const Span heads{ranges_head(call, region.heads.first), ranges_head(call, region.heads.end - 1) + 1};
    const auto hidden_count = [&](Span hidden) ND_INLINE_LAMBDA { return length(overlap(hidden, region.queries)); };
    const auto most_hidden = [&](Index head, Index key) ND_INLINE_LAMBDA {
        const Both<Span> hidden = hidden_queries(call, region.batch, head, key);
        return greater(hidden_count(hidden.first), hidden_count(hidden.second));
    };
    trim(visible.keys, [&](Index key) ND_INLINE_LAMBDA {
        for (Index head = heads.first; head < heads.end; ++head) {
            if (most_hidden(head, key) < length(region.queries)) return false;
        }
        return true;
    });
    for (Index head = heads.first; head < heads.end; ++head) {
        for (Index key = visible.keys.first; key < visible.keys.end && !visible.ranged; ++key) {
            visible.ranged = most_hidden(head, key) > 0;
        }
    }
}

inline Visible visible_in(const Attention& call, const Region& region, Span block) {
    Visible visible{overlap(block, band_of(call, region.queries))};
    if (is_empty(visible.keys)) return visible;
    if (call.mask.data) {
        const MaskSummary summary = summary_of(call.mask, region, block.first);
        if (!call.mask.type.floating && summary.largest < 0) return {};
        visible.masked = !is_neutral(summary);
        visible.largest_added = summary.largest;
    }
    if (call.ranges.data) narrow_by_ranges(call, region, visible);
    if (call.padding.data) {
        trim(visible.keys, [&](Index key) ND_INLINE_LAMBDA { return is_padding(call, region.batch, key); });
        for (Index key = visible.keys.first; key < visible.keys.end && !visible.padded; ++key) {
            visible.padded = is_padding(call, region.batch, key);
        }
    }
    return visible;
}

}  // namespace
}  // namespace nd::ND_ISA
