// mask_add and masked_softmax. D is the dtype of the scores.
#include "masked_row.cuh"

DEVICE float minus_infinity() { return __uint_as_float(0xff800000u); }

// Calls visit(column, chunk) for each of this thread's chunks, with several loads in flight.
template <Dtype D, class Visit>
DEVICE void for_visible_chunks(const Masks& p, const MaskedRow<kPerChunk<D>>& row, Visit visit) {
    for (Index first = 0; first < row.width; first += kKept * row.step()) {
        Chunk chunks[kKept];
        UNROLLED for (int item = 0; item < kKept; ++item) {
            const Index column = first + row.column(item);
            chunks[item] = load_chunk<D>(p.tensors[p.kSource], row.start + column, row.visible_count(column));
        }
        UNROLLED for (int item = 0; item < kKept; ++item) visit(first + row.column(item), unpack<D>(chunks[item]));
    }
}

template <Dtype D>
DEVICE void write_gradient(const Masks& p, const Row<kPerChunk<D>>& row, Index column, Floats<kPerChunk<D>> values) {
    if (p.tensors[p.kUnscaled].data) store(p.tensors[p.kUnscaled], row.start + column, row.count(column), values);
    if (!p.tensors[p.kTarget].data) return;
    UNROLLED for (int i = 0; i < kPerChunk<D>; ++i) values[i] *= float(p.scale);
    store_chunk<D>(p.tensors[p.kTarget], row.start + column, row.count(column), pack<D>(values));
}

template <Dtype D>
DEVICE void mask_add_forward(const Masks& p) {
    constexpr int N = kPerChunk<D>;
    const MaskedRow<N> row(p, row_of_thread());
    const float lowest = float(p.lowest);
    for_visible_chunks<D>(p, row, [&](Index column, const Floats<N>& scores) {
        Floats<N> y = row.logits(p, column, scores, lowest);
        UNROLLED for (int i = 0; i < N; ++i) y[i] = y[i] < lowest ? lowest : y[i];  // fmaxf would drop a NaN
        store_chunk<D>(p.tensors[p.kTarget], row.start + column, row.count(column), pack<D>(y));
    });
}

template <Dtype D>
DEVICE void mask_add_backward(const Masks& p) {
    constexpr int N = kPerChunk<D>;
    const MaskedRow<N> row(p, row_of_thread());
    for_visible_chunks<D>(p, row, [&](Index column, Floats<N> grad) {
        const unsigned bits = row.keep(p, column);
        UNROLLED for (int i = 0; i < N; ++i) grad[i] = bits >> i & 1 ? grad[i] : 0;
        write_gradient<D>(p, row, column, grad);
    });
}

template <int N>
DEVICE float largest_of(const Floats<N>& values, float largest) {
    UNROLLED for (int i = 0; i < N; ++i) largest = fmaxf(largest, values[i]);
    return largest;
}

// Turns logits into exp(logit - largest), and returns their sum.
template <int N>
DEVICE float exponentiate(Floats<N>& values, float largest) {
    float sum = 0;
    UNROLLED for (int i = 0; i < N; ++i) sum += values[i] = expf(values[i] - largest);
    return sum;
}

template <Dtype D>
DEVICE void masked_softmax_forward(const Masks& p) {
    constexpr int N = kPerChunk<D>;
    const MaskedRow<N> row(p, row_of_thread());
    const auto read = [&](Index column) {
        return load_chunk<D>(p.tensors[p.kSource], row.start + column, row.visible_count(column));
    };
    const auto logits = [&](Index column, const Chunk& chunk) {
        return row.logits(p, column, unpack<D>(chunk), minus_infinity());
    };

    Chunk chunks[kKept];
    Floats<N> kept[kKept];
    float largest = -3.402823466e38f;  // finite, so that a row of -inf has powers of 0 and not NaN
    UNROLLED for (int item = 0; item < kKept; ++item) chunks[item] = read(row.column(item));
    UNROLLED for (int item = 0; item < kKept; ++item) {
        kept[item] = logits(row.column(item), chunks[item]);
        largest = largest_of(kept[item], largest);
    }
    for (Index column = row.column(kKept); column < row.visible; column += row.step()) {
        largest = largest_of(logits(column, read(column)), largest);
    }
    largest = reduce_row(largest, Largest());

    float sum = 0;
    UNROLLED for (int item = 0; item < kKept; ++item) sum += exponentiate(kept[item], largest);
    LongSum long_sum = sum;
    for (Index column = row.column(kKept); column < row.visible; column += row.step()) {
        Floats<N> values = logits(column, read(column));
        long_sum += exponentiate(values, largest);
    }
    const float inverse = 1 / reduce_row(float(long_sum));

    const auto write = [&](Index column, Floats<N> powers) {
        UNROLLED for (int i = 0; i < N; ++i) powers[i] = powers[i] == 0 ? 0 : powers[i] * inverse;
        store_chunk<D>(p.tensors[p.kTarget], row.start + column, row.count(column), pack<D>(powers));
    };
    UNROLLED for (int item = 0; item < kKept; ++item) write(row.column(item), kept[item]);
    for (Index column = row.column(kKept); column < row.width; column += row.step()) {
        Floats<N> values = logits(column, read(column));
        exponentiate(values, largest);
        write(column, values);
    }
}

// One chunk of y * (grad - sum(grad * y)), in which a position of weight 0 takes no part.
template <Dtype D>
struct WeightedChunk {
    static constexpr int N = kPerChunk<D>;
    Chunk grad, weights;

    DEVICE void read(const Masks& p, const Row<N>& row, Index column) {
        grad = load_chunk<D>(p.tensors[p.kSource], row.start + column, row.count(column));
        weights = load_chunk<D>(p.tensors[p.kWeights], row.start + column, row.count(column));
    }

    DEVICE Floats<N> times_grad_less(float subtrahend) const {
        Floats<N> y = unpack<D>(weights);
        const Floats<N> values = unpack<D>(grad);
        UNROLLED for (int i = 0; i < N; ++i) y[i] = y[i] == 0 ? 0 : y[i] * (values[i] - subtrahend);
        return y;
    }

    DEVICE float sum() const {
        const Floats<N> products = times_grad_less(0);
        float total = 0;
        UNROLLED for (int i = 0; i < N; ++i) total += products[i];
        return total;
    }
};

template <Dtype D>
DEVICE void masked_softmax_backward(const Masks& p) {
    const Row<kPerChunk<D>> row(row_of_thread(), p.rows, p.keys);
    WeightedChunk<D> kept[kKept], further;
    float sum = 0;
    UNROLLED for (int item = 0; item < kKept; ++item) kept[item].read(p, row, row.column(item));
    UNROLLED for (int item = 0; item < kKept; ++item) sum += kept[item].sum();
    LongSum long_sum = sum;
    for (Index column = row.column(kKept); column < row.width; column += row.step()) {
        further.read(p, row, column);
        long_sum += further.sum();
    }
    sum = reduce_row(float(long_sum));
    UNROLLED for (int item = 0; item < kKept; ++item) {
        write_gradient<D>(p, row, row.column(item), kept[item].times_grad_less(sum));
    }
    for (Index column = row.column(kKept); column < row.width; column += row.step()) {
        further.read(p, row, column);
        write_gradient<D>(p, row, column, further.times_grad_less(sum));
    }
}
