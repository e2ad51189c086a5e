// Softmax along a row, with z = scores * scale + mask where kept, and -inf elsewhere:
//
//   y = exp(z - max(z)) / sum(exp(z - max(z)))
//   dz = y * (grad - sum(grad * y)), leaving out grad wherever y is 0      dscores = dz * scale
//
// A row is worked on in scratch memory that stays in the cache, and the next is fetched meanwhile.
#pragma once

#include "kernels/exponential.h"
#include "masked_rows.h"

namespace nd::ND_ISA {

template <class C>
constexpr C kInfinity = C(__builtin_inf());

template <class C>
ND_INLINE C sum_lanes(Short<C> lanes) {
    const Short<C> copies[] = {lanes, lanes, lanes, lanes};
    return sum_each(copies)[0];
}

// Writes z in whole packs, and returns its largest value other than NaN.
template <class T, class C>
__attribute__((noinline)) C find_logits(const MaskedRow<C> row, const T* scores, C scale, C* z) {
    const Pack<C> factor = broadcast(scale), deselected = broadcast(-kInfinity<C>);
    Pack<C> largest = deselected;
    row.for_each_visible([&](Index i, auto count, auto edge) ND_INLINE_LAMBDA {
        Pack<C> logits = load(scores + i, count) * factor;
        if (row.added) logits = logits + load(row.added + i, count);
        if (row.kept) logits = choose(load(row.kept + i, count), logits, deselected);
        logits = choose(edge, logits, deselected);
        store(z + i, logits, Whole{});
        largest = larger(logits, largest);
    });
    return largest_lane<C>(larger_lanes(largest.low, largest.high));
}

// Replaces z by exp(z - largest), and returns the sum.
template <class T, class C>
ND_INLINE C exponentiate(C* z, Index width, C largest, const T* upcoming) {
    const Pack<C> shift = broadcast(largest);
    return sum_lanes<C>(sum_row<C>(width, [&](Index i, auto, Pack<C> sum) ND_INLINE_LAMBDA {
        prefetch(upcoming + i, 0);
        const Pack<C> terms = exponential(load(z + i, Whole{}) - shift);
        store(z + i, terms, Whole{});
        return sum + terms;
    }));
}

// For a row that keeps nothing, or keeps a NaN or +inf: replaces z by 0 where it is -inf, and by NaN elsewhere.
template <class C>
void mark_undefined(C* z, Index width) {
    for (Index i = 0; i < width; i += Pack<C>::size) {
        const Pack<C> kept = differs(load(z + i, Whole{}), broadcast(-kInfinity<C>));
        store(z + i, only(kept, broadcast(C(__builtin_nan("")))), Whole{});
    }
}

template <class T, class C = Compute<T>>
void softmax_of_tile(const MaskArgs& args, const MaskTile& tile, C* z) {
    const bool stream = args.stream;
    for (Index index = 0; index < tile.rows; ++index) {
        const MaskedRow<C> row(args, tile, index);
        const T* scores = static_cast<const T*>(args.source) + row.offset;
        T* y = static_cast<T*>(args.target) + row.offset;
        const C largest = find_logits(row, scores, C(args.scale), z);
        C sum = exponentiate(z, row.visible_end(), largest, scores + row.keys);
        // The largest term of an ordinary row is 1.
        if (__builtin_expect(!(sum > 0), false)) {
            find_logits(row, scores, C(args.scale), z);
            mark_undefined(z, row.visible_end());
            sum = 1;
        }
        const Pack<C> inverse = broadcast(1 / sum);
        row.for_each_visible([&](Index i, auto count, auto) ND_INLINE_LAMBDA {
            store(y + i, load(z + i, Whole{}) * inverse, count, stream);
        });
        row.fill_hidden(y, 0, stream);
    }
}

template <class T, class C = Compute<T>>
void softmax_gradient_of_tile(const MaskArgs& args, const MaskTile& tile, C* dmask) {
    const Pack<C> scale = broadcast(C(args.scale)), zero = broadcast(C(0));
    const bool stream = args.stream;
    for (Index index = 0; index < tile.rows; ++index) {
        const MaskedRow<C> row(args, tile, index);
        const T* grad = static_cast<const T*>(args.source) + row.offset;
        const T* y = static_cast<const T*>(args.y) + row.offset;
        T* dscores = args.target ? static_cast<T*>(args.target) + row.offset : nullptr;
        // y is 0 beyond the edge, so the last visible pack needs no flags.
        const auto add_products = [&](Index i, auto count, Pack<C> sum) ND_INLINE_LAMBDA {
            const Pack<C> weights = load(y + i, count);
            return multiply_add(only(differs(weights, zero), load(grad + i, count)), weights, sum);
        };
        const Pack<C> mean = broadcast(sum_lanes<C>(sum_row<C>(smaller(row.visible_end(), row.keys), add_products)));
        row.for_each_visible([&](Index i, auto count, auto) ND_INLINE_LAMBDA {
            prefetch(grad + i, row.keys);
            prefetch(y + i, row.keys);
            const Pack<C> weights = load(y + i, count), kept = differs(weights, zero);
            const Pack<C> dz = weights * (load(grad + i, count) - mean);
            if (dscores) store(dscores + i, only(kept, dz * scale), count, stream);
            if (dmask) accumulate(dmask + i, only(kept, dz), count);
        });
        if (dscores) row.fill_hidden(dscores, 0, stream);
    }
}

inline void masked_softmax_forward(const MaskArgs& args, const MaskTile& tile, void* scratch) {
    with_type(args.dtype, [&](auto element) {
        using T = decltype(element);
        softmax_of_tile<T>(args, tile, static_cast<Compute<T>*>(scratch));
    });
}

inline void masked_softmax_backward(const MaskArgs& args, const MaskTile& tile, void* dmask) {
    with_type(args.dtype, [&](auto element) {
        using T = decltype(element);
        softmax_gradient_of_tile<T>(args, tile, static_cast<Compute<T>*>(dmask));
    });
}

}  // namespace nd::ND_ISA
