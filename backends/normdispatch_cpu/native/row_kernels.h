// The kernels that each normalisation of rows has, and their arguments.
#pragma once

#include "kernel_table.h"

namespace nd {

// `scale` and `bias` have the compute dtype. Optional tensors are null when absent.
struct RowForwardArgs {
    const void* x;
    const void* residual;
    const void* gate;
    const void* scale;
    const void* bias;
    void* total;
    void* y;
    Dtype x_dtype, residual_dtype, gate_dtype, total_dtype, y_dtype, round_to;
    Index width;
    Index tile_rows;
    double epsilon;
    bool stream;
    bool paired;  // total and y are bfloat16, and `scale` and `bias` have been through `pair_lanes`
    float *means, *variances;  // for each row of a centred norm, if they are wanted
};

struct RowBackwardArgs {
    const void* grad;
    const void* x;
    const void* total_grad;
    const void* gate;
    const void* scale;
    const void* bias;  // only the gate's gradient depends on it
    void* dx;
    void* dgate;
    Dtype x_dtype, grad_dtype, gate_dtype, round_to;
    Index width;
    Index tile_rows;
    double epsilon;
    bool stream;
};

// With a gate, `scratch` holds a tile of the compute dtype. When streaming with a residual, it holds one of `total`.
struct RowKernels {
    void (*forward)(const RowForwardArgs&, Index first_row, Index end_row, void* scratch);
    void (*backward)(const RowBackwardArgs&, Index first_row, Index end_row, ColumnSums dweight, ColumnSums dbias,
                     void* scratch);
};

}  // namespace nd
