// RMSNorm's kernels.
#pragma once

#include "row_kernels.h"

namespace nd {

ND_DECLARE_KERNELS(RowKernels, rms_norm_kernels)

}  // namespace nd
