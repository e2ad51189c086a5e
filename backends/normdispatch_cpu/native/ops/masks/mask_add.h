// y = max(scores + mask, lowest) where kept, and lowest elsewhere. dscores = grad where kept, and 0 elsewhere.
#pragma once

#include "masked_rows.h"

namespace nd::ND_ISA {

constexpr float lowest(Float16) { return -0x1.ffcp15f; }
constexpr float lowest(BFloat16) { return -0x1.fep127f; }
constexpr float lowest(float) { return -__FLT_MAX__; }
constexpr double lowest(double) { return -__DBL_MAX__; }

constexpr Index kCopyPrefetchBytes = 1024;

template <class T, class C = Compute<T>>
void add_mask_to_tile(const MaskArgs& args, const MaskTile& tile) {
    const Pack<C> floor = broadcast(lowest(T{}));
    const bool stream = args.stream;
    for (Index index = 0; index < tile.rows; ++index) {
        const MaskedRow<C> row(args, tile, index);
        const T* scores = static_cast<const T*>(args.source) + row.offset;
        T* y = static_cast<T*>(args.target) + row.offset;
        row.for_each_visible([&](Index i, auto count, auto edge) ND_INLINE_LAMBDA {
            prefetch(scores + i, kCopyPrefetchBytes / sizeof(T));
            Pack<C> sum = load(scores + i, count);
            if (row.added) sum = sum + load(row.added + i, count);
            sum = larger(floor, sum);
            if (row.kept) sum = choose(load(row.kept + i, count), sum, floor);
            store(y + i, choose(edge, sum, floor), count, stream);
        });
        row.fill_hidden(y, lowest(T{}), stream);
    }
}

template <class T, class C = Compute<T>>
void select_gradient_of_tile(const MaskArgs& args, const MaskTile& tile, C* dmask) {
    const bool stream = args.stream;
    for (Index index = 0; index < tile.rows; ++index) {
        const MaskedRow<C> row(args, tile, index);
        const T* grad = static_cast<const T*>(args.source) + row.offset;
        T* dscores = args.target ? static_cast<T*>(args.target) + row.offset : nullptr;
        row.for_each_visible([&](Index i, auto count, auto edge) ND_INLINE_LAMBDA {
            prefetch(grad + i, kCopyPrefetchBytes / sizeof(T));
            Pack<C> g = only(edge, load(grad + i, count));
            if (row.kept) g = only(load(row.kept + i, count), g);
            if (dscores) store(dscores + i, g, count, stream);
            if (dmask) accumulate(dmask + i, g, count);
        });
        if (dscores) row.fill_hidden(dscores, 0, stream);
    }
}

inline void mask_add_forward(const MaskArgs& args, const MaskTile& tile, void*) {
    with_type(args.dtype, [&](auto element) { add_mask_to_tile<decltype(element)>(args, tile); });
}

inline void mask_add_backward(const MaskArgs& args, const MaskTile& tile, void* dmask) {
    with_type(args.dtype, [&](auto element) {
        using T = decltype(element);
        select_gradient_of_tile<T>(args, tile, static_cast<Compute<T>*>(dmask));
    });
}

}  // namespace nd::ND_ISA
