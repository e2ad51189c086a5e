// What the mask ops share: walking the visible part of a row, and summing the mask's gradient.
#pragma once

#include "kernels/flags.h"
#include "table.h"

namespace nd::ND_ISA {

// Loop bodies take an `edge` that is either Inside, or flags the visible lanes of the last visible pack.
struct Inside {};

template <class C>
ND_INLINE Pack<C> only(Inside, Pack<C> values) {
    return values;
}

template <class C>
ND_INLINE Pack<C> choose(Inside, Pack<C> chosen, Pack<C>) {
    return chosen;
}

template <class C>
struct MaskedRow {
    Index offset, keys, visible;
    const C* added;
    const C* kept;

    ND_INLINE MaskedRow(const MaskArgs& args, const MaskTile& tile, Index row)
        : offset((tile.first_row + row) * args.keys),
          keys(args.keys),
          visible(tile.visible + row < 0 ? 0 : smaller(tile.visible + row, keys)),
          added(static_cast<const C*>(tile.added.first) + row * tile.added.stride),
          kept(static_cast<const C*>(tile.kept.first) + row * tile.kept.stride) {}

    // The end of the packs that have a visible lane. It may lie beyond the row.
    ND_INLINE Index visible_end() const { return (visible + Pack<C>::size - 1) / Pack<C>::size * Pack<C>::size; }

    // Calls body(column, count, edge) for each of those packs.
    template <class Body>
    ND_INLINE void for_each_visible(Body body) const {
        Index column = 0;
        for (; column + Pack<C>::size <= visible; column += Pack<C>::size) body(column, Whole{}, Inside{});
        if (column == visible) return;
        const Pack<C> edge = first_lanes<C>(visible - column);
        if (column + Pack<C>::size <= keys) return body(column, Whole{}, edge);
        body(column, keys - column, edge);
    }

    // Fills the rest of the row.
    template <class T>
    ND_INLINE void fill_hidden(T* row, C value, bool stream) const {
        const Index first = visible_end();
        for_each_pack<C>(keys - first, [&](Index i, auto count) ND_INLINE_LAMBDA {
            store(row + first + i, broadcast(value), count, stream);
        });
    }
};

template <class C, class Count>
ND_INLINE void accumulate(C* sums, Pack<C> terms, Count count) {
    store(sums, load(sums, count) + terms, count);
}

}  // namespace nd::ND_ISA
