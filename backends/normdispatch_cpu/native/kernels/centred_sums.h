// The reductions of batch norm and GroupNorm. With d = x - centre, per group of elements:
//
//   sums += sum(g)      products += sum(g * d)      where g is a gradient, or d for the moments
//
// A lane takes few terms before it is emptied into a double, so the sums do not drift.
#pragma once

#include "rows.h"
#include "silu.h"

namespace nd::ND_ISA {

template <class C>
struct CentredSums {
    Pack<C> sums = broadcast(C(0)), products = broadcast(C(0));

    ND_INLINE void add(Pack<C> g, Pack<C> d) {
        sums = sums + g;
        products = multiply_add(g, d, products);
    }
};

template <class C>
ND_INLINE void empty_into(CentredSums<C> lanes, double& sum, double& product) {
    const Short<C> sums = fold<C>(lanes.sums.low + lanes.sums.high);
    const Short<C> products = fold<C>(lanes.products.low + lanes.products.high);
    const Short<C> both[] = {sums, products, sums, products};
    const Short<C> totals = sum_each(both);
    sum += totals[0];
    product += totals[1];
}

enum class Summed { moments, grad, silu_grad };

// Reads d and g for some groups. It holds copies, which the compiler would otherwise read again after every store.
template <class T, Summed Kind, class C = Compute<T>>
struct Terms {
    struct Pair {
        Pack<C> g, d;
    };

    const T *x, *grad;
    T* kept;
    Pack<C> centre, slope{}, shift{};

    // pack(values) gives the lanes' own of some values per group.
    template <class MakePack>
    ND_INLINE Terms(const CentredSumsArgs& args, MakePack pack)
        : x(static_cast<const T*>(args.x)),
          grad(static_cast<const T*>(args.grad)),
          kept(static_cast<T*>(args.kept)),
          centre(pack(static_cast<const C*>(args.centres))) {
        if constexpr (Kind == Summed::silu_grad) {
            slope = pack(static_cast<const C*>(args.slopes));
            shift = pack(static_cast<const C*>(args.shifts));
        }
    }

    // `Element` is T, or AnyOrder<T> if all lanes are of one group.
    template <class Element, Cache Into, class Count>
    ND_INLINE Pair at(Index i, Count count, Index ahead) const {
        prefetch<Into>(x + i, ahead);
        if (Kind != Summed::moments) prefetch<Into>(grad + i, ahead);
        const Pack<C> d = load(reinterpret_cast<const Element*>(x + i), count) - centre;
        if constexpr (Kind == Summed::moments) return {d, d};
        Pack<C> g = load(reinterpret_cast<const Element*>(grad + i), count);
        if constexpr (Kind == Summed::silu_grad) {
            g = g * silu(multiply_add(d, slope, shift)).slope;
            if (std::is_same_v<T, C> && kept) store_output(kept + i, g, count, false);
        }
        return {g, d};
    }
};

// Sums `rows` runs of `length` elements. A last, partial pack overlaps the elements before it.
template <class T, Summed Kind, class C = Compute<T>>
ND_INLINE CentredSums<C> sum_runs(const Terms<T, Kind>& terms, Index first, Index rows, Index stride, Index length) {
    constexpr Index step = Pack<C>::size;
    // Several rows are fetched a shorter way ahead, since they compete for the first-level cache.
    const Index tail = length % step, ahead = (rows > 1 ? kPrefetchBytes / 4 : kPrefetchBytes) / Index(sizeof(T));
    const Pack<C> zero = broadcast(C(0));
    CentredSums<C> lanes;
    for (Index row = 0; row < rows; ++row, first += stride) {
        for (Index i = first; i < first + length - tail; i += step) {
            const auto pair = terms.template at<AnyOrder<T>, Cache::first_level>(i, Whole{}, ahead);
            lanes.add(pair.g, pair.d);
        }
        if (tail == 0) continue;
        const auto pair = terms.template at<T, Cache::first_level>(first + length - step, Whole{}, ahead);
        lanes.add(splice(zero, pair.g, step - tail), splice(zero, pair.d, step - tail));
    }
    return lanes;
}

template <class T, Summed Kind, class C = Compute<T>>
void sum_planes_of(const CentredSumsArgs& args) {
    constexpr Index block = 32 * Pack<C>::size;
    // Short planes of several rows share their lanes, because emptying them costs as much as a few packs.
    const Index rows_at_once = args.length < block ? smaller(block / args.length, 8) : 1;
    for (Index row = 0; row < args.rows; row += rows_at_once) {
        const Index rows = smaller(rows_at_once, args.rows - row);
        for (Index group = 0; group < args.groups; ++group) {
            const Terms<T, Kind> terms(args, [=](const C* all) ND_INLINE_LAMBDA { return broadcast(all[group]); });
            const Index first = row * args.stride + group * args.group_stride;
            for (Index i = 0; i < args.length; i += block) {
                const Index length = smaller(block, args.length - i);
                empty_into(sum_runs(terms, first + i, rows, args.stride, length), args.sums[group],
                           args.products[group]);
            }
        }
    }
}

// Adds a few rows to the recent sums, which it thus reads and writes only once for all of them.
template <class T, Summed Kind, class C = Compute<T>>
ND_INLINE void add_rows(const CentredSumsArgs args, Index first_row, Index rows, C* sums, C* products) {
    const Index stride = args.stride, ahead = rows * stride > 1024 ? rows * stride : 1024;
    for_each_pack<C>(args.groups, [&](Index column, auto count) ND_INLINE_LAMBDA {
        const Terms<T, Kind> terms(args, [=](const C* all) ND_INLINE_LAMBDA { return load(all + column, count); });
        CentredSums<C> lanes;
        for (Index row = 0, i = first_row * stride + column; row < rows; ++row, i += stride) {
            const auto pair = terms.template at<T, Cache::second_level>(i, count, ahead);
            lanes.add(pair.g, pair.d);
        }
        store(sums + column, load(sums + column, Whole{}) + lanes.sums, Whole{});
        store(products + column, load(products + column, Whole{}) + lanes.products, Whole{});
    });
}

template <class T, Summed Kind, class C = Compute<T>>
void sum_columns_of(const CentredSumsArgs& args, void* recent) {
    constexpr Index rows_at_once = 4, rows_per_flush = 128;
    const Index width = args.groups;
    C* sums = static_cast<C*>(recent);
    C* products = sums + whole_packs(width);
    for (Index row = 0; row < args.rows;) {
        __builtin_memset(recent, 0, 2 * whole_packs(width) * sizeof(C));
        for (const Index end = smaller(row + rows_per_flush, args.rows); row < end; row += rows_at_once) {
            add_rows<T, Kind>(args, row, smaller(rows_at_once, end - row), sums, products);
        }
        for (Index i = 0; i < width; ++i) args.sums[i] += sums[i];
        for (Index i = 0; i < width; ++i) args.products[i] += products[i];
    }
}

inline void sum_planes(const CentredSumsArgs& args) {
    with_type(args.dtype, [&](auto element) {
        using T = decltype(element);
        if (args.slopes) return sum_planes_of<T, Summed::silu_grad>(args);
        (args.grad ? sum_planes_of<T, Summed::grad> : sum_planes_of<T, Summed::moments>)(args);
    });
}

inline void sum_columns(const CentredSumsArgs& args, void* recent) {
    with_type(args.dtype, [&](auto element) {
        using T = decltype(element);
        if (args.slopes) return sum_columns_of<T, Summed::silu_grad>(args, recent);
        (args.grad ? sum_columns_of<T, Summed::grad> : sum_columns_of<T, Summed::moments>)(args, recent);
    });
}

}  // namespace nd::ND_ISA
