// Kernels that compute each value from those at the same place.
#pragma once

#include "kernel_table.h"

namespace nd {

// With x and y the operands, and p and q two numbers. A gradient's operands are a value and the incoming gradient.
enum class Formula {
    copy,
    add,
    subtract,
    multiply,
    divide,
    scale_then_shift,  // x * p + q
    shift_then_scale,  // (x + q) * p
    square,
    cube,
    relu,
    relu_grad,
    gelu,
    gelu_grad,
    tanh_gelu,
    tanh_gelu_grad,
    silu,
    silu_grad,
    swiglu,  // silu(x) * y
    tanh,
};

struct Operand {
    const void* data;
    Index row_stride;
    bool is_constant;  // It has one value for a whole row.
};

// Only `copy` takes two dtypes. The target may be an operand.
struct MapArgs {
    Formula formula;
    Dtype dtype, target_dtype;
    Operand x, y;
    void* target;
    Index target_stride, rows, width;
    float p, q;
};

// All are float32, and each result may be in the place of its input.
struct AdamArgs {
    const float *parameter, *grad, *mean, *square;
    float *new_parameter, *new_mean, *new_square;
    float beta1, beta2, decay, rate, epsilon;  // The last two have been corrected for the moments' bias.
};

struct ElementwiseKernels {
    void (*map)(const MapArgs&);
    void (*adam)(const AdamArgs&, Index first, Index end);
    // target[column][row] = source[row][column], for items of four bytes.
    void (*transpose)(const void* source, Index source_stride, Index rows, Index columns, void* target,
                      Index target_stride);
};

ND_DECLARE_KERNELS(ElementwiseKernels, elementwise_kernels)

}  // namespace nd
