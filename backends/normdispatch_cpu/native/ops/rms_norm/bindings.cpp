#include "binding.h"
#include "plan.h"

namespace nd {
namespace {

using Optional = std::optional<Dtype>;

RmsNormPlan make_plan(Index rows, Index width, Dtype x, Dtype y, Optional weight, Optional bias, Optional residual,
                      Optional round_to, double epsilon, double weight_offset, int max_threads) {
    const RmsNormPlan plan{rows, width, x, y, weight, bias, residual, round_to, epsilon, weight_offset, max_threads};
    plan.validate();
    return plan;
}

const Binding binding([](Module& module) {
    module
        .plan("RmsNormPlan", make_plan, "rows", "width", "x", "y", "weight", "bias", "residual", "round_to", "epsilon",
              "weight_offset", "max_threads")
        .method("forward", &RmsNormPlan::forward)
        .method("backward", &RmsNormPlan::backward);
});

}  // namespace
}  // namespace nd
