// Batch norm's elementwise steps, on x seen as [outer, channels * inner]. A thread keeps to one chunk of columns, and
// so works out its channels' coefficients once, in either layout.
#include "rows.cuh"

struct ChannelMap {
    enum { kX, kGrad, kMean, kVariance, kWeight, kBias, kDweight, kDbias, kTarget, kCount };
    Operands<kCount> tensors;
    Index outer, width, inner, tiles, per_part;
    double epsilon, inverse_count;
};

// result = (x - mean) * of_x + grad * of_grad + constant
struct Coefficients {
    float mean, of_x, of_grad, constant;
};

template <bool Backward>
DEVICE Coefficients coefficients_of(const ChannelMap& p, Index channel) {
    const auto value = [&](int tensor, float absent) {
        return p.tensors[tensor].data ? load_one(p.tensors[tensor], channel) : absent;
    };
    const float mean = value(p.kMean, 0), inverse = rsqrtf(normal_or_nan(value(p.kVariance, 1) + float(p.epsilon)));
    const float factor = inverse * value(p.kWeight, 1), share = factor * float(p.inverse_count);
    if (!Backward) return {mean, factor, 0, value(p.kBias, 0)};
    return {mean, -share * inverse * value(p.kDweight, 0), factor, -share * value(p.kDbias, 0)};
}

template <Dtype D, bool Backward>
DEVICE void map_channels(const ChannelMap& p) {
    constexpr int N = kPerChunk<D>;
    const Index column = (blockIdx.x % p.tiles * blockDim.x + threadIdx.x) * N, part = blockIdx.x / p.tiles;
    const int count = elements_before<N>(p.width, column);
    if (count == 0) return;

    Coefficients of[N];
    Index channel = column / p.inner, left = (channel + 1) * p.inner - column;
    of[0] = coefficients_of<Backward>(p, channel);
    UNROLLED for (int i = 1; i < N; ++i) {
        of[i] = of[i - 1];
        if (i < count && --left == 0) of[i] = coefficients_of<Backward>(p, ++channel), left = p.inner;
    }

    // Under global statistics x takes no part, whatever it holds.
    const bool uses_x = !Backward || p.tensors[p.kDweight].data;
    const Index end = (part + 1) * p.per_part < p.outer ? (part + 1) * p.per_part : p.outer;
    for (Index first = part * p.per_part + threadIdx.y; first < end; first += kKept * blockDim.y) {
        Chunk xs[kKept], grads[kKept] = {};
        UNROLLED for (int item = 0; item < kKept; ++item) {
            const Index row = first + item * blockDim.y, index = row * p.width + column;
            xs[item] = load_chunk<D>(p.tensors[p.kX], index, row < end && uses_x ? count : 0);
            if (Backward) grads[item] = load_chunk<D>(p.tensors[p.kGrad], index, row < end ? count : 0);
        }
        UNROLLED for (int item = 0; item < kKept; ++item) {
            const Index row = first + item * blockDim.y;
            Floats<N> result = unpack<D>(xs[item]);
            const Floats<N> grad = unpack<D>(grads[item]);
            UNROLLED for (int i = 0; i < N; ++i) {
                const float rest = Backward ? grad[i] * of[i].of_grad + of[i].constant : of[i].constant;
                result[i] = (result[i] - of[i].mean) * of[i].of_x + rest;
            }
            store_chunk<D>(p.tensors[p.kTarget], row * p.width + column, row < end ? count : 0, pack<D>(result));
        }
    }
}

template <Dtype D>
DEVICE void batch_norm_normalise(const ChannelMap& p) { map_channels<D, false>(p); }

template <Dtype D>
DEVICE void batch_norm_input_gradient(const ChannelMap& p) { map_channels<D, true>(p); }
