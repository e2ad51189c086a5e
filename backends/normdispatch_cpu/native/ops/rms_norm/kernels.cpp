// RMSNorm. With h = x, or the rounded x + residual, and means taken along a row:
//
//   r = 1 / sqrt(mean(h^2) + epsilon)      n = h * r      y = round(n) * scale + bias
//   dx = r * (grad * scale - n * mean(grad * scale * n)) + total_grad
//   dweight = sum over rows of grad * round(n)            dbias = sum over rows of grad
//
// Rows go in tiles that fit the cache. One stage finds a tile's statistics; the next writes its
// results and meanwhile fetches or measures the following tile, so that memory is read and written at once.
#include "kernels/parameters.h"
#include "table.h"

namespace nd::ND_ISA {
namespace {  // so that another op's kernels may use the same names

// The r of each row of a tile, where reader(row)(column, count) gives h.
template <class C, class Reader>
ND_INLINE void find_inverse_rms(Index rows, Index width, double epsilon, C (&results)[kMaxTileRows], Reader reader) {
    const auto sum_squares = [&](Index row) ND_INLINE_LAMBDA {
        const auto read_pack = reader(row);
        return sum_row<C>(width, [&](Index column, auto count, Pack<C> sum) ND_INLINE_LAMBDA {
            const Pack<C> h = read_pack(column, count);
            return multiply_add(h, h, sum);
        });
    };
    row_means(rows, width, results, sum_squares,
              [=](Short<C> mean) ND_INLINE_LAMBDA { return C(1) / square_root(mean + C(epsilon)); });
}

template <class H, class C = Compute<H>>
__attribute__((noinline)) void measure_rows(const H* h, Index rows, Index width, double epsilon,
                                            C (&results)[kMaxTileRows]) {
    find_inverse_rms(rows, width, epsilon, results, [=](Index row) ND_INLINE_LAMBDA {
        return [=](Index column, auto count) ND_INLINE_LAMBDA { return load(h + row * width + column, count); };
    });
}

template <class C>
struct ForwardTile {
    Index first_row, rows;
    void* h;
    const void* upcoming;  // this tile in an input of h's dtype
    C inverse_rms[kMaxTileRows];
};

template <class H, class C = Compute<H>>
void measure_tile(const RmsNormForwardArgs& args, ForwardTile<C>& tile) {
    measure_rows(static_cast<const AnyOrder<H>*>(tile.h), tile.rows, args.width, args.epsilon, tile.inverse_rms);
}

template <class X, class R, class C = Compute<X>>
void add_and_measure_tile(const RmsNormForwardArgs& args, ForwardTile<C>& tile) {
    using H = std::conditional_t<std::is_same_v<X, R>, X, float>;
    const Index width = args.width, offset = tile.first_row * width;
    const bool stream = args.stream;
    const X* x = static_cast<const X*>(args.x) + offset;
    const R* residual = static_cast<const R*>(args.residual) + offset;
    H* total = static_cast<H*>(args.total) + offset;
    H* h = static_cast<H*>(tile.h);
    find_inverse_rms(tile.rows, width, args.epsilon, tile.inverse_rms, [=](Index row) ND_INLINE_LAMBDA {
        return [=](Index column, auto count) ND_INLINE_LAMBDA {
            const Index i = row * width + column;
            store(h + i, load(x + i, count) + load(residual + i, count), count);
            if (stream) stream_copy(total + i, h + i, count);
            return load(h + i, count);
        };
    });
}

template <class H, class Y, class Rounding, class C = Compute<H>>
void normalise_tile(const RmsNormForwardArgs& args, ForwardTile<C>& tile) {
    const Index width = args.width, tile_size = tile.rows * width;
    const C* scale = static_cast<const C*>(args.scale);
    const H* h = static_cast<const H*>(tile.h);
    const H* upcoming = static_cast<const H*>(tile.upcoming);
    Y* y = static_cast<Y*>(args.y) + tile.first_row * width;
    const auto write_rows = [&](const C* bias, bool stream) ND_INLINE_LAMBDA {
        for (Index row = 0; row < tile.rows; ++row, h += width, upcoming += width, y += width) {
            const auto r = broadcast(tile.inverse_rms[row]);
            for_each_pack<C>(width, [&](Index i, auto count) ND_INLINE_LAMBDA {
                prefetch(upcoming + i, tile_size);
                const auto n = round_normalised(load(h + i, count) * r, Rounding{});
                const auto factor = load(scale + i, count);
                store(y + i, bias ? multiply_add(n, factor, load(bias + i, count)) : n * factor, count, stream);
            });
        }
    };
    // The usual cases get loops without branches.
    if (args.bias) return write_rows(static_cast<const C*>(args.bias), args.stream);
    if (args.stream) return write_rows(nullptr, true);
    write_rows(nullptr, false);
}

// Writes a tile and measures the next one, of as many rows, in a single loop that runs like a copy.
// It gives the same bits as the two stages, and is built only for plain calls.
template <class H, class Rounding, bool Stream, class C = Compute<H>>
void normalise_and_measure_next(const RmsNormForwardArgs& args, ForwardTile<C>& tile) {
    constexpr Index prefetch_distance = 1024 / sizeof(H);
    const Index width = args.width;
    const C* scale = static_cast<const C*>(args.scale);
    const H* h = static_cast<const H*>(tile.h);
    const H* next = h + tile.rows * width;
    H* y = static_cast<H*>(args.y) + tile.first_row * width;
    find_inverse_rms(tile.rows, width, args.epsilon, tile.inverse_rms, [=, &tile](Index row) ND_INLINE_LAMBDA {
        return [=, r = broadcast(tile.inverse_rms[row])](Index column, auto count) ND_INLINE_LAMBDA {
            const Index i = row * width + column;
            prefetch(next + i, prefetch_distance);
            const auto upcoming = load(next + i, count);
            const auto n = round_normalised(load(h + i, count) * r, Rounding{});
            store(y + i, n * load(scale + column, count), count, Stream);
            return upcoming;
        };
    });
}

template <class C>
using ForwardStage = void (*)(const RmsNormForwardArgs&, ForwardTile<C>&);

// Null if the call is not a plain one.
template <class C>
ForwardStage<C> fused_stage(const RmsNormForwardArgs& args) {
    if (args.residual || args.bias || args.y_dtype != args.x_dtype) return nullptr;
    if (args.x_dtype == Dtype::bfloat16 && !args.paired) return nullptr;
    return with_type<C>(args.x_dtype, [&](auto x) -> ForwardStage<C> {
        using X = decltype(x);
        using H = AnyOrder<X>;
        if (args.round_to == args.x_dtype) {
            return args.stream ? normalise_and_measure_next<H, X, true> : normalise_and_measure_next<H, X, false>;
        }
        if (args.round_to != compute_dtype(args.x_dtype)) return nullptr;
        return args.stream ? normalise_and_measure_next<H, C, true> : normalise_and_measure_next<H, C, false>;
    });
}

// Tensors of one dtype can be added in any lane order.
template <class X, class R>
constexpr auto add_stage() {
    if constexpr (std::is_same_v<X, R>) {
        return &add_and_measure_tile<AnyOrder<X>, AnyOrder<X>>;
    } else {
        return &add_and_measure_tile<X, R>;
    }
}

template <class C>
void forward_rows(const RmsNormForwardArgs& args, Index first_row, Index end_row, void* scratch) {
    const auto measure = with_type<C>(args.x_dtype, [&](auto x) {
        using X = decltype(x);
        if (!args.residual) return &measure_tile<X>;
        return with_type<C>(args.residual_dtype, [](auto r) { return add_stage<X, decltype(r)>(); });
    });
    const auto normalise = with_type<C>(args.round_to, [&](auto rounding) {
        using Rounding = decltype(rounding);
        if constexpr (std::is_same_v<C, float>) {
            if (args.paired) return &normalise_tile<PairedBFloat16, PairedBFloat16, Rounding>;
        }
        return with_type<C>(args.total_dtype, [&](auto h) {
            using H = decltype(h);
            return with_type<C>(args.y_dtype, [](auto y) { return &normalise_tile<H, decltype(y), Rounding>; });
        });
    });
    const void* h = args.residual ? args.total : args.x;
    const void* upcoming = args.x_dtype == args.total_dtype ? args.x
                           : args.residual_dtype == args.total_dtype ? args.residual
                                                                     : args.total;
    const Index row_bytes = args.width * size_of(args.total_dtype);
    const ForwardStage<C> fused = fused_stage<C>(args);
    ForwardTile<C> tile;
    bool measured = false;
    for (tile.first_row = first_row; tile.first_row < end_row; tile.first_row += tile.rows) {
        tile.rows = smaller(args.tile_rows, end_row - tile.first_row);
        const Index offset = tile.first_row * row_bytes;
        // A streamed total is not in the cache, so the second stage reads a copy.
        tile.h = args.residual && args.stream ? scratch : static_cast<char*>(const_cast<void*>(h)) + offset;
        tile.upcoming = static_cast<const char*>(upcoming) + offset;
        if (!measured) measure(args, tile);
        measured = fused && tile.first_row + 2 * tile.rows <= end_row;
        (measured ? fused : normalise)(args, tile);
    }
}

inline void rms_norm_forward(const RmsNormForwardArgs& args, Index first_row, Index end_row, void* scratch) {
    (args.x_dtype == Dtype::float64 ? forward_rows<double> : forward_rows<float>)(args, first_row, end_row, scratch);
    if (args.stream) finish_streaming();
}

template <class C>
struct BackwardTile {
    Index first_row, rows;
    C* dweight;
    C* dbias;
    C inverse_rms[kMaxTileRows];
    C projection[kMaxTileRows];  // mean(grad * scale * h); found only for dx
};

template <class H, class G, class C = Compute<H>>
void project_tile(const RmsNormBackwardArgs& args, BackwardTile<C>& tile) {
    const Index width = args.width, offset = tile.first_row * width;
    const C* scale = static_cast<const C*>(args.scale);
    const H* h = static_cast<const H*>(args.x) + offset;
    const G* grad = static_cast<const G*>(args.grad) + offset;
    measure_rows(static_cast<const AnyOrder<H>*>(args.x) + offset, tile.rows, width, args.epsilon, tile.inverse_rms);
    if (!args.dx) return;
    const auto sum_products = [=](Index row) ND_INLINE_LAMBDA {
        return sum_row<C>(width, [&](Index column, auto count, Pack<C> sum) ND_INLINE_LAMBDA {
            const Index i = row * width + column;
            return multiply_add(load(grad + i, count) * load(scale + column, count), load(h + i, count), sum);
        });
    };
    row_means(tile.rows, width, tile.projection, sum_products, [](Short<C> mean) ND_INLINE_LAMBDA { return mean; });
}

template <class H, class G, class Rounding, class C = Compute<H>>
void differentiate_tile(const RmsNormBackwardArgs& args, BackwardTile<C>& tile) {
    const Index width = args.width, tile_size = tile.rows * width;
    const bool stream = args.stream;
    const C* scale = static_cast<const C*>(args.scale);
    const H* h = static_cast<const H*>(args.x);
    const G* grad = static_cast<const G*>(args.grad);
    const H* total_grad = static_cast<const H*>(args.total_grad);
    H* dx = static_cast<H*>(args.dx);
    C *dweight = tile.dweight, *dbias = tile.dbias;
    for (Index row = 0; row < tile.rows; ++row) {
        const Index offset = (tile.first_row + row) * width;
        const auto r = broadcast(tile.inverse_rms[row]);
        const auto minus_projection = broadcast(dx ? -tile.projection[row] * tile.inverse_rms[row] : 0);
        for_each_pack<C>(width, [&](Index column, auto count) ND_INLINE_LAMBDA {
            const Index i = offset + column;
            prefetch(h + i, tile_size);
            prefetch(grad + i, tile_size);
            const auto n = load(h + i, count) * r;
            const auto g = load(grad + i, count);
            if (dx) {
                auto result = multiply_add(n, minus_projection, g * load(scale + column, count)) * r;
                if (total_grad) result = result + load(total_grad + i, count);
                store(dx + i, result, count, stream);
            }
            if (dweight) {
                const auto rounded = round_normalised(n, Rounding{});
                store(dweight + column, multiply_add(g, rounded, load(dweight + column, count)), count);
            }
            if (dbias) store(dbias + column, g + load(dbias + column, count), count);
        });
    }
}

template <class C>
void backward_rows(const RmsNormBackwardArgs& args, Index first_row, Index end_row, ColumnSums dweight,
                   ColumnSums dbias) {
    constexpr Index rows_per_flush = 64;
    const auto project = with_type<C>(args.x_dtype, [&](auto h) {
        return with_type<C>(args.grad_dtype, [](auto g) { return &project_tile<decltype(h), decltype(g)>; });
    });
    const auto differentiate = with_type<C>(args.x_dtype, [&](auto h) {
        return with_type<C>(args.grad_dtype, [&](auto g) {
            return with_type<C>(args.round_to,
                                [](auto n) { return &differentiate_tile<decltype(h), decltype(g), decltype(n)>; });
        });
    });
    BackwardTile<C> tile;
    tile.dweight = static_cast<C*>(dweight.recent);
    tile.dbias = static_cast<C*>(dbias.recent);
    for (tile.first_row = first_row; tile.first_row < end_row;) {
        const Index flush_row = smaller(tile.first_row + rows_per_flush, end_row);
        for (; tile.first_row < flush_row; tile.first_row += tile.rows) {
            tile.rows = smaller(args.tile_rows, flush_row - tile.first_row);
            project(args, tile);
            differentiate(args, tile);
        }
        flush<C>(dweight, args.width);
        flush<C>(dbias, args.width);
    }
}

inline void rms_norm_backward(const RmsNormBackwardArgs& args, Index first_row, Index end_row, ColumnSums dweight,
                              ColumnSums dbias) {
    clear(dweight, args.width, compute_dtype(args.x_dtype));
    clear(dbias, args.width, compute_dtype(args.x_dtype));
    const auto run = args.x_dtype == Dtype::float64 ? backward_rows<double> : backward_rows<float>;
    run(args, first_row, end_row, dweight, dbias);
    if (args.stream) finish_streaming();
}

}  // namespace

const RmsNormKernels rms_norm_kernels = {rms_norm_forward, rms_norm_backward};

}  // namespace nd::ND_ISA
