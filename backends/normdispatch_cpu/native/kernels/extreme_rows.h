// The slow way of RMSNorm and LayerNorm, for a row whose squares overflow or underflow. It works in float64, on
// rescaled values. A row that is not finite comes out as NaN.
#pragma once

#include "../rescaling.h"
#include "../row_kernels.h"
#include "parameters.h"

namespace nd::ND_ISA {

// Has a bit for each row of a tile that must take the slow way.
template <class Norm>
ND_INLINE unsigned extreme_rows(const Norm& norm, Index rows) {
    static_assert(kMaxTileRows <= 32);
    unsigned found = 0;
    for (Index row = 0; row < rows; ++row) {
        if (__builtin_expect(is_extreme<typename Norm::Value>(norm.inverse(row)), false)) found |= 1u << row;
    }
    return found;
}

// Part of a row, in float64.
template <class C>
struct Piece {
    static constexpr Index most = 256;
    Index count;
    double values[most];

    Piece(const void* tensor, Dtype dtype, Index first, Index size) : count(size) {
        C widened[most];
        widen(static_cast<const char*>(tensor) + first * size_of(dtype), dtype, 0, count, widened);
        for (Index i = 0; i < count; ++i) values[i] = widened[i];
    }

    double& operator[](Index i) { return values[i]; }

    void write(void* tensor, Dtype dtype, Index first) {
        merge_sums(values, 1, 0, count, dtype, static_cast<char*>(tensor) + first * size_of(dtype));
    }

    Piece rounded(Dtype dtype) {
        if (size_of(dtype) >= Index(sizeof(C))) return *this;
        C narrowed[most] = {};
        write(narrowed, dtype, 0);
        return {narrowed, dtype, 0, count};
    }
};

template <class C, bool Centred>
class ExtremeRow {
public:
    // The row starts at element `first` of h.
    ExtremeRow(const void* h, Dtype dtype, Index first, Index width, double epsilon)
        : h_(h), dtype_(dtype), first_(first), width_(width) {
        double lowest = __builtin_inf(), highest = -lowest;
        const double zero_if_finite = mean_of([&](double value) {
            lowest = value < lowest ? value : lowest;
            highest = value > highest ? value : highest;
            return value * 0;
        });
        if (zero_if_finite != 0) return;
        rescaling_ = rescaling_for(lowest, highest, epsilon, Centred);
        if (Centred) {
            centre_ = mean_of([&](double value) { return distance(value); });
            excess_ = mean_of([&](double value) { return distance(value); });
        }
        const double variance = mean_of([&](double value) { return distance(value) * distance(value); });
        inverse_ = 1 / __builtin_sqrt(variance + epsilon * rescaling_.scale * rescaling_.scale);
    }

    void forward(const RowForwardArgs& args, Index row) const {
        const C *scale = static_cast<const C*>(args.scale), *bias = static_cast<const C*>(args.bias);
        for_each_piece([&](Index column, Index count) {
            Piece<C> y = normalised(column, count).rounded(args.round_to);
            for (Index i = 0; i < count; ++i) {
                const Index own = args.paired ? paired_position(column + i) : column + i;
                y[i] = y[i] * scale[own] + (bias ? bias[own] : 0);
            }
            y.write(args.y, args.y_dtype, row * width_ + column);
        });
    }

    // `grad` starts at this row.
    void backward(const RowBackwardArgs& args, const void* grad, Dtype grad_dtype, C* dweight, C* dbias) const {
        const C* scale = static_cast<const C*>(args.scale);
        double mean_grad = 0, projection = 0;
        for_each_piece([&](Index column, Index count) {
            Piece<C> g(grad, grad_dtype, column, count), n = normalised(column, count), used = n.rounded(args.round_to);
            double sum = 0, product = 0;
            for (Index i = 0; i < count; ++i) {
                if (dweight) dweight[column + i] += C(g[i] * used[i]);
                if (dbias) dbias[column + i] += C(g[i]);
                sum += g[i] * scale[column + i];
                product += g[i] * scale[column + i] * n[i];
            }
            if (Centred) mean_grad += sum / width_;
            projection += product / width_;
        });
        if (!args.dx) return;
        for_each_piece([&](Index column, Index count) {
            Piece<C> dx(grad, grad_dtype, column, count), n = normalised(column, count);
            for (Index i = 0; i < count; ++i) {
                dx[i] = (dx[i] * scale[column + i] - mean_grad - n[i] * projection) * inverse_ * rescaling_.scale;
            }
            if (args.total_grad) {
                Piece<C> added(args.total_grad, dtype_, first_ + column, count);
                for (Index i = 0; i < count; ++i) dx[i] += added[i];
            }
            dx.write(args.dx, dtype_, first_ + column);
        });
    }

private:
    // Where `pair_lanes` puts a column.
    static Index paired_position(Index column) {
        const Index lane = column % Pack<float>::size;
        return column - lane + lane / 2 + lane % 2 * kFloatLanes;
    }

    template <class Body>
    void for_each_piece(Body body) const {
        for (Index i = 0; i < width_; i += Piece<C>::most) body(i, smaller(Piece<C>::most, width_ - i));
    }

    template <class Term>
    double mean_of(Term term) const {
        double total = 0;
        for_each_piece([&](Index column, Index count) {
            Piece<C> h(h_, dtype_, first_ + column, count);
            double sum = 0;
            for (Index i = 0; i < count; ++i) sum += term(h[i]);
            total += sum;
        });
        return total / width_;
    }

    double distance(double value) const { return (value - rescaling_.origin) * rescaling_.scale - centre_ - excess_; }

    Piece<C> normalised(Index column, Index count) const {
        Piece<C> n(h_, dtype_, first_ + column, count);
        for (Index i = 0; i < count; ++i) n[i] = distance(n[i]) * inverse_;
        return n;
    }

    const void* h_;
    Dtype dtype_;
    Index first_, width_;
    Rescaling rescaling_{0, 1};
    double centre_ = 0, excess_ = 0, inverse_ = __builtin_nan("");  // the mean is centre + excess
};

}  // namespace nd::ND_ISA
