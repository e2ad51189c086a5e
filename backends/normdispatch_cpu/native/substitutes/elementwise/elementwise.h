#pragma once

#include "dtype.h"

namespace nd {

// Converts contiguous values between float32 and the half types.
void convert(const void* source, Dtype dtype, Index count, void* target, Dtype target_dtype, int max_threads);

}  // namespace nd
