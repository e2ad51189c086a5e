#include "binding.h"
#include "plan.h"

namespace nd {
namespace {

GroupNormPlan make_plan(Index batch, Index channels, Index positions, Index groups, bool channels_last, bool silu,
                        Dtype x, Dtype weight, Dtype bias, double epsilon, int max_threads) {
    // With one position both layouts are the same, and channels first takes many samples at once.
    const GroupNormPlan plan{batch, channels, positions, groups, channels_last && positions > 1, silu,
                             x, weight, bias, epsilon, max_threads};
    plan.validate();
    return plan;
}

const Binding binding([](Module& module) {
    module
        .plan("GroupNormPlan", make_plan, "batch", "channels", "positions", "groups", "channels_last", "silu", "x",
              "weight", "bias", "epsilon", "max_threads")
        .method("forward", &GroupNormPlan::forward)
        .method("backward", &GroupNormPlan::backward);
});

}  // namespace
}  // namespace nd
