// Our masked softmax, without a mask, behind Paddle's softmax along the last axis.
#include <algorithm>
#include <optional>

#include "ops/masks/plan.h"
#include "substitutes.h"

namespace nd {
namespace {

std::optional<MaskPlan> plan_of(const Request& request) {
    const Array& x = request.inputs[0];
    const double axis = request.attributes[0].number;
    if (x.rank < 1 || (axis != -1 && axis != x.rank - 1) || !are_alike(request, request.input_count))
        return std::nullopt;
    if (request.outputs[0].size != x.size || request.inputs[request.input_count - 1].size != x.size)
        return std::nullopt;
    const Index keys = x.dims[x.rank - 1];
    return MaskPlan{{{x.size / keys, keys}, dtype_of(x), false, {}, {}, {}}, 1, request.max_threads};
}

// Ours gives zeros for a row that is all -inf, and Paddle's gives NaN. All bits set are a NaN in each dtype.
template <class Bits>
void mark_empty_rows(Bits* y, Index rows, Index keys) {
    for (Bits* row = y; row < y + rows * keys; row += keys) {
        if (!row[keys - 1] && std::none_of(row, row + keys, [](Bits it) { return it; }))
            std::fill_n(row, keys, Bits(-1));
    }
}

bool softmax(Request& request) {
    const auto plan = plan_of(request);
    if (!plan) return false;
    request.accept();
    const Array& y = request.outputs[0];
    plan->softmax_forward(request.inputs[0].data, {}, y.data);
    const Index rows = plan->geometry.rows, keys = plan->geometry.keys;
    y.item_bytes == 2 ? mark_empty_rows(static_cast<std::uint16_t*>(y.data), rows, keys)
                      : mark_empty_rows(static_cast<std::uint32_t*>(y.data), rows, keys);
    return true;
}

bool softmax_grad(Request& request) {
    const auto plan = plan_of(request);
    if (!plan) return false;
    request.accept();
    plan->softmax_backward(request.inputs[1].data, request.inputs[0].data, request.outputs[0].data, nullptr);
    return true;
}

const Offered offered[] = {{"softmax", "t:n:t", kFloats, softmax, kInPlace},
                           {"softmax_grad", "tt:n:t", kFloats, softmax_grad}};

}  // namespace
}  // namespace nd
