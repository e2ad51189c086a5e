// What is fixed for all mask_add or masked_softmax calls of one signature, and how a call is split over threads.
#pragma once

#include "mask_reader.h"
#include "table.h"

namespace nd {

// Tensors are contiguous and not empty. Null stands for one that is absent, or a gradient that is not wanted.
struct MaskPlan {
    MaskGeometry geometry;
    double scale;
    int max_threads;

    Index elements() const { return geometry.rows * geometry.keys; }

    void add_forward(const void* scores, MaskData masks, void* y) const;
    void add_backward(const void* grad, MaskData masks, void* dscores, void* dmask) const;
    void softmax_forward(const void* scores, MaskData masks, void* y) const;
    void softmax_backward(const void* grad, const void* y, void* dscores, void* dmask) const;

private:
    struct Job;

    Job job(MaskKernel MaskKernels::*kernel, const void* source, const void* y, MaskData masks, void* target) const;
    void run_by_tiles(const Job& job, Index kernel_scratch_bytes) const;
    void run_by_mask_rows(const Job& job, void* dmask) const;
};

}  // namespace nd
