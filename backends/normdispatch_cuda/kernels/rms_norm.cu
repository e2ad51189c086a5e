// y = round_to(h * inverse) * (weight + offset) + bias, where h = x + residual and inverse = rsqrt(mean(h^2) + epsilon).
#include "rows.cuh"

struct RmsNormForward {
    enum { kX, kResidual, kWeight, kBias, kY, kTotal, kCount };
    Operands<kCount> tensors;
    Index rows, width, round_to;
    double epsilon, weight_offset, inverse_width;
};

struct RmsNormBackward {
    // `partials` is float32 [blocks, width]: each block's share of the weight's gradient.
    enum { kGrad, kH, kWeight, kTotalGrad, kDx, kPartials, kCount };
    Operands<kCount> tensors;
    Index rows, width, round_to;
    double epsilon, weight_offset, inverse_width;
};

template <int N>
DEVICE Floats<N> load_factor(Operand weight, float offset, Index column, int count) {
    Floats<N> factor = {};
    if (weight.data) factor = load<N>(weight, column, count);
    else offset = 1;
    UNROLLED for (int i = 0; i < N; ++i) factor[i] += offset;
    return factor;
}

template <int N>
DEVICE float dot(const Floats<N>& a, const Floats<N>& b) {
    float sum = 0;
    UNROLLED for (int i = 0; i < N; ++i) sum += a[i] * b[i];
    return sum;
}

template <int N>
DEVICE Floats<N> times(Floats<N> values, float factor) {
    UNROLLED for (int i = 0; i < N; ++i) values[i] *= factor;
    return values;
}

template <Dtype D>
DEVICE Chunk add_chunks(const Chunk& first, const Chunk& second) {
    auto sum = unpack<D>(first);
    const auto addend = unpack<D>(second);
    UNROLLED for (int i = 0; i < kPerChunk<D>; ++i) sum[i] += addend[i];
    return pack<D>(sum);
}

template <int N>
DEVICE void write_normalised(const RmsNormForward& p, const Row<N>& row, Index column, const Floats<N>& normalised) {
    const int count = row.count(column);
    if (count == 0) return;
    Floats<N> y = rounded(normalised, int(p.round_to)), bias = {};
    const Floats<N> factor = load_factor<N>(p.tensors[p.kWeight], float(p.weight_offset), column, count);
    if (p.tensors[p.kBias].data) bias = load<N>(p.tensors[p.kBias], column, count);
    UNROLLED for (int i = 0; i < N; ++i) y[i] = y[i] * factor[i] + bias[i];
    store(p.tensors[p.kY], row.start + column, count, y);
}

// D is the dtype of h.
template <Dtype D>
DEVICE void rms_norm_forward(const RmsNormForward& p) {
    constexpr int N = kPerChunk<D>;
    const Row<N> row(row_of_thread(), p.rows, p.width);
    const Operand x = p.tensors[p.kX], residual = p.tensors[p.kResidual], total = p.tensors[p.kTotal];
    const auto read = [&](Operand source, Index column) { return load_chunk<D>(source, row.start + column, row.count(column)); };
    const auto read_h = [&](Index column) {
        return residual.data ? add_chunks<D>(read(x, column), read(residual, column)) : read(x, column);
    };

    Chunk h[kKept];
    UNROLLED for (int item = 0; item < kKept; ++item) h[item] = read(x, row.column(item));
    if (residual.data) {
        Chunk added[kKept];
        UNROLLED for (int item = 0; item < kKept; ++item) added[item] = read(residual, row.column(item));
        UNROLLED for (int item = 0; item < kKept; ++item) {
            h[item] = add_chunks<D>(h[item], added[item]);
            store_chunk<D>(total, row.start + row.column(item), row.count(row.column(item)), h[item]);
        }
    }
    float squares = 0;
    UNROLLED for (int item = 0; item < kKept; ++item) squares += dot(unpack<D>(h[item]), unpack<D>(h[item]));
    for (Index column = row.column(kKept); column < row.width; column += row.step()) {
        const Chunk chunk = read_h(column);
        if (residual.data) store_chunk<D>(total, row.start + column, row.count(column), chunk);
        squares += dot(unpack<D>(chunk), unpack<D>(chunk));
    }

    const float inverse = rsqrtf(reduce_row(squares) * float(p.inverse_width) + float(p.epsilon));
    UNROLLED for (int item = 0; item < kKept; ++item) {
        write_normalised(p, row, row.column(item), times(unpack<D>(h[item]), inverse));
    }
    for (Index column = row.column(kKept); column < row.width; column += row.step()) {
        write_normalised(p, row, column, times(unpack<D>(read_h(column)), inverse));
    }
}

// One chunk of a row in backward.
template <Dtype D>
struct GradientChunk {
    static constexpr int N = kPerChunk<D>;
    Chunk grad, h;

    DEVICE void read(const RmsNormBackward& p, const Row<N>& row, Index column) {
        grad = load_chunk<D>(p.tensors[p.kGrad], row.start + column, row.count(column));
        h = load_chunk<D>(p.tensors[p.kH], row.start + column, row.count(column));
    }

    DEVICE Floats<N> scaled_grad(const RmsNormBackward& p, Index column, int count) const {
        Floats<N> scaled = load_factor<N>(p.tensors[p.kWeight], float(p.weight_offset), column, count);
        const Floats<N> values = unpack<D>(grad);
        UNROLLED for (int i = 0; i < N; ++i) scaled[i] *= values[i];
        return scaled;
    }

    DEVICE void add_sums(const RmsNormBackward& p, const Row<N>& row, Index column, Floats<2>& sums) const {
        const Floats<N> values = unpack<D>(h);
        sums[0] += dot(values, values);
        sums[1] += dot(scaled_grad(p, column, row.count(column)), values);
    }

    // dx = (grad * factor - n * mean(grad * factor * n)) * inverse + total_grad, where n = h * inverse.
    DEVICE void finish(const RmsNormBackward& p, const Row<N>& row, Index column, float inverse, float mean_product,
                       Floats<N>& dweight) const {
        const int count = row.count(column);
        if (count == 0) return;
        const Floats<N> n = times(unpack<D>(h), inverse), values = unpack<D>(grad), used = rounded(n, int(p.round_to));
        UNROLLED for (int i = 0; i < N; ++i) dweight[i] += values[i] * used[i];
        if (!p.tensors[p.kDx].data) return;
        const Floats<N> scaled = scaled_grad(p, column, count);
        Floats<N> dx = {};
        if (p.tensors[p.kTotalGrad].data) dx = unpack<D>(load_chunk<D>(p.tensors[p.kTotalGrad], row.start + column, count));
        UNROLLED for (int i = 0; i < N; ++i) dx[i] += (scaled[i] - n[i] * mean_product) * inverse;
        store(p.tensors[p.kDx], row.start + column, count, dx);
    }
};

// D holds both the gradient and h exactly. The blocks stay, and take rows in turn, so that there are few partials.
template <Dtype D>
DEVICE void rms_norm_backward(const RmsNormBackward& p) {
    constexpr int N = kPerChunk<D>;
    float* const partials = reinterpret_cast<float*>(p.tensors[p.kPartials].data);
    const Index first = Index(blockIdx.x) * blockDim.y, own_partials = blockIdx.x * p.width;
    Floats<N> dweight[kKept] = {};
    for (Index group = first; group < p.rows; group += Index(gridDim.x) * blockDim.y) {
        const Row<N> row(group + threadIdx.y, p.rows, p.width);
        GradientChunk<D> kept[kKept], further;
        Floats<2> sums = {};
        UNROLLED for (int item = 0; item < kKept; ++item) kept[item].read(p, row, row.column(item));
        UNROLLED for (int item = 0; item < kKept; ++item) kept[item].add_sums(p, row, row.column(item), sums);
        for (Index column = row.column(kKept); column < row.width; column += row.step()) {
            further.read(p, row, column);
            further.add_sums(p, row, column, sums);
        }
        sums = reduce_row(sums);
        const float inverse = rsqrtf(sums[0] * float(p.inverse_width) + float(p.epsilon));
        const float mean_product = sums[1] * inverse * float(p.inverse_width);
        UNROLLED for (int item = 0; item < kKept; ++item) {
            kept[item].finish(p, row, row.column(item), inverse, mean_product, dweight[item]);
        }
        // Such a wide row has the block to itself, so no other thread adds to these partials.
        for (Index column = row.column(kKept); column < row.width; column += row.step()) {
            Floats<N> share = {};
            further.read(p, row, column);
            further.finish(p, row, column, inverse, mean_product, share);
            UNROLLED for (int i = 0; i < N; ++i) {
                if (!partials || i >= row.count(column)) continue;
                float& partial = partials[own_partials + column + i];
                partial = group == first ? share[i] : partial + share[i];
            }
        }
    }
    if (!partials) return;
    const Row<N> columns(threadIdx.y, 1, p.width);
    UNROLLED for (int item = 0; item < kKept; ++item) {
        const Index column = columns.column(item);
        const auto words = pack<kFloat32>(reduce_columns(dweight[item]));
        write_words<N, 4>(p.tensors[p.kPartials].data, own_partials + column, columns.count(column), words);
    }
}
