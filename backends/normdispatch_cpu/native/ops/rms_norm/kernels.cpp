// RMSNorm. With means taken along a row, and g = grad * scale:
//
//   r = 1 / sqrt(mean(h^2) + epsilon)      n = h * r      dx = r * (g - n * mean(g * n))
//
// With a gate, a tile's ungated result z stays in the cache in the compute dtype, and:
//
//   y = z * silu(gate)      dgate = grad * z * silu'(gate)      z's gradient = grad * silu(gate)
#include "kernels/row_backward.h"
#include "kernels/silu.h"
#include "table.h"

namespace nd::ND_ISA {
namespace {  // so that another op's kernels may use the same names

template <class C>
struct RmsNorm {
    using Value = C;
    static constexpr bool centred = false, rounds = true, usually_biased = false;

    C inverse_rms[kMaxTileRows];
    C projection[kMaxTileRows];  // mean(g * h)

    template <class Reader>
    ND_INLINE void measure(Index rows, Index width, double epsilon, Reader reader) {
        const auto sum_squares = [&](Index row) ND_INLINE_LAMBDA {
            const auto read_pack = reader(row);
            return sum_row<C>(width, [&](Index column, auto count, Pack<C> sum) ND_INLINE_LAMBDA {
                const Pack<C> h = read_pack(column, count);
                return multiply_add(h, h, sum);
            });
        };
        row_means(rows, width, inverse_rms, sum_squares,
                  [=](Short<C> mean) ND_INLINE_LAMBDA { return C(1) / square_root(mean + C(epsilon)); });
    }

    ND_INLINE void settle(const void*, Dtype, Index, Index, double) {}

    ND_INLINE C inverse(Index row) const { return inverse_rms[row]; }

    ND_INLINE auto normaliser(Index row) const {
        return [r = broadcast(inverse_rms[row])](Pack<C> h) ND_INLINE_LAMBDA { return h * r; };
    }

    template <class Reader>
    ND_INLINE void project(Index rows, Index width, Reader reader) {
        const auto sum_products = [&](Index row) ND_INLINE_LAMBDA {
            return sum_row<C>(width, [&](Index column, auto count, Pack<C> sum) ND_INLINE_LAMBDA {
                const auto [h, g] = reader(row, column, count);
                return multiply_add(g, h, sum);
            });
        };
        row_means(rows, width, projection, sum_products, [](Short<C> mean) ND_INLINE_LAMBDA { return mean; });
    }

    ND_INLINE auto differentiator(Index row) const {
        const Pack<C> r = broadcast(inverse_rms[row]), slope = broadcast(-projection[row] * inverse_rms[row]);
        return [=](Pack<C> n, Pack<C> g) ND_INLINE_LAMBDA { return multiply_add(n, slope, g) * r; };
    }
};

// Puts z in `target`, for the tile of `rows` rows that starts at element `offset`.
template <class C, class Args>
void find_ungated(const Args& args, Index offset, Index rows, C* target) {
    RowForwardArgs tile{};
    tile.x = static_cast<const char*>(args.x) + offset * size_of(args.x_dtype);
    tile.scale = args.scale;
    tile.bias = args.bias;
    tile.y = target;
    tile.x_dtype = tile.total_dtype = args.x_dtype;
    tile.y_dtype = compute_dtype(args.x_dtype);
    tile.round_to = args.round_to;
    tile.width = args.width;
    tile.tile_rows = rows;
    tile.epsilon = args.epsilon;
    forward_rows<RmsNorm<C>>(tile, 0, rows, nullptr);
}

template <class Gate, class Y, class C = Compute<Y>>
void gate_tile(const RowForwardArgs& args, Index offset, Index size, const C* z) {
    const bool stream = args.stream;
    const Gate* gate = static_cast<const Gate*>(args.gate) + offset;
    Y* y = static_cast<Y*>(args.y) + offset;
    for_each_pack<C>(size, [&](Index i, auto count) ND_INLINE_LAMBDA {
        prefetch(gate + i, size);
        store_output(y + i, load(z + i, count) * silu(load(gate + i, count)).value, count, stream);
    });
}

template <class C>
void gated_forward(const RowForwardArgs& args, Index first_row, Index end_row, void* scratch) {
    const auto apply_gate = with_type<C>(args.gate_dtype, [&](auto gate) {
        return with_type<C>(args.y_dtype, [](auto y) { return &gate_tile<decltype(gate), decltype(y)>; });
    });
    C* z = static_cast<C*>(scratch);
    for (Index row = first_row; row < end_row; row += args.tile_rows) {
        const Index rows = smaller(args.tile_rows, end_row - row);
        find_ungated(args, row * args.width, rows, z);
        apply_gate(args, row * args.width, rows * args.width, z);
    }
    if (args.stream) finish_streaming();
}

// Writes dgate if it is wanted, and replaces z with its gradient.
template <class Gate, class G, class C = Compute<G>>
void differentiate_gate(const RowBackwardArgs& args, Index offset, Index size, C* z) {
    const bool stream = args.stream;
    const Gate* gate = static_cast<const Gate*>(args.gate) + offset;
    const G* grad = static_cast<const G*>(args.grad) + offset;
    Gate* dgate = static_cast<Gate*>(args.dgate);
    for_each_pack<C>(size, [&](Index i, auto count) ND_INLINE_LAMBDA {
        prefetch(gate + i, size);
        prefetch(grad + i, size);
        const auto [value, slope] = silu(load(gate + i, count));
        const Pack<C> g = load(grad + i, count);
        if (dgate) store_output(dgate + offset + i, g * load(z + i, count) * slope, count, stream);
        store(z + i, g * value, count);
    });
}

template <class C>
void gated_backward(const RowBackwardArgs& args, Index first_row, Index end_row, ColumnSums dweight, ColumnSums dbias,
                    void* scratch) {
    const auto through_gate = with_type<C>(args.gate_dtype, [&](auto gate) {
        return with_type<C>(args.grad_dtype, [](auto g) { return &differentiate_gate<decltype(gate), decltype(g)>; });
    });
    C* z = static_cast<C*>(scratch);
    const auto grad_of = [&](Index row, Index rows) {
        if (args.dgate) find_ungated(args, row * args.width, rows, z);
        through_gate(args, row * args.width, rows * args.width, z);
        return z;
    };
    backward_rows<RmsNorm<C>>(args, first_row, end_row, dweight, dbias, compute_dtype(args.x_dtype), grad_of);
}

void forward(const RowForwardArgs& args, Index first_row, Index end_row, void* scratch) {
    const auto gated = args.x_dtype == Dtype::float64 ? gated_forward<double> : gated_forward<float>;
    (args.gate ? gated : row_forward<RmsNorm>)(args, first_row, end_row, scratch);
}

void backward(const RowBackwardArgs& args, Index first_row, Index end_row, ColumnSums dweight, ColumnSums dbias,
              void* scratch) {
    const auto gated = args.x_dtype == Dtype::float64 ? gated_backward<double> : gated_backward<float>;
    (args.gate ? gated : row_backward<RmsNorm>)(args, first_row, end_row, dweight, dbias, scratch);
}

}  // namespace

const RowKernels rms_norm_kernels = {forward, backward};

}  // namespace nd::ND_ISA
