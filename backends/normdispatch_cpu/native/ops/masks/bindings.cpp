#include "binding.h"
#include "plan.h"

namespace nd {
namespace {

// A mask's shape at the rank of the scores, the bytes of an element, and whether it is a float.
using MaskSpec = std::optional<std::tuple<Shape, int, bool>>;

std::optional<MaskLayout> mask_layout(const Shape& scores, const MaskSpec& spec) {
    if (!spec) return std::nullopt;
    const auto& [shape, bytes, floating] = *spec;
    return MaskLayout(scores, shape, {bytes, floating});
}

MaskPlan make_plan(Shape shape, Dtype dtype, MaskSpec mask, std::optional<Dtype> added, MaskSpec padding, bool causal,
                   double scale, int max_threads) {
    return {{shape, dtype, causal, mask_layout(shape, mask), added, mask_layout(shape, padding)}, scale, max_threads};
}

void add_forward(const MaskPlan& plan, In scores, In mask, In padding, Out y) {
    plan.add_forward(scores, {mask, padding}, y);
}

void add_backward(const MaskPlan& plan, In grad, In mask, In padding, Out dscores, Out dmask) {
    plan.add_backward(grad, {mask, padding}, dscores, dmask);
}

void softmax_forward(const MaskPlan& plan, In scores, In mask, In padding, Out y) {
    plan.softmax_forward(scores, {mask, padding}, y);
}

const Binding binding([](Module& module) {
    module.plan("MaskPlan", make_plan, "shape", "dtype", "mask", "added", "padding", "causal", "scale", "max_threads")
        .method("add_forward", add_forward)
        .method("add_backward", add_backward)
        .method("softmax_forward", softmax_forward)
        .method("softmax_backward", &MaskPlan::softmax_backward);
});

}  // namespace
}  // namespace nd
