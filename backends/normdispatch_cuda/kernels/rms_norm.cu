// y = round_to(h * inverse) * (weight + offset) + bias,
// where h = x + residual and inverse = rsqrt(mean(h^2) + epsilon).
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
    const auto read = [&](Operand source, Index column) {
        return load_chunk<D>(source, row.start + column, row.count(column));
    };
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
    LongSum long_squares = squares;
    for (Index column = row.column(kKept); column < row.width; column += row.step()) {
        const Chunk chunk = read_h(column);
        if (residual.data) store_chunk<D>(total, row.start + column, row.count(column), chunk);
        long_squares += dot(unpack<D>(chunk), unpack<D>(chunk));
    }

    const float inverse = rsqrtf(reduce_row(float(long_squares)) * float(p.inverse_width) + float(p.epsilon));
    UNROLLED for (int item = 0; item < kKept; ++item) {
        write_normalised(p, row, row.column(item), times(unpack<D>(h[item]), inverse));
    }
    for (Index column = row.column(kKept); column < row.width; column += row.step()) {
        write_normalised(p, row, column, times(unpack<D>(read_h(column)), inverse));
    }
}

struct RowFactors {
    float inverse, mean_product;

    // From the row's sums of h * h and of grad * factor * h.
    DEVICE RowFactors(const RmsNormBackward& p, const Floats<2>& sums)
        : inverse(rsqrtf(sums[0] * float(p.inverse_width) + float(p.epsilon))),
          mean_product(sums[1] * inverse * float(p.inverse_width)) {}
};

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

    template <class T>
    DEVICE void add_sums(const RmsNormBackward& p, const Row<N>& row, Index column, Values<T, 2>& sums) const {
        const Floats<N> values = unpack<D>(h);
        sums[0] += dot(values, values);
        sums[1] += dot(scaled_grad(p, column, row.count(column)), values);
    }

    // dx = (grad * factor - n * mean(grad * factor * n)) * inverse + total_grad, where n = h * inverse.
    DEVICE void finish(const RmsNormBackward& p, const Row<N>& row, Index column, const RowFactors& factors,
                       Floats<N>& dweight) const {
        const int count = row.count(column);
        if (count == 0) return;
        const Floats<N> n = times(unpack<D>(h), factors.inverse), values = unpack<D>(grad);
        const Floats<N> used = rounded(n, int(p.round_to));
        UNROLLED for (int i = 0; i < N; ++i) dweight[i] += values[i] * used[i];
        if (!p.tensors[p.kDx].data) return;
        const Floats<N> scaled = scaled_grad(p, column, count);
        Floats<N> dx = {};
        const Operand total_grad = p.tensors[p.kTotalGrad];
        if (total_grad.data) dx = unpack<D>(load_chunk<D>(total_grad, row.start + column, count));
        UNROLLED for (int i = 0; i < N; ++i) dx[i] += (scaled[i] - n[i] * factors.mean_product) * factors.inverse;
        store(p.tensors[p.kDx], row.start + column, count, dx);
    }
};

// The rows fit the kept chunks, and so does a thread's share of the weight's gradient.
template <Dtype D>
DEVICE void backward_in_registers(const RmsNormBackward& p) {
    constexpr int N = kPerChunk<D>;
    Floats<N> dweight[kKept] = {};
    for (Index group = Index(blockIdx.x) * blockDim.y; group < p.rows; group += Index(gridDim.x) * blockDim.y) {
        Row<N> row(group + threadIdx.y, p.rows, int(p.width));
        // Or NVRTC 12 works out every column's addresses and bounds before the loop, and spills them.
        asm volatile("" : "+r"(row.thread));
        GradientChunk<D> kept[kKept];
        Floats<2> sums = {};
        UNROLLED for (int item = 0; item < kKept; ++item) kept[item].read(p, row, row.column(item));
        UNROLLED for (int item = 0; item < kKept; ++item) kept[item].add_sums(p, row, row.column(item), sums);
        const RowFactors factors(p, reduce_row(sums));
        UNROLLED for (int item = 0; item < kKept; ++item) {
            kept[item].finish(p, row, row.column(item), factors, dweight[item]);
        }
    }
    if (!p.tensors[p.kPartials].data) return;
    const Row<N> columns(threadIdx.y, 1, p.width);
    UNROLLED for (int item = 0; item < kKept; ++item) {
        const Index column = columns.column(item);
        const auto words = pack<kFloat32>(reduce_columns(dweight[item]));
        write_words<N, 4>(p.tensors[p.kPartials].data, blockIdx.x * p.width + column, columns.count(column), words);
    }
}

// A wider row has the block to itself, so each thread adds to partials that no other touches. It keeps nothing, and
// reads the row again from the cache.
template <Dtype D>
DEVICE void backward_through_memory(const RmsNormBackward& p) {
    constexpr int N = kPerChunk<D>;
    char* const partials = p.tensors[p.kPartials].data;
    for (Index index = blockIdx.x; index < p.rows; index += gridDim.x) {
        const Row<N> row(index, p.rows, p.width);
        GradientChunk<D> chunk;
        Values<LongSum, 2> sums = {};
        for (Index column = row.column(0); column < row.width; column += row.step()) {
            chunk.read(p, row, column);
            chunk.add_sums(p, row, column, sums);
        }
        const RowFactors factors(p, reduce_row(Floats<2>{{float(sums[0]), float(sums[1])}}));
        for (Index column = row.column(0); column < row.width; column += row.step()) {
            const Index own = blockIdx.x * p.width + column;
            const int count = partials ? row.count(column) : 0;
            chunk.read(p, row, column);
            auto dweight = unpack<kFloat32>(read_words<N, 4, kWritten>(partials, own, index == blockIdx.x ? 0 : count));
            chunk.finish(p, row, column, factors, dweight);
            write_words<N, 4>(partials, own, count, pack<kFloat32>(dweight));
        }
    }
}

// D holds both the gradient and h exactly. The blocks stay, and take rows in turn, so that there are few partials.
template <Dtype D>
DEVICE void rms_norm_backward(const RmsNormBackward& p) {
    if (p.width <= kKept * blockDim.x * kPerChunk<D>) backward_in_registers<D>(p);
    else backward_through_memory<D>(p);
}
