// Paddle's fused CUDA softmaxes, with their shape rules. Like them, these make NaN of a row of -inf.
#pragma once

#include "elementwise.h"

namespace {

void softmax(double* row, int64_t keys) {
    const double largest = *std::max_element(row, row + keys);
    double sum = 0;
    for (int64_t i = 0; i < keys; ++i) sum += row[i] = std::exp(row[i] - largest);
    for (int64_t i = 0; i < keys; ++i) row[i] /= sum;
}

void check_grid(const Dense& x, int64_t most_keys) {
    PD_CHECK(x.dims().size() == 4, "x must have rank 4");
    const int64_t queries = x.dims()[2], keys = x.dims()[3];
    PD_CHECK(32 <= keys && keys <= most_keys, "the number of keys is out of range");
    PD_CHECK(queries % (keys <= 128 ? 8 : 4) == 0, "the queries do not fill the blocks");
    check_aligned(x);
}

void fused_softmax_mask(const Context& context, const Dense& x, const Dense& mask, Dense* out) {
    launched += "fused_softmax_mask ";
    check_grid(x, 8191);
    check_aligned(mask);
    const int64_t keys = width_of(x), size = x.numel();
    PD_CHECK(mask.dims() == phi::DDim({x.dims()[0], 1, x.dims()[2], keys}), "the mask has the wrong shape");
    const bool is_launched = mask.dtype() == x.dtype() || mask.dtype() == DataType::FLOAT32;
    if (!is_launched) return write(context, unwritten(x), x.dtype(), out);
    Values logits = read(x), addends = broadcast(mask, x.dims()), weights(size);
    for (int64_t i = 0; i < size; ++i) logits[i] = float(logits[i] + addends[i]);
    for (int64_t start = 0; start < size; start += keys) {
        // It moves four elements at a time, and so runs into the next row.
        const int64_t touched = std::min((keys + 3) / 4 * 4, size - start);
        std::copy_n(&logits[start], touched, &weights[start]);
        softmax(&weights[start], touched);
    }
    write(context, weights, x.dtype(), out);
}

void causal_softmax(const Context& context, const Dense& x, Dense* out) {
    launched += "causal_softmax ";
    check_grid(x, 16384);
    const int64_t keys = width_of(x);
    PD_CHECK(x.dims()[2] == keys, "there must be as many queries as keys");
    Values weights = read(x);
    for (int64_t row = 0; row < x.numel() / keys; ++row) {
        const int64_t seen = row % keys + 1;
        softmax(&weights[row * keys], seen);
        std::fill_n(weights.begin() + row * keys + seen, keys - seen, 0);
    }
    write(context, weights, x.dtype(), out);
}

void softmax_grad(const Context& context, const Dense& y, const Dense& grad, Dense* dx) {
    const int64_t keys = width_of(y);
    Values weights = read(y), g = read(grad), sums(g.size() / keys);
    for (size_t i = 0; i < g.size(); ++i) sums[i / keys] += g[i] * weights[i];
    for (size_t i = 0; i < g.size(); ++i) g[i] = weights[i] * (g[i] - sums[i / keys]);
    write(context, g, y.dtype(), dx);
}

}  // namespace
