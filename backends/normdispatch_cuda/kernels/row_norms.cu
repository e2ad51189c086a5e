// RMSNorm and LayerNorm: y = round_to(n) * (weight + offset) + bias, where h = x + residual and
// n = (h - mean) * rsqrt(mean((h - mean)^2) + epsilon). Only LayerNorm is `Centred`: RMSNorm takes the mean to be 0.
#include "rows.cuh"

struct RowNormForward {
    enum { kX, kResidual, kWeight, kBias, kY, kTotal, kCount };
    Operands<kCount> tensors;
    Index rows, width, round_to;
    double epsilon, weight_offset, inverse_width;
};

struct RowNormBackward {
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
DEVICE float sum_of(const Floats<N>& values) {
    float sum = 0;
    UNROLLED for (int i = 0; i < N; ++i) sum += values[i];
    return sum;
}

// Without this, the compiler holds one pass's unpacked values for the next, in twice the registers, and spills them.
DEVICE void keep_packed(Chunk& chunk) {
    UNROLLED for (int i = 0; i < 4; ++i) asm volatile("" : "+r"(chunk[i]));
}

// The sum of a thread's chunks from this item on. read(column) gives a chunk.
template <Dtype D, class Read>
DEVICE LongSum sum_from(int item, const Row<kPerChunk<D>>& row, Read read) {
    LongSum sum = 0;
    for (Index column = row.column(item); column < row.width; column += row.step()) {
        sum += sum_of(unpack<D>(read(column)));
    }
    return sum;
}

template <int N>
DEVICE Floats<N> narrowed(const Values<LongSum, N>& sums) {
    Floats<N> values;
    UNROLLED for (int i = 0; i < N; ++i) values[i] = float(sums[i]);
    return values;
}

// The mean is estimate + correction. One float32 would round away a spread that is small beside the mean.
// The squares are taken about the estimate, so they do not cancel under a large mean, as mean(h^2) - mean^2 would.
template <bool Centred>
struct Statistics {
    static constexpr int kSums = Centred ? 2 : 1;  // as many as `add` fills
    float estimate = 0, correction = 0, inverse = 0;
    float scale = 1;  // The others describe h * scale, which differs from h only in an extreme row.

    // Every thread of the block must call it.
    DEVICE void estimate_mean(float own_sum, double inverse_width) {
        estimate = reduce_row(own_sum) * float(inverse_width);
    }

    // It adds values * deviations to sums[First], and for LayerNorm the values alone to the next sum.
    template <int First, int N, class Sums>
    static DEVICE void add(const Floats<N>& values, const Floats<N>& deviations, Sums& sums) {
        sums[First] += dot(values, deviations);
        if constexpr (Centred) sums[First + 1] += sum_of(values);
    }

    // It fills the first sums, and returns the deviations from the estimate.
    template <int N, class Sums>
    DEVICE Floats<N> add_squares(Floats<N> h, int count, Sums& sums) const {
        if constexpr (Centred) {
            UNROLLED for (int i = 0; i < N; ++i) h[i] = i < count ? h[i] - estimate : 0;
        }
        add<0>(h, h, sums);
        return h;
    }

    // The sums are the whole row's.
    template <int Count>
    DEVICE void finish(const Floats<Count>& sums, double inverse_width, double epsilon) {
        float variance = sums[0] * float(inverse_width);
        if constexpr (Centred) {
            correction = float(sums[1] * inverse_width);  // In float64, a row of equal values gives exact zeros.
            variance -= correction * correction;
            if (variance < 0) variance = 0;  // fmaxf would hide the NaN of an overflow.
        }
        inverse = rsqrtf(variance + float(epsilon));
    }

    // Whether the squares may have overflowed or underflowed.
    DEVICE bool is_extreme() const { return !(inverse > 0 && inverse < 0x1p50f); }

    // Measures such a row in float64; read(column) gives one value. Each thread reads all of the row, because the
    // block's other rows would not meet a barrier here.
    template <class Read>
    DEVICE void measure_again(Index width, double inverse_width, double epsilon, Read read) {
        const double first = Centred ? read(0) : 0;
        double sum = 0, squares = 0;
        _Pragma("unroll 1") for (Index column = 0; column < width && squares == squares; ++column) {
            const double distance = read(column) - first;
            sum += distance, squares += distance * distance;
        }
        const double shift = Centred ? sum * inverse_width : 0;
        const double square = squares * inverse_width - shift * shift + epsilon;
        scale = squares == 0 ? 1 : square > 1 ? 0x1p-68f : 0x1p100f;
        estimate = float((first + shift) * scale);
        correction = float((first * scale - estimate) + shift * scale);
        inverse = squares < 1e300 ? rsqrtf(float(square * scale * scale)) : float(squares - squares);
    }

    DEVICE float normalised(float h) const {
        return (Centred ? h * scale - estimate - correction : h * scale) * inverse;
    }

    template <int N>
    DEVICE Floats<N> normalised(Floats<N> h) const {
        UNROLLED for (int i = 0; i < N; ++i) h[i] = normalised(h[i]);
        return h;
    }
};

template <Dtype D>
DEVICE Chunk add_chunks(const Chunk& first, const Chunk& second) {
    auto sum = unpack<D>(first);
    const auto addend = unpack<D>(second);
    UNROLLED for (int i = 0; i < kPerChunk<D>; ++i) sum[i] += addend[i];
    return pack<D>(sum);
}

template <int N>
DEVICE void write_normalised(const RowNormForward& p, const Row<N>& row, Index column, const Floats<N>& normalised) {
    const int count = row.count(column);
    if (count == 0) return;
    Floats<N> y = rounded(normalised, int(p.round_to)), bias = {};
    const Floats<N> factor = load_factor<N>(p.tensors[p.kWeight], float(p.weight_offset), column, count);
    if (p.tensors[p.kBias].data) bias = load<N>(p.tensors[p.kBias], column, count);
    UNROLLED for (int i = 0; i < N; ++i) y[i] = y[i] * factor[i] + bias[i];
    store(p.tensors[p.kY], row.start + column, count, y);
}

// D is the dtype of h.
template <Dtype D, bool Centred>
DEVICE void row_norm_forward(const RowNormForward& p) {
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
    Statistics<Centred> statistics;
    if constexpr (Centred) {
        float sum = 0;
        UNROLLED for (int item = 0; item < kKept; ++item) sum += sum_of(unpack<D>(h[item]));
        statistics.estimate_mean(sum + float(sum_from<D>(kKept, row, read_h)), p.inverse_width);
        UNROLLED for (int item = 0; item < kKept; ++item) keep_packed(h[item]);
    }
    constexpr int kSums = Statistics<Centred>::kSums;
    Floats<kSums> sums = {};
    UNROLLED for (int item = 0; item < kKept; ++item) {
        statistics.add_squares(unpack<D>(h[item]), row.count(row.column(item)), sums);
    }
    Values<LongSum, kSums> long_sums;
    UNROLLED for (int i = 0; i < kSums; ++i) long_sums[i] = sums[i];
    for (Index column = row.column(kKept); column < row.width; column += row.step()) {
        const Chunk chunk = read_h(column);
        if (residual.data) store_chunk<D>(total, row.start + column, row.count(column), chunk);
        statistics.add_squares(unpack<D>(chunk), row.count(column), long_sums);
    }

    statistics.finish(reduce_row(narrowed(long_sums)), p.inverse_width, p.epsilon);
    if (statistics.is_extreme() && row.width) {
        statistics.measure_again(row.width, p.inverse_width, p.epsilon, [&](Index column) {
            const float value = load_one(x, row.start + column);
            if (!residual.data) return value;
            return rounded(Floats<2>{{value + load_one(residual, row.start + column)}}, D)[0];
        });
    }
    UNROLLED for (int item = 0; item < kKept; ++item) {
        if constexpr (Centred) keep_packed(h[item]);
        write_normalised(p, row, row.column(item), statistics.normalised(unpack<D>(h[item])));
    }
    for (Index column = row.column(kKept); column < row.width; column += row.step()) {
        write_normalised(p, row, column, statistics.normalised(unpack<D>(read_h(column))));
    }
}

// A row's statistics, with mean(g) and mean(g * n) for g = grad * factor.
template <bool Centred>
struct RowFactors {
    static constexpr int kFirstOfGrad = Statistics<Centred>::kSums, kSums = 2 * kFirstOfGrad;
    Statistics<Centred> statistics;
    float mean_grad = 0, mean_product = 0;

    template <int N>
    DEVICE void finish(const RowNormBackward& p, const Row<N>& row, const Floats<kSums>& sums) {
        statistics.finish(sums, p.inverse_width, p.epsilon);
        float products = sums[kFirstOfGrad];
        if constexpr (Centred) {
            mean_grad = sums[kFirstOfGrad + 1] * float(p.inverse_width);
            products -= statistics.correction * sums[kFirstOfGrad + 1];
        }
        mean_product = products * statistics.inverse * float(p.inverse_width);
        if (!statistics.is_extreme() || !row.width) return;

        const auto read = [&](Index column) { return load_one(p.tensors[p.kH], row.start + column); };
        statistics.measure_again(row.width, p.inverse_width, p.epsilon, read);
        const Operand weight = p.tensors[p.kWeight];
        LongSum sum = 0;
        _Pragma("unroll 1") for (Index column = 0; column < row.width && sum == sum; ++column) {
            const float factor = weight.data ? load_one(weight, column) + float(p.weight_offset) : 1;
            sum += load_one(p.tensors[p.kGrad], row.start + column) * factor * statistics.normalised(read(column));
        }
        mean_product = float(sum * p.inverse_width);
    }
};

// One chunk of a row in backward.
template <Dtype D, bool Centred>
struct GradientChunk {
    static constexpr int N = kPerChunk<D>;
    Chunk grad, h;

    DEVICE void read(const RowNormBackward& p, const Row<N>& row, Index column) {
        grad = load_chunk<D>(p.tensors[p.kGrad], row.start + column, row.count(column));
        h = load_chunk<D>(p.tensors[p.kH], row.start + column, row.count(column));
    }

    DEVICE Floats<N> scaled_grad(const RowNormBackward& p, Index column, int count) const {
        Floats<N> scaled = load_factor<N>(p.tensors[p.kWeight], float(p.weight_offset), column, count);
        const Floats<N> values = unpack<D>(grad);
        UNROLLED for (int i = 0; i < N; ++i) scaled[i] *= values[i];
        return scaled;
    }

    template <class Sums>
    DEVICE void add_sums(const RowNormBackward& p, const Row<N>& row, Index column,
                         const Statistics<Centred>& statistics, Sums& sums) const {
        const int count = row.count(column);
        const Floats<N> deviations = statistics.add_squares(unpack<D>(h), count, sums);
        statistics.template add<RowFactors<Centred>::kFirstOfGrad>(scaled_grad(p, column, count), deviations, sums);
    }

    // dx = (g - mean(g) - n * mean(g * n)) * inverse + total_grad. RMSNorm has no mean(g).
    DEVICE void finish(const RowNormBackward& p, const Row<N>& row, Index column, const RowFactors<Centred>& factors,
                       Floats<N>& dweight) const {
        const int count = row.count(column);
        if (count == 0) return;
        const Floats<N> n = factors.statistics.normalised(unpack<D>(h)), values = unpack<D>(grad);
        const Floats<N> used = rounded(n, int(p.round_to));
        UNROLLED for (int i = 0; i < N; ++i) dweight[i] += values[i] * used[i];
        if (!p.tensors[p.kDx].data) return;
        const Floats<N> scaled = scaled_grad(p, column, count);
        Floats<N> dx = {};
        const Operand total_grad = p.tensors[p.kTotalGrad];
        if (total_grad.data) dx = unpack<D>(load_chunk<D>(total_grad, row.start + column, count));
        UNROLLED for (int i = 0; i < N; ++i) {
            const float across = scaled[i] - factors.mean_grad - n[i] * factors.mean_product;
            dx[i] += across * factors.statistics.inverse * factors.statistics.scale;
        }
        store(p.tensors[p.kDx], row.start + column, count, dx);
    }
};

// The rows fit the kept chunks, and so does a thread's share of the weight's gradient.
template <Dtype D, bool Centred>
DEVICE void backward_in_registers(const RowNormBackward& p) {
    constexpr int N = kPerChunk<D>;
    Floats<N> dweight[kKept] = {};
    for (Index group = Index(blockIdx.x) * blockDim.y; group < p.rows; group += Index(gridDim.x) * blockDim.y) {
        Row<N> row(group + threadIdx.y, p.rows, int(p.width));
        // Or NVRTC 12 works out every column's addresses and bounds before the loop, and spills them.
        asm volatile("" : "+r"(row.thread));
        GradientChunk<D, Centred> kept[kKept];
        UNROLLED for (int item = 0; item < kKept; ++item) kept[item].read(p, row, row.column(item));
        RowFactors<Centred> factors;
        if constexpr (Centred) {
            float sum = 0;
            UNROLLED for (int item = 0; item < kKept; ++item) sum += sum_of(unpack<D>(kept[item].h));
            factors.statistics.estimate_mean(sum, p.inverse_width);
            UNROLLED for (int item = 0; item < kKept; ++item) keep_packed(kept[item].h);
        }
        Floats<RowFactors<Centred>::kSums> sums = {};
        UNROLLED for (int item = 0; item < kKept; ++item) {
            kept[item].add_sums(p, row, row.column(item), factors.statistics, sums);
        }
        factors.finish(p, row, reduce_row(sums));
        UNROLLED for (int item = 0; item < kKept; ++item) {
            if constexpr (Centred) keep_packed(kept[item].h);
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
template <Dtype D, bool Centred>
DEVICE void backward_through_memory(const RowNormBackward& p) {
    constexpr int N = kPerChunk<D>;
    char* const partials = p.tensors[p.kPartials].data;
    for (Index index = blockIdx.x; index < p.rows; index += gridDim.x) {
        const Row<N> row(index, p.rows, p.width);
        RowFactors<Centred> factors;
        if constexpr (Centred) {
            const auto read_h = [&](Index column) {
                return load_chunk<D>(p.tensors[p.kH], row.start + column, row.count(column));
            };
            factors.statistics.estimate_mean(float(sum_from<D>(0, row, read_h)), p.inverse_width);
        }
        GradientChunk<D, Centred> chunk;
        Values<LongSum, RowFactors<Centred>::kSums> sums = {};
        for (Index column = row.column(0); column < row.width; column += row.step()) {
            chunk.read(p, row, column);
            chunk.add_sums(p, row, column, factors.statistics, sums);
        }
        factors.finish(p, row, reduce_row(narrowed(sums)));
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
template <Dtype D, bool Centred>
DEVICE void row_norm_backward(const RowNormBackward& p) {
    if (p.width <= kKept * blockDim.x * kPerChunk<D>) backward_in_registers<D, Centred>(p);
    else backward_through_memory<D, Centred>(p);
}

template <Dtype D>
DEVICE void rms_norm_forward(const RowNormForward& p) { row_norm_forward<D, false>(p); }

template <Dtype D>
DEVICE void rms_norm_backward(const RowNormBackward& p) { row_norm_backward<D, false>(p); }

template <Dtype D>
DEVICE void layer_norm_forward(const RowNormForward& p) { row_norm_forward<D, true>(p); }

template <Dtype D>
DEVICE void layer_norm_backward(const RowNormBackward& p) { row_norm_backward<D, true>(p); }
