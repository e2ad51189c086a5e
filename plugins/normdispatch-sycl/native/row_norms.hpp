// RMSNorm and LayerNorm: y = round_to(n) * (weight + offset) + bias, where h = x + residual and
// n = (h - mean) * rsqrt(mean((h - mean)^2) + epsilon). RMSNorm takes the mean to be 0.
// A row is read again from the cache for each pass, so any width works.
#pragma once

#include "column_sums.hpp"

namespace nd {

struct RowNorm {
    Index rows, width, is_centred;
    Dtype round_to;
    Index wants_weight, wants_bias;
    float epsilon, weight_offset;
};

struct RowNormForward {
    Tensor x, residual, weight, bias, y, total;
};

struct RowNormBackward {
    Tensor grad, h, weight, total_grad, dx, dweight, dbias;
};

// The mean is estimate + correction. One float32 would round away a spread that is small beside the mean.
struct RowStatistics {
    float estimate, correction, inverse;
    float scale;  // The others describe h * scale, which differs from h only in an extreme row.
    int is_extreme = true;

    Floats normalised(const Floats& h) const { return (h * scale - estimate - correction) * inverse; }
};

template <class Team>
float mean_of(const RowNorm& call, Team team, const Sum<Floats>& sum) {
    return team.sum(sum_of(sum.total())) / float(call.width);
}

struct Moments {
    float estimate, correction, variance;
};

// read(column, count) gives h. visit(column, count, h - estimate) lets backward add its own sums in the same pass.
template <class Team, class Read, class Visit>
Moments moments_of(const RowNorm& call, Team team, Read read, Visit visit) {
    Sum<Floats> values, deviations, squares;
    team.for_chunks(call.is_centred ? call.width : 0, [&](Index column, int count) { values += read(column, count); });
    const float estimate = call.is_centred ? mean_of(call, team, values) : 0;
    // Squares about the estimate do not cancel under a large mean, as mean(h^2) - mean^2 would.
    team.for_chunks(call.width, [&](Index column, int count) {
        Floats deviation = read(column, count);
        if (call.is_centred) {
            deviation = where(first_lanes(count), deviation - estimate, 0);
            deviations += deviation;
        }
        squares += deviation * deviation;
        visit(column, count, deviation);
    });
    const float correction = call.is_centred ? mean_of(call, team, deviations) : 0;
    const float variance = mean_of(call, team, squares) - correction * correction;
    return {estimate, correction, variance < 0 ? 0 : variance};
}

// A row whose squares overflow or underflow is measured again, scaled by a power of two. `visit` does not see that.
template <class Team, class Read, class Visit>
RowStatistics measure_row(const RowNorm& call, Team team, Read read, Visit visit) {
    const Moments plain = moments_of(call, team, read, visit);
    const float square = plain.variance + call.epsilon;
    const RowStatistics usual{plain.estimate, plain.correction, sycl::rsqrt(square), 1, false};
    if (square > 0x1p-100f && sycl::isfinite(square)) return usual;

    const bool is_tiny = square <= 0x1p-100f;
    const float scale = is_tiny ? 0x1p100f : 0x1p-80f;
    const auto read_scaled = [&](Index column, int count) { return read(column, count) * scale; };
    const Moments scaled = moments_of(call, team, read_scaled, [](Index, int, const Floats&) {});
    // Scaling a row of equal values may overflow them, or wipe out epsilon.
    if (!sycl::isfinite(scaled.variance)) return is_tiny ? usual : RowStatistics{0, 0, sycl::nan(0u), 1};
    if (scaled.variance == 0) return {(scaled.estimate + scaled.correction) / scale, 0, sycl::rsqrt(call.epsilon), 1};
    return {scaled.estimate, scaled.correction, sycl::rsqrt(scaled.variance + call.epsilon * scale * scale), scale};
}

inline void row_norm_forward(Launcher& launcher, RowNorm call, RowNormForward t) {
    launcher.for_rows(call.rows, call.width, [=](auto team, Index row) {
        const Index start = row * call.width;
        // Each work-item reads back only the chunks that it wrote, so this needs no barrier.
        team.for_chunks(t.residual ? call.width : 0, [&](Index column, int count) {
            const Index index = start + column;
            t.total.store(index, count, t.x.load(index, count) + t.residual.load(index, count));
        });
        const Tensor h = t.residual ? t.total : t.x;
        const auto read = [&](Index column, int count) { return h.load(start + column, count); };
        const RowStatistics statistics = measure_row(call, team, read, [](Index, int, const Floats&) {});
        team.for_chunks(call.width, [&](Index column, int count) {
            const Floats n = rounded(statistics.normalised(read(column, count)), call.round_to);
            const Floats factor = t.weight.load_or(1, column, count) + call.weight_offset;
            t.y.store(start + column, count, n * factor + t.bias.load_or(0, column, count));
        });
    });
}

inline void row_norm_weight_gradient(Launcher& launcher, RowNorm call, RowNormBackward t, const RowStatistics* rows) {
    const Index per_part = rows_per_part(launcher, call.rows, ceiling(call.width, kChunk));
    const Index parts = ceiling(call.rows, per_part);
    const Tensor partials = parts == 1 ? t.dweight : launcher.scratch(parts * call.width);
    for_column_parts(launcher, 1, parts, call.width, [=](Index, Index part, Index column, int count) {
        Floats sum(0);
        for (Index row = part * per_part, end = sycl::min(row + per_part, call.rows); row < end; ++row) {
            const Index index = row * call.width + column;
            sum += t.grad.load(index, count) * rounded(rows[row].normalised(t.h.load(index, count)), call.round_to);
        }
        partials.store(part * call.width + column, count, sum);
    });
    if (parts > 1) sum_columns(launcher, partials, 1, parts, call.width, t.dweight);
}

// dx = (g - mean(g) - n * mean(g * n)) * inverse + total_grad, where g = grad * factor. RMSNorm has no mean(g).
inline void row_norm_backward(Launcher& launcher, RowNorm call, RowNormBackward t) {
    const Tensor scratch = launcher.scratch(call.rows * Index(sizeof(RowStatistics) / sizeof(float)));
    RowStatistics* const rows = static_cast<RowStatistics*>(scratch.data);
    launcher.for_rows(call.rows, call.width, [=](auto team, Index row) {
        const Index start = row * call.width;
        const auto read = [&](Index column, int count) { return t.h.load(start + column, count); };
        const auto scaled_grad = [&](Index column, int count) {
            return t.grad.load(start + column, count) * (t.weight.load_or(1, column, count) + call.weight_offset);
        };
        Sum<Floats> grads, products;
        const RowStatistics statistics = measure_row(call, team, read, [&](Index column, int count, const Floats& d) {
            if (!t.dx) return;
            const Floats g = scaled_grad(column, count);
            products += g * d;
            if (call.is_centred) grads += g;
        });
        if (team.is_leader()) rows[row] = statistics;
        if (t.dx && statistics.is_extreme) {
            products = {};
            team.for_chunks(call.width, [&](Index column, int count) {
                products += scaled_grad(column, count) * (read(column, count) * statistics.scale - statistics.estimate);
            });
        }
        const float mean_grad = call.is_centred ? mean_of(call, team, grads) : 0;
        const float along = (mean_of(call, team, products) - statistics.correction * mean_grad) * statistics.inverse;
        team.for_chunks(t.dx ? call.width : 0, [&](Index column, int count) {
            const Floats n = statistics.normalised(read(column, count));
            const Floats across = scaled_grad(column, count) - mean_grad - n * along;
            const Floats dx = across * statistics.inverse * statistics.scale;
            t.dx.store(start + column, count, dx + t.total_grad.load_or(0, start + column, count));
        });
    });
    if (call.wants_weight) row_norm_weight_gradient(launcher, call, t, rows);
    if (call.wants_bias) sum_columns(launcher, t.grad, 1, call.rows, call.width, t.dbias);
}

}  // namespace nd
