// What each instruction set's build of kernels/ provides.
//
// Plain data only: an inline function defined here would be compiled once per instruction set,
// and the linker would keep any one of the copies for all callers.
#pragma once

#include "dtype.h"

namespace nd {

// `scale` and `bias` have the compute dtype. Optional tensors are null when absent.
struct RmsNormForwardArgs {
    const void* x;
    const void* residual;
    const void* scale;
    const void* bias;
    void* total;
    void* y;
    Dtype x_dtype, residual_dtype, total_dtype, y_dtype, round_to;
    Index width;
    Index tile_rows;
    double epsilon;
    bool stream;
    bool paired;  // total and y are bfloat16, and `scale` and `bias` have been through `pair_lanes`
};

struct RmsNormBackwardArgs {
    const void* grad;
    const void* x;
    const void* total_grad;
    const void* scale;
    void* dx;
    Dtype x_dtype, grad_dtype, round_to;
    Index width;
    Index tile_rows;
    double epsilon;
    bool stream;
};

// Column sums over a range of rows. Both arrays are a row wide, or null if the sum is not wanted.
struct ColumnSums {
    double* sums;  // the result
    void* recent;  // scratch of the compute dtype
};

// Rows whose statistics are found together, so that their reductions and square roots overlap.
constexpr Index kMaxTileRows = 16;

constexpr Index kPairedWidthMultiple = 32;

struct KernelTable {
    // target[i] = source[i] + offset, in the compute dtype of `dtype`.
    void (*widen)(const void* source, Dtype dtype, double offset, Index count, void* target);
    // Puts values in the lane order in which bfloat16 is cheapest. `count` is a multiple of kPairedWidthMultiple.
    void (*pair_lanes)(float* values, Index count);
    // target[i] = sums[i] + sums[stride + i] + ..., added in that order. Overwrites sums[0, count).
    void (*merge_sums)(double* sums, Index parts, Index stride, Index count, Dtype dtype, void* target);
    // `tile` is scratch for one tile of `total`; it is used only when streaming with a residual.
    void (*rms_norm_forward)(const RmsNormForwardArgs&, Index first_row, Index end_row, void* tile);
    void (*rms_norm_backward)(const RmsNormBackwardArgs&, Index first_row, Index end_row, ColumnSums dweight,
                              ColumnSums dbias);
};

}  // namespace nd
