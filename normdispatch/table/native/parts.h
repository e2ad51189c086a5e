// A part of a large call that is itself a small call, so that a check's cost does not grow with the model.
#pragma once

#include <vector>

#include "entry.h"

namespace nd::table {

// Each axis is cut down to a few indices, which depend only on its length. So axes that go together are cut alike.
struct Part {
    using Axes = uint32_t;  // Bit 0 stands for the last axis.

    std::vector<Axes> whole_in_inputs, whole_in_outputs;
    std::vector<bool> is_complete;  // An output that sums over an axis that was cut is not.
    int64_t most_indices;
    bool omits_the_incomplete = false;  // A gradient kernel can be told not to compute those.

    bool omits(size_t output) const { return omits_the_incomplete && !is_complete[output]; }
    phi::DDim dims_of(const Tensor& tensor, Axes whole) const;
    Tensor gathered(const Tensor& tensor, Axes whole, const Context& context) const;
    int64_t size(const Tensors& call) const;
};

// It is empty if no part can stand for this call.
std::vector<Part> parts_of(const Entry& entry, const Arguments& call);

}  // namespace nd::table
