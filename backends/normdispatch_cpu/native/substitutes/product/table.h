// The kernels of matrix products and convolutions. All sums are float32, whatever the operands are.
#pragma once

#include "kernel_table.h"

namespace nd {

// One of the strides is 1.
struct Matrix {
    const void* data;
    Dtype dtype;
    Index row_stride, column_stride;
};

// How a convolution's filter moves over the planes of an image. Each pair is for the height and the width.
struct Windows {
    Index image[2], filter[2], stride[2], padding[2], dilation[2], result[2];
};

// The planes of an image, seen as a matrix with a row for each channel and tap, and a column for each window.
// Loads may reach `before` and `after` elements from `data`, which is still inside the tensor.
struct Unfolded {
    const Windows* windows;
    Index before, after;
};

// c = a * b, or c += a * b, which needs a c of float32. If `unfolded` has windows, b is the data of an image.
struct Product {
    Matrix a, b;
    void* c;
    Dtype c_dtype;
    Index c_stride, rows, columns, depth;
    bool accumulates;
    Unfolded unfolded;
};

struct Range {
    Index first, end;
};

// So many terms are summed in registers. It does not follow the caches, so that they cannot change a result.
constexpr Index kDepthBlock = 384;
// A product of no more rows is bound by reading b, and packs nothing.
constexpr Index kFewRows = 4;

// The windows `pixels` of some channels, beside a float32 matrix that has a row for each channel and tap.
struct Patches {
    const void* image;
    Dtype dtype;
    Unfolded unfolded;
    Range channels, pixels;
};

struct ProductKernels {
    Index tile_rows, tile_columns;
    Index (*scratch_bytes)(const Product&, Index rows, Index columns);
    void (*multiply)(const Product&, Range rows, Range columns, void* scratch);
    // These take few rows, with an `a` of contiguous float32. The first writes the sums of some terms in float32, and
    // is for a b whose rows are contiguous. The second writes whole sums, and is for one whose columns are.
    void (*add_rows)(const Product&, Range terms, Range columns, float* sums, Index stride);
    void (*dot_columns)(const Product&, Range columns, float* sums, Index stride);

    // The scratch of these three is that of `tap_bytes`.
    Index (*tap_bytes)(const Windows&, Index pixels);
    void (*unfold)(const Patches&, float* matrix, Index stride, void* scratch);
    void (*fold)(const Patches&, const float* matrix, Index stride, float* image, void* scratch);  // It adds.
    // Each channel has one filter. Without filters, it takes the largest value of each window.
    void (*slide)(const Patches&, const float* filters, void* result, void* scratch);
};

ND_DECLARE_KERNELS(ProductKernels, product_kernels)

}  // namespace nd
