// The kernels of masked_mean. Each takes a run of elements, and their flags from `flag_nonzero`.
#pragma once

#include "kernel_table.h"

namespace nd {

struct Selection {
    double sum, count;
};

// The part of a mask that the next run will need. It is fetched meanwhile, so that both are read from memory at once.
struct UpcomingMask {
    const char* data;
    Index bytes_per_value;  // 0 for a mask that is broadcast
};

// A run is short enough for float32 to count it exactly.
struct MaskedMeanKernels {
    Selection (*sum)(const void* values, Dtype dtype, const void* flags, Index length, UpcomingMask);
    double (*count)(Dtype dtype, const void* flags, Index length);
    // Writes `share` where flagged, and zero elsewhere.
    void (*spread)(double share, Dtype dtype, const void* flags, Index length, void* target, bool stream);
};

ND_DECLARE_KERNELS(MaskedMeanKernels, masked_mean_kernels)

}  // namespace nd
