// Batch norm's local steps, on x seen as [outer, channels, inner].
#pragma once

#include "column_sums.hpp"

namespace nd {

struct BatchNorm {
    Index outer, channels, inner;
    float epsilon, count;
};

struct MomentsTensors {
    Tensor x, mean, variance;
};

struct SumsTensors {
    Tensor x, grad, mean, variance, dweight, dbias;
};

struct MapTensors {
    Tensor x, grad, mean, variance, weight, bias, dweight, dbias, result;
};

// The terms of [2, channels] sums: d * other and other, where d = x - centre, and other is the gradient, or d itself.
struct Terms {
    Tensor x, grad, centre;

    void add(Index index, int count, const Floats& centres, Sum<Floats>& products, Sum<Floats>& plain) const {
        const Floats distance = where(first_lanes(count), x.load(index, count) - centres, 0);
        const Floats other = grad ? grad.load(index, count) : distance;
        products += distance * other;
        plain += other;
    }
};

inline Tensor sum_channels_last(Launcher& launcher, BatchNorm call, Terms terms, Index& parts) {
    const Index per_part = rows_per_part(launcher, call.outer, ceiling(call.channels, kChunk));
    parts = ceiling(call.outer, per_part);
    const Tensor partials = launcher.scratch(parts * 2 * call.channels);
    for_column_parts(launcher, 1, parts, call.channels, [=](Index, Index part, Index column, int count) {
        const Floats centres = terms.centre.load_or(0, column, count);
        Sum<Floats> products, plain;
        for (Index row = part * per_part, end = sycl::min(row + per_part, call.outer); row < end; ++row) {
            terms.add(row * call.channels + column, count, centres, products, plain);
        }
        partials.store(2 * part * call.channels + column, count, products.total());
        partials.store((2 * part + 1) * call.channels + column, count, plain.total());
    });
    return partials;
}

// A large plane is cut into pieces, so that a few channels still fill the device.
inline Tensor sum_planes(Launcher& launcher, BatchNorm call, Terms terms, Index& parts) {
    const Index piece = std::min<Index>(call.inner, 16384), pieces = ceiling(call.inner, piece);
    parts = call.outer * pieces;
    const Tensor partials = launcher.scratch(parts * 2 * call.channels);
    launcher.for_rows(parts * call.channels, piece, [=](auto team, Index row) {
        const Index channel = row % call.channels, part = row / call.channels, begin = part % pieces * piece;
        const Index start = (part / pieces * call.channels + channel) * call.inner + begin;
        const Floats centres(terms.centre.at_or(0, channel));
        Sum<Floats> products, plain;
        team.for_chunks(sycl::min(piece, call.inner - begin),
                        [&](Index column, int count) { terms.add(start + column, count, centres, products, plain); });
        const float first = team.sum(sum_of(products.total())), second = team.sum(sum_of(plain.total()));
        float* own = static_cast<float*>(partials.data) + 2 * part * call.channels + channel;
        if (team.is_leader()) own[0] = first, own[call.channels] = second;
    });
    return partials;
}

// finish(channel, sum of products, plain sum)
template <class Finish>
void sum_channels(Launcher& launcher, BatchNorm call, Terms terms, Finish finish) {
    Index parts;
    const Tensor partials = (call.inner == 1 ? sum_channels_last : sum_planes)(launcher, call, terms, parts);
    const Tensor totals = parts == 1 ? partials : launcher.scratch(2 * call.channels);
    if (parts > 1) sum_columns(launcher, partials, 1, parts, 2 * call.channels, totals);
    launcher.for_each(call.channels,
                      [=](Index channel) { finish(channel, totals.at(channel), totals.at(call.channels + channel)); });
}

// Two passes, the second about the first one's mean, so that a large mean does no harm without float64.
inline void batch_norm_moments(Launcher& launcher, BatchNorm call, MomentsTensors t) {
    const float count = float(call.outer * call.inner);
    for (const Tensor centre : {Tensor{}, t.mean}) {
        sum_channels(launcher, call, {t.x, {}, centre}, [=](Index channel, float squares, float sum) {
            const float shift = sum / count, variance = squares / count - shift * shift;
            static_cast<float*>(t.mean.data)[channel] = centre.at_or(0, channel) + shift;
            static_cast<float*>(t.variance.data)[channel] = variance < 0 ? 0 : variance;
        });
    }
}

// A variance that overflowed would normalise to zeros, and one that underflowed has lost its digits.
inline float inverse_spread(float variance, float epsilon) {
    return sycl::isnormal(variance + epsilon) ? sycl::rsqrt(variance + epsilon) : sycl::nan(0u);
}

inline void batch_norm_sums(Launcher& launcher, BatchNorm call, SumsTensors t) {
    sum_channels(launcher, call, {t.x, t.grad, t.mean}, [=](Index channel, float products, float sum) {
        const float inverse = inverse_spread(t.variance.at(channel), call.epsilon);
        static_cast<float*>(t.dweight.data)[channel] = products * inverse;
        static_cast<float*>(t.dbias.data)[channel] = sum;
    });
}

// Normalise, or with `grad` the input's gradient. Both are (x - mean) * of_x + grad * of_grad + constant.
inline void batch_norm_map(Launcher& launcher, BatchNorm call, MapTensors t) {
    const Index channels = call.channels;
    const Tensor table = launcher.scratch(4 * channels);
    launcher.for_each(channels, [=](Index channel) {
        const float inverse = inverse_spread(t.variance.at(channel), call.epsilon);
        const float factor = inverse * t.weight.at_or(1, channel), share = factor / call.count;
        float* own = static_cast<float*>(table.data) + channel;
        own[0] = t.mean.at(channel);
        own[channels] = t.grad ? -share * inverse * t.dweight.at_or(0, channel) : factor;
        own[2 * channels] = factor;
        own[3 * channels] = t.grad ? -share * t.dbias.at_or(0, channel) : t.bias.at_or(0, channel);
    });

    const bool is_last = call.inner == 1;
    const Index width = is_last ? channels : call.inner, rows = is_last ? call.outer : call.outer * channels;
    const Index chunks = ceiling(width, kChunk);
    launcher.for_each(rows * chunks, [=](Index item) {
        const Index row = item / chunks, column = (item - row * chunks) * kChunk, index = row * width + column;
        const Index channel = is_last ? column : row % channels;
        const int count = elements_before(width, column);
        const auto coefficient = [&](Index which) {
            return is_last ? table.load(which * channels + channel, count)
                           : Floats(table.at(which * channels + channel));
        };
        Floats result = coefficient(3);
        if (t.grad) result += t.grad.load(index, count) * coefficient(2);
        // Under global statistics x takes no part in its gradient, whatever it holds.
        if (!t.grad || t.dweight) result += (t.x.load(index, count) - coefficient(0)) * coefficient(1);
        t.result.store(index, count, result);
    });
}

}  // namespace nd
