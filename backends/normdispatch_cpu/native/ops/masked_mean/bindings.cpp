#include "binding.h"
#include "plan.h"

namespace nd {
namespace {

MaskedMeanPlan make_plan(Shape shape, Dtype dtype, Shape mask_shape, int mask_bytes, bool mask_is_float,
                         int max_threads) {
    return {shape, dtype, mask_shape, {mask_bytes, mask_is_float}, max_threads};
}

const Binding binding([](Module& module) {
    module
        .plan("MaskedMeanPlan", make_plan, "shape", "dtype", "mask_shape", "mask_bytes", "mask_is_float", "max_threads")
        .method("forward", &MaskedMeanPlan::forward)
        .method("backward", &MaskedMeanPlan::backward);
});

}  // namespace
}  // namespace nd
