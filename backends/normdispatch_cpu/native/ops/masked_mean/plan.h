// What is fixed for all masked_mean calls of one signature, and how a call is split over threads.
//
//   y = sum(values where kept) / count      dvalues = grad / count where kept, and 0 elsewhere
//
// The count of kept values is taken as at least 1.
#pragma once

#include "mask_reader.h"

namespace nd {

// Tensors are contiguous and not empty. The mask has the values' rank, which may be 0.
class MaskedMeanPlan {
public:
    MaskedMeanPlan(const Shape& values, Dtype dtype, const Shape& mask, MaskType type, int max_threads);

    Index elements() const { return broadcast_.elements; }

    void forward(const void* values, const void* mask, void* y) const;
    void backward(const void* grad, const void* mask, void* dvalues) const;

private:
    double count_kept(const KernelTable& kernels, const void* mask) const;

    template <class Body>
    void for_each_run(const KernelTable& kernels, const FlatMask& layout, const void* mask, bool streams,
                      const Body& body) const;

    FlatMask broadcast_, unbroadcast_;  // the mask over the values, and over its own elements
    Dtype dtype_;
    int max_threads_;
};

}  // namespace nd
