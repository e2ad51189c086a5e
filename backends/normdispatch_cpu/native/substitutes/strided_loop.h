// One loop over tensors with any strides. It hands out tiles of the last two axes.
#pragma once

#include <algorithm>
#include <array>

#include "substitutes.h"
#include "thread_pool.h"

namespace nd {

template <int Tensors>
class StridedLoop {
public:
    using Steps = std::array<Index, Tensors>;  // This has a stride or an offset for each tensor, in elements.

    struct Axis {
        Index length = 1;
        Steps steps{};
    };

    // Axes are added from the innermost out. Those that can be walked as one are merged.
    void add_outer(Index length, Steps steps) {
        if (length == 1) return;
        bool continues = rank > 0;
        for (int i = 0; continues && i < Tensors; ++i)
            continues = steps[i] == axes[rank - 1].steps[i] * axes[rank - 1].length;
        if (continues) axes[rank - 1].length *= length;
        else axes[rank++] = {length, steps};
    }

    // Calls body(offsets, rows, width) for tiles that cover all, of at most `widest` columns.
    template <class Body>
    void run(Index widest, Index bytes_per_element, int max_threads, const Body& body) const {
        constexpr Index tile_size = 1 << 14;
        Index outer = 1;
        for (int axis = 2; axis < rank; ++axis) outer *= axes[axis].length;
        const RowChunks columns{axes[0].length, std::min(axes[0].length, widest)};
        const RowChunks rows{axes[1].length, (tile_size / columns.rows_per_chunk + 15) / 16 * 16};
        const Index across = columns.count(), down = rows.count();
        const Index bytes = outer * rows.rows * columns.rows * bytes_per_element;
        const int threads = useful_threads(bytes, max_threads);
        const RowChunks chunks = balanced_chunks(outer * down * across, bytes, threads);
        parallel_for(chunks.count(), threads, [&](Index chunk, int) {
            for (Index tile = chunks.first(chunk); tile < chunks.end(chunk); ++tile) {
                const Index column = tile % across, row = tile / across % down;
                Steps offsets{};
                const auto move = [&](int axis, Index by) {
                    for (int i = 0; i < Tensors; ++i) offsets[i] += by * axes[axis].steps[i];
                };
                move(0, columns.first(column)), move(1, rows.first(row));
                for (Index rest = tile / across / down, axis = 2; rest; rest /= axes[axis++].length) {
                    move(axis, rest % axes[axis].length);
                }
                body(offsets, rows.end(row) - rows.first(row), columns.end(column) - columns.first(column));
            }
        });
    }

    int rank = 0;
    Axis axes[2 * kMostAxes];  // The first is the innermost.
};

}  // namespace nd
