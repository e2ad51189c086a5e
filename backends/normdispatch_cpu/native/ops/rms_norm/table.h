// RMSNorm's kernels, and their arguments.
#pragma once

#include "kernel_table.h"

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

struct RmsNormKernels {
    // `tile` is scratch for one tile of `total`; it is used only when streaming with a residual.
    void (*forward)(const RmsNormForwardArgs&, Index first_row, Index end_row, void* tile);
    void (*backward)(const RmsNormBackwardArgs&, Index first_row, Index end_row, ColumnSums dweight, ColumnSums dbias);
};

ND_DECLARE_KERNELS(RmsNormKernels, rms_norm_kernels)

}  // namespace nd
