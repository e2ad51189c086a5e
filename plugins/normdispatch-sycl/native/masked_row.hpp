// One row of scores with its masks: which keys it keeps, and what is added to them.
#pragma once

#include "tensor.hpp"

namespace nd {

constexpr int kMostAxes = 9;  // Paddle's highest rank

struct Mask {
    Index flag_bytes;  // of an element; 0 for a mask that is added
    Index is_float;
    Index shape[kMostAxes];
};

struct Masked {
    Index rank, shape[kMostAxes];
    Mask mask, padding;  // of the scores' rank
    Index causal, wants_mask;
    float scale, lowest;

    Index keys() const { return shape[rank - 1]; }
    Index queries() const { return shape[rank - 2]; }

    Index rows() const {
        Index count = 1;
        for (Index axis = 0; axis + 1 < rank; ++axis) count *= shape[axis];
        return count;
    }
};

// Where a mask that broadcasts has one row of the scores.
class MaskRow {
public:
    MaskRow(const Masked& call, const Mask& mask, Tensor tensor, Index row)
        : tensor_(tensor), flag_bytes_(int(mask.flag_bytes)), is_float_(mask.is_float) {
        if (!tensor) return;
        Index stride = mask.shape[call.rank - 1];
        key_stride_ = stride > 1;
        for (Index axis = call.rank - 2; axis >= 0; --axis) {
            if (mask.shape[axis] > 1) start_ += row % call.shape[axis] * stride;
            row /= call.shape[axis];
            stride *= mask.shape[axis];
        }
    }

    Floats addend(Index column, int count) const {
        if (!tensor_ || flag_bytes_) return Floats(0);
        return key_stride_ ? tensor_.load(start_ + column, count) : Floats(tensor_.at(start_));
    }

    Lanes keep(Index column, int count) const {
        if (!tensor_ || !flag_bytes_) return Lanes(-1);
        if (flag_bytes_ == 1) return non_zero<std::uint8_t>(column, count);
        if (flag_bytes_ == 2) return non_zero<std::uint16_t>(column, count);
        return flag_bytes_ == 4 ? non_zero<std::uint32_t>(column, count) : non_zero<std::uint64_t>(column, count);
    }

private:
    template <class T>
    Lanes non_zero(Index column, int count) const {
        const T* flags = static_cast<const T*>(tensor_.data) + start_ + column * key_stride_;
        Lanes lanes(0);
#pragma unroll
        for (int i = 0; i < kChunk; ++i) {
            if (i < count && T(flags[i * key_stride_] << is_float_)) lanes[i] = -1;  // without its sign, -0.0 is zero
        }
        return lanes;
    }

    Tensor tensor_;
    int flag_bytes_, is_float_, key_stride_ = 0;
    Index start_ = 0;
};

class MaskedRow {
public:
    const Index start, visible;  // the latter counts the keys that causality leaves

    MaskedRow(const Masked& call, Tensor mask, Tensor padding, Index row)
        : start(row * call.keys()),
          visible(call.causal ? row % call.queries() + 1 + call.keys() - call.queries() : call.keys()),
          mask_(call, call.mask, mask, row),
          padding_(call, call.padding, padding, row),
          scale_(call.scale) {}

    Lanes keep(Index column) const {
        const int count = elements_before(visible, column);
        return first_lanes(count) & mask_.keep(column, count) & padding_.keep(column, count);
    }

    // scores * scale + mask, and `hidden` where a key is not kept.
    Floats logits(Tensor scores, Index column, float hidden) const {
        const int count = elements_before(visible, column);
        return where(keep(column), scores.load(start + column, count) * scale_ + mask_.addend(column, count), hidden);
    }

private:
    MaskRow mask_, padding_;
    float scale_;
};

}  // namespace nd
