// The forward pass of RMSNorm and LayerNorm. With h = x, or the rounded x + residual, and n the normalised h:
//
//   y = round(n) * scale + bias
//
// Rows go in tiles that fit the cache. One stage finds a tile's statistics; the next writes its
// results and meanwhile fetches or measures the following tile, so that memory is read and written at once.
//
// The ops differ only in the class `Norm`, which holds the statistics of a tile:
//
//   Value                                    the compute type
//   centred                                  whether the mean is subtracted
//   rounds                                   whether n may be rounded to `round_to`
//   usually_biased                           whether a plain call has a bias
//   measure(rows, width, epsilon, reader)    one pass, in which reader(row)(column, count) gives h in any lane order
//   settle(h, dtype, rows, width, epsilon)   follows `measure`, and may read the tile again
//   inverse(row)                             1 / sqrt(variance + epsilon), once settled
//   normaliser(row)                          a function from h to n
#pragma once

#include "../row_kernels.h"
#include "extreme_rows.h"
#include "rows.h"

namespace nd::ND_ISA {

// Calls visit(T{}) with the type that n is rounded to.
template <class Norm, class Visit>
ND_INLINE auto with_rounding([[maybe_unused]] Dtype round_to, Visit visit) {
    if constexpr (Norm::rounds) {
        return with_type<typename Norm::Value>(round_to, visit);
    } else {
        return visit(typename Norm::Value{});
    }
}

template <class Norm, class H>
__attribute__((noinline)) void measure_rows(const H* h, Index rows, Index width, double epsilon, Norm& norm) {
    norm.measure(rows, width, epsilon, [=](Index row) ND_INLINE_LAMBDA {
        return [=](Index column, auto count) ND_INLINE_LAMBDA { return load(h + row * width + column, count); };
    });
}

template <class Norm>
struct ForwardTile {
    Index first_row, rows;
    void* h;
    const void* upcoming;  // this tile in an input of h's dtype
    Norm norm;
};

template <class Norm, class H>
void measure_tile(const RowForwardArgs& args, ForwardTile<Norm>& tile) {
    measure_rows(static_cast<const AnyOrder<H>*>(tile.h), tile.rows, args.width, args.epsilon, tile.norm);
}

template <class Norm, class X, class R>
void add_and_measure_tile(const RowForwardArgs& args, ForwardTile<Norm>& tile) {
    using H = std::conditional_t<std::is_same_v<X, R>, X, float>;
    const Index width = args.width, offset = tile.first_row * width;
    const bool stream = args.stream;
    const X* x = static_cast<const X*>(args.x) + offset;
    const R* residual = static_cast<const R*>(args.residual) + offset;
    H* total = static_cast<H*>(args.total) + offset;
    H* h = static_cast<H*>(tile.h);
    tile.norm.measure(tile.rows, width, args.epsilon, [=](Index row) ND_INLINE_LAMBDA {
        return [=](Index column, auto count) ND_INLINE_LAMBDA {
            const Index i = row * width + column;
            store(h + i, load(x + i, count) + load(residual + i, count), count);
            stream ? stream_copy(total + i, h + i, count) : prefetch_soon(total + i);
            return load(h + i, count);
        };
    });
}

template <class Norm, class H, class Y, class Rounding, class C = Compute<H>>
void normalise_tile(const RowForwardArgs& args, ForwardTile<Norm>& tile) {
    const Index width = args.width, tile_size = tile.rows * width;
    const C* scale = static_cast<const C*>(args.scale);
    const H* h = static_cast<const H*>(tile.h);
    const H* upcoming = static_cast<const H*>(tile.upcoming);
    Y* y = static_cast<Y*>(args.y) + tile.first_row * width;
    const auto write_rows = [&](const C* bias, bool stream) ND_INLINE_LAMBDA {
        for (Index row = 0; row < tile.rows; ++row, h += width, upcoming += width, y += width) {
            const auto normalised = tile.norm.normaliser(row);
            for_each_pack<C>(width, [&](Index i, auto count) ND_INLINE_LAMBDA {
                prefetch(upcoming + i, tile_size);
                const auto n = round_normalised(normalised(load(h + i, count)), Rounding{});
                const auto factor = load(scale + i, count);
                store_output(y + i, bias ? multiply_add(n, factor, load(bias + i, count)) : n * factor, count, stream);
            });
        }
    };
    // The usual cases get loops without branches.
    const C* bias = static_cast<const C*>(args.bias);
    if (bool(bias) != Norm::usually_biased) return write_rows(bias, args.stream);
    if (args.stream) return write_rows(bias, true);
    write_rows(bias, false);
}

// Writes a tile and measures the next one, of as many rows, in a single loop that runs like a copy.
// It gives the same bits as the two stages, and is built only for plain calls.
template <class Norm, class H, class Rounding, bool Stream, class C = Compute<H>>
void normalise_and_measure_next(const RowForwardArgs& args, ForwardTile<Norm>& tile) {
    // Ordinary stores crowd the first-level cache, so their loop fetches into the second. On an AMD Zen 4 that saves
    // a quarter of the time on 8 MiB of bfloat16.
    constexpr Index far = 4 * kPrefetchBytes / sizeof(H);
    const Index width = args.width;
    const C* scale = static_cast<const C*>(args.scale);
    const C* bias = static_cast<const C*>(args.bias);
    const H* h = static_cast<const H*>(tile.h);
    const H* next = h + tile.rows * width;
    H* y = static_cast<H*>(args.y) + tile.first_row * width;
    tile.norm.measure(tile.rows, width, args.epsilon, [=, &tile](Index row) ND_INLINE_LAMBDA {
        return [=, normalised = tile.norm.normaliser(row)](Index column, auto count) ND_INLINE_LAMBDA {
            const Index i = row * width + column;
            if constexpr (Stream) {
                prefetch_soon(next + i);
            } else {
                prefetch(next + i, far);
                prefetch(y + i, far);
            }
            const auto upcoming = load(next + i, count);
            const auto n = round_normalised(normalised(load(h + i, count)), Rounding{});
            const auto factor = load(scale + column, count);
            const auto result = Norm::usually_biased ? multiply_add(n, factor, load(bias + column, count)) : n * factor;
            store(y + i, result, count, Stream);
            return upcoming;
        };
    });
}

template <class Norm>
using ForwardStage = void (*)(const RowForwardArgs&, ForwardTile<Norm>&);

// Null if the call is not a plain one.
template <class Norm, class C = typename Norm::Value>
ForwardStage<Norm> fused_stage(const RowForwardArgs& args) {
    if (args.residual || bool(args.bias) != Norm::usually_biased || args.y_dtype != args.x_dtype) return nullptr;
    if (args.x_dtype == Dtype::bfloat16 && !args.paired) return nullptr;
    return with_type<C>(args.x_dtype, [&](auto x) -> ForwardStage<Norm> {
        using H = AnyOrder<decltype(x)>;
        const auto stage = [&](auto rounding) {
            using Rounding = decltype(rounding);
            return args.stream ? normalise_and_measure_next<Norm, H, Rounding, true>
                               : normalise_and_measure_next<Norm, H, Rounding, false>;
        };
        if (args.round_to == compute_dtype(args.x_dtype)) return stage(C{});
        if constexpr (Norm::rounds) {
            if (args.round_to == args.x_dtype) return stage(x);
        }
        return nullptr;
    });
}

// Tensors of one dtype can be added in any lane order.
template <class Norm, class X, class R>
constexpr auto add_stage() {
    if constexpr (std::is_same_v<X, R>) {
        return &add_and_measure_tile<Norm, AnyOrder<X>, AnyOrder<X>>;
    } else {
        return &add_and_measure_tile<Norm, X, R>;
    }
}

// Replaces what the usual stages wrote for the tile's extreme rows.
template <class Norm>
__attribute__((noinline, cold)) void normalise_again(const RowForwardArgs& args, const ForwardTile<Norm>& tile,
                                                     unsigned extreme) {
    if (args.stream) finish_streaming();
    for (Index row = 0; row < tile.rows; ++row) {
        if (!(extreme >> row & 1)) continue;
        const ExtremeRow<typename Norm::Value, Norm::centred> slow(tile.h, args.total_dtype, row * args.width,
                                                                   args.width, args.epsilon);
        slow.forward(args, tile.first_row + row);
    }
}

template <class Norm, class C = typename Norm::Value>
void forward_rows(const RowForwardArgs& args, Index first_row, Index end_row, void* scratch) {
    const auto measure = with_type<C>(args.x_dtype, [&](auto x) {
        using X = decltype(x);
        if (!args.residual) return &measure_tile<Norm, X>;
        return with_type<C>(args.residual_dtype, [](auto r) { return add_stage<Norm, X, decltype(r)>(); });
    });
    const auto normalise = with_rounding<Norm>(args.round_to, [&](auto rounding) {
        using Rounding = decltype(rounding);
        if constexpr (std::is_same_v<C, float>) {
            if (args.paired) return &normalise_tile<Norm, PairedBFloat16, PairedBFloat16, Rounding>;
        }
        return with_type<C>(args.total_dtype, [&](auto h) {
            using H = decltype(h);
            return with_type<C>(args.y_dtype, [](auto y) { return &normalise_tile<Norm, H, decltype(y), Rounding>; });
        });
    });
    const void* h = args.residual ? args.total : args.x;
    const void* upcoming = args.x_dtype == args.total_dtype ? args.x
                           : args.residual_dtype == args.total_dtype ? args.residual
                                                                     : args.total;
    const Index row_bytes = args.width * size_of(args.total_dtype);
    const ForwardStage<Norm> fused = fused_stage<Norm>(args);
    ForwardTile<Norm> tile;
    bool measured = false;
    for (tile.first_row = first_row; tile.first_row < end_row; tile.first_row += tile.rows) {
        tile.rows = smaller(args.tile_rows, end_row - tile.first_row);
        const Index offset = tile.first_row * row_bytes;
        // A streamed total is not in the cache, so the second stage reads a copy.
        tile.h = args.residual && args.stream ? scratch : static_cast<char*>(const_cast<void*>(h)) + offset;
        tile.upcoming = static_cast<const char*>(upcoming) + offset;
        if (!measured) measure(args, tile);
        tile.norm.settle(tile.h, args.total_dtype, tile.rows, args.width, args.epsilon);
        if constexpr (Norm::centred) {
            for (Index row = 0; args.means && row < tile.rows; ++row) {
                args.means[tile.first_row + row] = tile.norm.centre[row] + tile.norm.mean[row];
                args.variances[tile.first_row + row] = tile.norm.variance(row);
            }
        }
        measured = fused && tile.first_row + 2 * tile.rows <= end_row;
        const unsigned extreme = extreme_rows(tile.norm, tile.rows);
        (measured ? fused : normalise)(args, tile);
        if (extreme) normalise_again(args, tile, extreme);
    }
}

template <template <class> class Norm>
void row_forward(const RowForwardArgs& args, Index first_row, Index end_row, void* scratch) {
    const auto run = args.x_dtype == Dtype::float64 ? forward_rows<Norm<double>> : forward_rows<Norm<float>>;
    run(args, first_row, end_row, scratch);
    if (args.stream) finish_streaming();
}

}  // namespace nd::ND_ISA
