// The elementwise steps of batch norm and GroupNorm: a ChannelFormula, with coefficients per channel.
//
// A tensor, or a row of a block, is walked as one flat array, so that stores are whole and aligned.
#pragma once

#include "rows.h"
#include "silu.h"

namespace nd::ND_ISA {

template <class C>
struct Coefficients {
    Pack<C> centre, slope, shift, scale, weight, bias;
};

// Holds copies of the arguments, which the compiler would otherwise read again after every store.
template <class T, ChannelFormula Formula, class C = Compute<T>>
struct ChannelMap {
    static constexpr bool has_bias = Formula == ChannelFormula::silu_gradient;
    static constexpr bool has_weight = has_bias || Formula == ChannelFormula::weighted_gradient;
    static constexpr bool has_grad = has_weight || Formula == ChannelFormula::gradient;

    const ChannelMapArgs args;

    // Calls pack(coefficients) for each kind of coefficient that is in use.
    template <class MakePack>
    ND_INLINE Coefficients<C> gather(MakePack pack) const {
        const auto of = [&](const void* values) ND_INLINE_LAMBDA { return pack(static_cast<const C*>(values)); };
        return {of(args.centre), of(args.slope), of(args.shift), has_grad ? of(args.scale) : Pack<C>{},
                has_weight ? of(args.weight) : Pack<C>{}, has_bias ? of(args.bias) : Pack<C>{}};
    }

    // `Element` is T, or AnyOrder<T> if all lanes have the same coefficients.
    template <class Element, class Count>
    ND_INLINE void apply(Index i, Count count, const Coefficients<C>& with) const {
        const Element* x = static_cast<const Element*>(args.x) + i;
        prefetch(x, args.ahead);
        const Pack<C> d = load(x, count) - with.centre;
        Pack<C> result = multiply_add(d, with.slope, with.shift);
        if constexpr (Formula == ChannelFormula::silu) result = silu(result).value;
        if constexpr (has_grad) {
            const Element* grad = static_cast<const Element*>(args.grad) + i;
            if (args.grad != args.target) prefetch(grad, args.ahead);
            Pack<C> g = load(grad, count);
            if constexpr (has_bias) g = g * silu(multiply_add(d, with.scale * with.weight, with.bias)).slope;
            if constexpr (has_weight) g = g * with.weight;
            result = (result + g) * with.scale;
        }
        store_output(static_cast<Element*>(args.target) + i, result, count, args.stream);
    }
};

template <class T, ChannelFormula Formula, class C = Compute<T>>
ND_INLINE void map_planes_once(const ChannelMapArgs& args, Index first, Index end) {
    constexpr Index step = Pack<C>::size;
    const ChannelMap<T, Formula> map{args};
    const Index run = args.run, period = args.period;
    Index channel = first / run % period;
    for (Index i = first, boundary = (first / run + 1) * run; i < end; boundary += run) {
        const auto uniform = map.gather([=](const C* values) ND_INLINE_LAMBDA { return broadcast(values[channel]); });
        const Index stop = smaller(boundary, end);
        for (; i + step <= stop; i += step) map.template apply<AnyOrder<T>>(i, Whole{}, uniform);
        if (i < stop) {
            const auto straddling = map.gather([=](const C* values) ND_INLINE_LAMBDA {
                return splice(broadcast(values[channel]), broadcast(values[channel + 1]), stop - i);
            });
            if (i + step > end) return map.template apply<T>(i, end - i, straddling);
            map.template apply<T>(i, Whole{}, straddling);
            i += step;
        }
        if (++channel == period) channel = 0;
    }
}

template <class T, ChannelFormula Formula>
void map_planes(const ChannelMapArgs& args, Index first, Index end) {
    ChannelMapArgs own = args;
    for (Index row = 0; row < args.rows; ++row) {
        own.x = static_cast<const T*>(args.x) + row * args.stride;
        if (args.grad) own.grad = static_cast<const T*>(args.grad) + row * args.stride;
        own.target = static_cast<T*>(args.target) + row * args.stride;
        map_planes_once<T, Formula>(own, first, end);
    }
}

template <class T, ChannelFormula Formula, class C = Compute<T>>
void map_columns(const ChannelMapArgs& args, Index first, Index end) {
    const ChannelMap<T, Formula> map{args};
    const Index period = args.period;
    Index column = first % period;
    for_each_pack<C>(end - first, [&](Index i, auto count) ND_INLINE_LAMBDA {
        const auto with = map.gather([=](const C* values) ND_INLINE_LAMBDA { return load(values + column, Whole{}); });
        map.template apply<T>(first + i, count, with);
        column += Pack<C>::size;
        if (column >= period) column -= period;
    });
}

template <class T, ChannelFormula Formula>
void map_formula(const ChannelMapArgs& args, Index first, Index end) {
    if (args.paired) return map_columns<AnyOrder<T>, Formula>(args, first, end);
    (args.run == 1 ? map_columns<T, Formula> : map_planes<T, Formula>)(args, first, end);
}

inline void map_channels(const ChannelMapArgs& args, Index first, Index end) {
    with_type(args.dtype, [&](auto element) {
        using T = decltype(element);
        using F = ChannelFormula;
        switch (args.formula) {
            case F::affine: return map_formula<T, F::affine>(args, first, end);
            case F::silu: return map_formula<T, F::silu>(args, first, end);
            case F::gradient: return map_formula<T, F::gradient>(args, first, end);
            case F::weighted_gradient: return map_formula<T, F::weighted_gradient>(args, first, end);
            case F::silu_gradient:
                if constexpr (sizeof(T) == 2) map_formula<T, F::silu_gradient>(args, first, end);
        }
    });
    if (args.stream) finish_streaming();
}

}  // namespace nd::ND_ISA
