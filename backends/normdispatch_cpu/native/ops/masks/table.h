// The kernels of mask_add and masked_softmax, and their arguments.
#pragma once

#include "kernel_table.h"

namespace nd {

struct MaskArgs {
    const void* source;  // the scores, or in a backward the gradient
    const void* y;       // for the backward of softmax
    void* target;        // y, or dscores, which is null if not wanted
    Dtype dtype;
    Index keys;
    double scale;
    bool stream;
};

// `row` is in the compute dtype. The forward of softmax uses it as scratch, in whole packs. A backward
// adds each row's share of dmask to it, unless it is null.
using MaskKernel = void (*)(const MaskArgs&, const MaskTile&, void* row);

struct MaskKernels {
    MaskKernel add_forward, add_backward, softmax_forward, softmax_backward;
};

ND_DECLARE_KERNELS(MaskKernels, mask_kernels)

}  // namespace nd
