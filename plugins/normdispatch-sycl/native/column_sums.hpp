// Sums over the middle axis of [outer, length, inner], in stages and without atomics, so in an order that never
// changes.
#pragma once

#include "launcher.hpp"

namespace nd {

// Float32 sums drift with their length, so a work-item adds few values.
inline Index rows_per_part(const Launcher& launcher, Index rows, Index chunks) {
    return std::clamp<Index>(rows * chunks / launcher.items_to_fill_device(), 16, 64);
}

// body(outer, part, column, count), for each chunk of each part.
template <class Body>
void for_column_parts(Launcher& launcher, Index outer, Index parts, Index inner, Body body) {
    const Index chunks = ceiling(inner, kChunk);
    launcher.for_each(outer * parts * chunks, [=](Index index) {
        const Index column = index % chunks * kChunk, slot = index / chunks;
        body(slot / parts, slot % parts, column, elements_before(inner, column));
    });
}

inline void sum_columns(Launcher& launcher, Tensor source, Index outer, Index length, Index inner, Tensor target) {
    const Index per_part = rows_per_part(launcher, length, outer * ceiling(inner, kChunk));
    const Index parts = ceiling(length, per_part);
    const Tensor partials = parts == 1 ? target : launcher.scratch(outer * parts * inner);
    for_column_parts(launcher, outer, parts, inner, [=](Index block, Index part, Index column, int count) {
        Floats sum(0);
        for (Index row = part * per_part, end = sycl::min(row + per_part, length); row < end; ++row) {
            sum += source.load((block * length + row) * inner + column, count);
        }
        partials.store((block * parts + part) * inner + column, count, sum);
    });
    if (parts > 1) sum_columns(launcher, partials, outer, parts, inner, target);
}

}  // namespace nd
