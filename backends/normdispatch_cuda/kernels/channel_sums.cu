// Batch norm's two sums for each channel of [outer, channels, inner]: the moments of x, or those of its backward.
//
// A thread adds a few hundred values at most in float32, about their mean. All that follows is in float64, so a large
// mean does no harm. Blocks write partials, [channels, parts, 2], which a second kernel adds in a fixed order.
#include "rows.cuh"

struct ChannelSums {
    // Without `grad` the results are the mean and the variance, and with it sum(grad * n) and sum(grad).
    enum { kX, kGrad, kMean, kVariance, kPartials, kFirst, kSecond, kCount };
    Operands<kCount> tensors;
    Index outer, channels, inner, parts, per_part;
    double epsilon;
};

using Pair = Values<double, 2>;

struct Accumulator {
    float centre, products, plain;

    // The first `count` of a batch, after `seen` earlier values. A batch is summed apart, which keeps the chains short.
    template <int N>
    DEVICE void add(const Floats<N>& x, const Floats<N>& grad, bool has_grad, int count, int seen) {
        if (count == 0) return;
        if (!has_grad) follow_mean(x, count, seen);
        float batch_products = 0, batch_plain = 0;
        UNROLLED for (int i = 0; i < N; ++i) {
            const float distance = x[i] - centre, other = has_grad ? grad[i] : distance;
            if (i < count) batch_products += distance * other, batch_plain += other;
        }
        products += batch_products, plain += batch_plain;
    }

    // About a fixed centre that happened to be an outlier, the squares would be far larger than the variance.
    template <int N>
    DEVICE void follow_mean(const Floats<N>& x, int count, int seen) {
        const float before = seen ? centre : x[0];
        float excess = plain;
        UNROLLED for (int i = 0; i < N; ++i) excess += i < count ? x[i] - before : 0;
        centre = before + __fdividef(excess, float(seen + count));
        const float moved = centre - before;
        products += moved * (moved * seen - 2 * plain);
        plain -= moved * seen;
    }

    // Moments move from this thread's centre to the channel's first value.
    DEVICE Pair totals(const ChannelSums& p, Index channel, int count) const {
        if (count == 0) return {};
        if (p.tensors[p.kGrad].data) return {{products, plain}};
        const double shift = double(centre) - load_one(p.tensors[p.kX], channel * p.inner);
        return {{products + shift * (2 * double(plain) + shift * count), plain + shift * count}};
    }
};

DEVICE void write_partial(const ChannelSums& p, Index channel, Index part, const Pair& totals) {
    reinterpret_cast<Pair*>(p.tensors[p.kPartials].data)[channel * p.parts + part] = totals;
}

// For inner > 1: a row of threads takes `per_part` chunks of one channel.
template <Dtype D>
DEVICE void sum_planes(const ChannelSums& p) {
    constexpr int N = kPerChunk<D>;
    const Operand x = p.tensors[p.kX], grad = p.tensors[p.kGrad];
    const Index channel = row_of_thread() % p.channels, part = row_of_thread() / p.channels;
    const Index per_plane = (p.inner + N - 1) / N, chunks = p.outer * per_plane;
    const Index end = (part + 1) * p.per_part < chunks ? (part + 1) * p.per_part : chunks;
    Accumulator sums = {grad.data ? load_one(p.tensors[p.kMean], channel) : 0.0f};
    int seen = 0;
    for (Index first = part * p.per_part + threadIdx.x; first < end; first += kKept * blockDim.x) {
        Chunk xs[kKept], grads[kKept] = {};
        int counts[kKept];
        UNROLLED for (int item = 0; item < kKept; ++item) {
            const Index chunk = first + item * blockDim.x, plane = chunk / per_plane;
            const Index column = (chunk - plane * per_plane) * N;
            const Index index = (plane * p.channels + channel) * p.inner + column;
            counts[item] = chunk < end ? elements_before<N>(p.inner, column) : 0;
            xs[item] = load_chunk<D>(x, index, counts[item]);
            if (grad.data) grads[item] = load_chunk<D>(grad, index, counts[item]);
        }
        UNROLLED for (int item = 0; item < kKept; ++item) {
            sums.add(unpack<D>(xs[item]), unpack<D>(grads[item]), grad.data, counts[item], seen);
            seen += counts[item];
        }
    }
    const Pair totals = reduce_row(sums.totals(p, channel, seen));
    if (threadIdx.x == 0 && part < p.parts) write_partial(p, channel, part, totals);
}

template <Dtype D>
DEVICE Floats<kKept> column_of(const Chunk (&rows)[kKept], int column) {
    Floats<kKept> values;
    UNROLLED for (int item = 0; item < kKept; ++item) values[item] = unpack<D>(rows[item])[column];
    return values;
}

// For inner = 1: a thread takes a chunk of channels, and a block `per_part` rows.
template <Dtype D>
DEVICE void sum_columns(const ChannelSums& p) {
    constexpr int N = kPerChunk<D>;
    const Operand x = p.tensors[p.kX], grad = p.tensors[p.kGrad];
    const Index part = blockIdx.x % p.parts, column = (blockIdx.x / p.parts * blockDim.x + threadIdx.x) * N;
    const Index end = (part + 1) * p.per_part < p.outer ? (part + 1) * p.per_part : p.outer;
    const int count = elements_before<N>(p.channels, column);
    const Floats<N> centres = load<N>(p.tensors[p.kMean], column, grad.data ? count : 0);
    Accumulator sums[N];
    UNROLLED for (int i = 0; i < N; ++i) sums[i] = {centres[i]};
    int seen = 0;
    for (Index first = part * p.per_part + threadIdx.y; first < end; first += kKept * blockDim.y) {
        Chunk xs[kKept], grads[kKept] = {};
        int rows = 0;
        UNROLLED for (int item = 0; item < kKept; ++item) {
            const Index row = first + item * blockDim.y;
            xs[item] = load_chunk<D>(x, row * p.channels + column, row < end ? count : 0);
            if (grad.data) grads[item] = load_chunk<D>(grad, row * p.channels + column, row < end ? count : 0);
            rows += row < end;
        }
        UNROLLED for (int i = 0; i < N; ++i) {
            sums[i].add(column_of<D>(xs, i), column_of<D>(grads, i), grad.data, rows, seen);
        }
        seen += rows;
    }
    UNROLLED for (int i = 0; i < N; ++i) {
        const Pair totals = reduce_columns(sums[i].totals(p, column + i, i < count ? seen : 0));
        if (threadIdx.y == 0 && i < count) write_partial(p, column + i, part, totals);
    }
}

DEVICE void finish_channel_sums(const ChannelSums& p) {
    const Index channel = row_of_thread();
    Pair totals = {};
    for (Index part = threadIdx.x; channel < p.channels && part < p.parts; part += blockDim.x) {
        const Pair partial = reinterpret_cast<const Pair*>(p.tensors[p.kPartials].data)[channel * p.parts + part];
        totals[0] += partial[0], totals[1] += partial[1];
    }
    totals = reduce_row(totals);
    if (threadIdx.x != 0 || channel >= p.channels) return;
    if (p.tensors[p.kGrad].data) {
        const double square = normal_or_nan(load_one(p.tensors[p.kVariance], channel) + float(p.epsilon));
        store_one(p.tensors[p.kFirst], channel, float(totals[0] / sqrt(square)));
        store_one(p.tensors[p.kSecond], channel, float(totals[1]));
    } else {
        const double count = double(p.outer * p.inner), shift = totals[1] / count;
        const double variance = totals[0] / count - shift * shift;
        store_one(p.tensors[p.kFirst], channel, float(load_one(p.tensors[p.kX], channel * p.inner) + shift));
        store_one(p.tensors[p.kSecond], channel, variance < 0 ? 0.0f : float(variance));
    }
}
