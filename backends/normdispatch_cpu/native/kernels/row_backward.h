// The backward pass of RMSNorm and LayerNorm, which finds each tile's statistics again. With g = grad * scale:
//
//   dx = (the op's function of n and g) + total_grad
//   dweight = sum over rows of grad * round(n)            dbias = sum over rows of grad
//
// Besides what row_forward.h lists, `Norm` has:
//
//   project(rows, width, reader)    finds the means that dx needs; reader(row, column, count) gives both h and g
//   differentiator(row)             that function of n and g
#pragma once

#include "parameters.h"
#include "row_forward.h"

namespace nd::ND_ISA {

template <class Norm>
struct BackwardTile {
    Index first_row, rows;
    const void* grad;
    typename Norm::Value *dweight, *dbias;
    unsigned extreme;  // the rows that are left to `differentiate_extreme_rows`
    Norm norm;
};

template <class Norm, class H, class G, class C = Compute<H>>
void project_tile(const RowBackwardArgs& args, BackwardTile<Norm>& tile) {
    const Index width = args.width, offset = tile.first_row * width;
    const C* scale = static_cast<const C*>(args.scale);
    const H* h = static_cast<const H*>(args.x) + offset;
    const G* grad = static_cast<const G*>(tile.grad);
    measure_rows(static_cast<const AnyOrder<H>*>(args.x) + offset, tile.rows, width, args.epsilon, tile.norm);
    tile.norm.settle(h, args.x_dtype, tile.rows, width, args.epsilon);
    tile.extreme = extreme_rows(tile.norm, tile.rows);
    if (!args.dx) return;
    tile.norm.project(tile.rows, width, [=](Index row, Index column, auto count) ND_INLINE_LAMBDA {
        const Index i = row * width + column;
        return Both<Pack<C>>{load(h + i, count), load(grad + i, count) * load(scale + column, count)};
    });
}

template <class Norm, class H, class G, class Rounding, class C = Compute<H>>
void differentiate_tile(const RowBackwardArgs& args, BackwardTile<Norm>& tile) {
    const Index width = args.width, tile_size = tile.rows * width;
    const bool stream = args.stream;
    const C* scale = static_cast<const C*>(args.scale);
    const H* h = static_cast<const H*>(args.x);
    const G* grad = static_cast<const G*>(tile.grad);
    const H* total_grad = static_cast<const H*>(args.total_grad);
    H* dx = static_cast<H*>(args.dx);
    C *dweight = tile.dweight, *dbias = tile.dbias;
    for (Index row = 0; row < tile.rows; ++row, grad += width) {
        if (__builtin_expect(tile.extreme >> row & 1, false)) continue;
        const Index offset = (tile.first_row + row) * width;
        const auto normalised = tile.norm.normaliser(row);
        const auto differentiated = tile.norm.differentiator(row);
        for_each_pack<C>(width, [&](Index column, auto count) ND_INLINE_LAMBDA {
            const Index i = offset + column;
            prefetch(h + i, tile_size);
            prefetch(grad + column, tile_size);
            const auto n = normalised(load(h + i, count));
            const auto g = load(grad + column, count);
            if (dx) {
                auto result = differentiated(n, g * load(scale + column, count));
                if (total_grad) result = result + load(total_grad + i, count);
                store_output(dx + i, result, count, stream);
            }
            if (dweight) {
                const auto rounded = round_normalised(n, Rounding{});
                store(dweight + column, multiply_add(g, rounded, load(dweight + column, count)), count);
            }
            if (dbias) store(dbias + column, g + load(dbias + column, count), count);
        });
    }
}

template <class Norm>
__attribute__((noinline, cold)) void differentiate_extreme_rows(const RowBackwardArgs& args,
                                                                const BackwardTile<Norm>& tile, Dtype grad_dtype) {
    for (Index row = 0; row < tile.rows; ++row) {
        if (!(tile.extreme >> row & 1)) continue;
        const ExtremeRow<typename Norm::Value, Norm::centred> slow(
            args.x, args.x_dtype, (tile.first_row + row) * args.width, args.width, args.epsilon);
        const char* grad = static_cast<const char*>(tile.grad) + row * args.width * size_of(grad_dtype);
        slow.backward(args, grad, grad_dtype, tile.dweight, tile.dbias);
    }
}

// grad_of(first_row, rows) gives the address of a tile's gradient, which has `grad_dtype`.
template <class Norm, class GradOf, class C = typename Norm::Value>
void backward_rows(const RowBackwardArgs& args, Index first_row, Index end_row, ColumnSums dweight, ColumnSums dbias,
                   Dtype grad_dtype, GradOf grad_of) {
    constexpr Index rows_per_flush = 64;
    const auto project = with_type<C>(args.x_dtype, [&](auto h) {
        return with_type<C>(grad_dtype, [](auto g) { return &project_tile<Norm, decltype(h), decltype(g)>; });
    });
    const auto differentiate = with_type<C>(args.x_dtype, [&](auto h) {
        return with_type<C>(grad_dtype, [&](auto g) {
            return with_rounding<Norm>(
                args.round_to, [](auto n) { return &differentiate_tile<Norm, decltype(h), decltype(g), decltype(n)>; });
        });
    });
    clear(dweight, args.width, compute_dtype(args.x_dtype));
    clear(dbias, args.width, compute_dtype(args.x_dtype));
    BackwardTile<Norm> tile{};  // `differentiator` reads the projections even when there is no dx
    tile.dweight = static_cast<C*>(dweight.recent);
    tile.dbias = static_cast<C*>(dbias.recent);
    for (tile.first_row = first_row; tile.first_row < end_row;) {
        const Index flush_row = smaller(tile.first_row + rows_per_flush, end_row);
        for (; tile.first_row < flush_row; tile.first_row += tile.rows) {
            tile.rows = smaller(args.tile_rows, flush_row - tile.first_row);
            tile.grad = grad_of(tile.first_row, tile.rows);
            project(args, tile);
            differentiate(args, tile);
            if (tile.extreme) differentiate_extreme_rows(args, tile, grad_dtype);
        }
        flush<C>(dweight, args.width);
        flush<C>(dbias, args.width);
    }
    if (args.stream) finish_streaming();
}

template <template <class> class Norm>
void row_backward(const RowBackwardArgs& args, Index first_row, Index end_row, ColumnSums dweight, ColumnSums dbias,
                  void* /*scratch*/) {
    const Index row_bytes = args.width * size_of(args.grad_dtype);
    const auto grad_of = [&](Index row, Index) { return static_cast<const char*>(args.grad) + row * row_bytes; };
    if (args.x_dtype == Dtype::float64) {
        backward_rows<Norm<double>>(args, first_row, end_row, dweight, dbias, args.grad_dtype, grad_of);
    } else {
        backward_rows<Norm<float>>(args, first_row, end_row, dweight, dbias, args.grad_dtype, grad_of);
    }
}

}  // namespace nd::ND_ISA
