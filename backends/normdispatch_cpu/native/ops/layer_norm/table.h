// LayerNorm's kernels.
#pragma once

#include "row_kernels.h"

namespace nd {

ND_DECLARE_KERNELS(RowKernels, layer_norm_kernels)

}  // namespace nd
