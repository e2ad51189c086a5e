// y = round_to(h * inverse) * (weight + offset) + bias, where h = x + residual and inverse = rsqrt(mean(h^2) +
// epsilon). A row is read twice, the second time from the cache, so any width works.
#pragma once

#include "column_sums.hpp"

namespace nd {

struct RmsNorm {
    Index rows, width;
    Dtype round_to;
    Index wants_weight, wants_bias;
    float epsilon, weight_offset;

    float inverse_rms(float squares) const { return sycl::rsqrt(squares / float(width) + epsilon); }
};

struct RmsNormForward {
    Tensor x, residual, weight, bias, y, total;
};

struct RmsNormBackward {
    Tensor grad, h, weight, total_grad, dx, dweight, dbias;
};

inline void rms_norm_forward(Launcher& launcher, RmsNorm call, RmsNormForward t) {
    launcher.for_rows(call.rows, call.width, [=](auto team, Index row) {
        const Index start = row * call.width;
        Sum<Floats> squares;
        team.for_chunks(call.width, [&](Index column, int count) {
            Floats h = t.x.load(start + column, count);
            if (t.residual) {
                h = rounded(h + t.residual.load(start + column, count), t.total.dtype);
                t.total.store(start + column, count, h);
            }
            squares += h * h;
        });
        const float inverse = call.inverse_rms(team.sum(sum_of(squares.total())));
        team.for_chunks(call.width, [&](Index column, int count) {
            const Floats n = rounded((t.residual ? t.total : t.x).load(start + column, count) * inverse, call.round_to);
            const Floats factor = t.weight.load_or(1, column, count) + call.weight_offset;
            t.y.store(start + column, count, n * factor + t.bias.load_or(0, column, count));
        });
    });
}

inline void rms_norm_weight_gradient(Launcher& launcher, RmsNorm call, RmsNormBackward t, Tensor inverses) {
    const Index per_part = rows_per_part(launcher, call.rows, ceiling(call.width, kChunk));
    const Index parts = ceiling(call.rows, per_part);
    const Tensor partials = parts == 1 ? t.dweight : launcher.scratch(parts * call.width);
    for_column_parts(launcher, 1, parts, call.width, [=](Index, Index part, Index column, int count) {
        Floats sum(0);
        for (Index row = part * per_part, end = sycl::min(row + per_part, call.rows); row < end; ++row) {
            const Index index = row * call.width + column;
            sum += t.grad.load(index, count) * rounded(t.h.load(index, count) * inverses.at(row), call.round_to);
        }
        partials.store(part * call.width + column, count, sum);
    });
    if (parts > 1) sum_columns(launcher, partials, 1, parts, call.width, t.dweight);
}

// dx = (grad * factor - n * mean(grad * factor * n)) * inverse + total_grad, where n = h * inverse.
inline void rms_norm_backward(Launcher& launcher, RmsNorm call, RmsNormBackward t) {
    const Tensor inverses = launcher.scratch(call.rows);
    launcher.for_rows(call.rows, call.width, [=](auto team, Index row) {
        const Index start = row * call.width;
        const auto scaled_grad = [&](Index column, int count) {
            return t.grad.load(start + column, count) * (t.weight.load_or(1, column, count) + call.weight_offset);
        };
        Sum<Floats> squares, products;
        team.for_chunks(call.width, [&](Index column, int count) {
            const Floats h = t.h.load(start + column, count);
            squares += h * h;
            if (t.dx) products += scaled_grad(column, count) * h;
        });
        const float inverse = call.inverse_rms(team.sum(sum_of(squares.total())));
        const float mean_product = team.sum(sum_of(products.total())) * inverse / float(call.width);
        if (team.is_leader()) static_cast<float*>(inverses.data)[row] = inverse;
        team.for_chunks(t.dx ? call.width : 0, [&](Index column, int count) {
            const Floats n = t.h.load(start + column, count) * inverse;
            const Floats dx = (scaled_grad(column, count) - n * mean_product) * inverse;
            t.dx.store(start + column, count, dx + t.total_grad.load_or(0, start + column, count));
        });
    });
    if (call.wants_weight) rms_norm_weight_gradient(launcher, call, t, inverses);
    if (call.wants_bias) sum_columns(launcher, t.grad, 1, call.rows, call.width, t.dbias);
}

}  // namespace nd
