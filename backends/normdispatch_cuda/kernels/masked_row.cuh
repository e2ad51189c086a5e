// One row of scores with its masks: which keys it keeps, and what is added to them.
#pragma once

#include "rows.cuh"

constexpr int kMostAxes = 6;

// Where a mask that broadcasts has the row of each row of the scores.
struct MaskLayout {
    Index element_bytes;  // 0 for a mask that is added, whose operand has a dtype
    Index value_bits;     // of an element, all but the sign of a float: -0.0 is zero
    Index key_stride;     // 0 or 1
    Index axes, extents[kMostAxes], strides[kMostAxes];  // the innermost first

    DEVICE Index offset(Index row) const {
        Index result = 0;
        UNROLLED for (int axis = 0; axis < kMostAxes; ++axis) {
            if (axis >= axes) break;
            const Index outer = axis + 1 == axes ? 0 : row / extents[axis];
            result += (row - outer * extents[axis]) * strides[axis];
            row = outer;
        }
        return result;
    }
};

struct Masks {
    // The gradient of the logits goes to `unscaled` too, if the mask wants it. `weights` is the softmax's result.
    enum { kSource, kMask, kPadding, kWeights, kTarget, kUnscaled, kCount };
    Operands<kCount> tensors;
    Index rows, queries, keys, causal;
    double scale, lowest;
    MaskLayout mask, padding;
};

template <class T, int N>
DEVICE unsigned non_zero_of(const char* data, const MaskLayout& layout, Index start, int count) {
    const T* flags = reinterpret_cast<const T*>(data) + start;
    unsigned bits = 0;
    UNROLLED for (int i = 0; i < N; ++i) {
        if (i < count && (__ldg(flags + i * layout.key_stride) & T(layout.value_bits))) bits |= 1u << i;
    }
    return bits;
}

// A bit for each element. Not inlined: it would be most of each kernel's code.
template <int N>
__device__ __noinline__ unsigned non_zero(const char* data, Index start, int count, int element_bytes, Index value_bits,
                                          int key_stride) {
    const MaskLayout layout = {element_bytes, value_bits, key_stride};
    if (element_bytes == 1) return non_zero_of<unsigned char, N>(data, layout, start, count);
    if (element_bytes == 2) return non_zero_of<unsigned short, N>(data, layout, start, count);
    if (element_bytes == 4) return non_zero_of<unsigned, N>(data, layout, start, count);
    return non_zero_of<unsigned long long, N>(data, layout, start, count);
}

template <int N>
struct MaskedRow : Row<N> {
    Index visible;  // the keys that causality leaves
    Index mask_start, padding_start;

    DEVICE MaskedRow(const Masks& p, Index row) : Row<N>(row, p.rows, p.keys), visible(this->width) {
        if (p.causal && visible) visible = row % p.queries + 1 + p.keys - p.queries;
        mask_start = p.mask.offset(row);
        padding_start = p.padding.offset(row);
    }

    DEVICE int visible_count(Index column) const { return elements_before<N>(visible, column); }

    DEVICE unsigned keep(const Masks& p, Index column) const {
        const int count = visible_count(column);
        unsigned bits = (1u << count) - 1;
        const auto apply = [&](Operand flags, const MaskLayout& layout, Index start) {
            if (!bits || !flags.data || !layout.element_bytes) return;
            const Index first = start + column * layout.key_stride;
            bits &= non_zero<N>(flags.data, first, count, int(layout.element_bytes), layout.value_bits,
                                int(layout.key_stride));
        };
        apply(p.tensors[p.kMask], p.mask, mask_start);
        apply(p.tensors[p.kPadding], p.padding, padding_start);
        return bits;
    }

    // scores * scale + mask, rounded at each step as on every backend, and `hidden` where a key is not kept.
    DEVICE Floats<N> logits(const Masks& p, Index column, Floats<N> scores, float hidden) const {
        const Operand mask = p.tensors[p.kMask];
        const int count = visible_count(column);
        Floats<N> addend = {};
        if (count && mask.data && !p.mask.element_bytes) {
            addend = load<N>(mask, mask_start + column * p.mask.key_stride, p.mask.key_stride ? count : 1);
            UNROLLED for (int i = 1; i < N; ++i) addend[i] = p.mask.key_stride ? addend[i] : addend[0];
        }
        const unsigned bits = keep(p, column);
        UNROLLED for (int i = 0; i < N; ++i) {
            scores[i] = bits >> i & 1 ? __fadd_rn(__fmul_rn(scores[i], float(p.scale)), addend[i]) : hidden;
        }
        return scores;
    }
};
