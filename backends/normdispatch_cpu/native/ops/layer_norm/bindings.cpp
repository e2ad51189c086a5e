#include "binding.h"
#include "row_plan.h"
#include "table.h"

namespace nd {
namespace {

using Optional = std::optional<Dtype>;

struct LayerNormPlan : RowPlan {};

LayerNormPlan make_plan(Index rows, Index width, Dtype x, Dtype y, Optional weight, Optional bias, Optional residual,
                        double epsilon, double weight_offset, int max_threads) {
    const RowPlan plan{layer_norm_kernels, rows, width, x, y, weight, bias, residual, /*gate=*/{}, /*round_to=*/{},
                       epsilon, weight_offset, max_threads};
    return {plan.validated()};
}

const Binding binding([](Module& module) {
    module
        .plan("LayerNormPlan", make_plan, "rows", "width", "x", "y", "weight", "bias", "residual", "epsilon",
              "weight_offset", "max_threads")
        .method("forward", forward_ungated<LayerNormPlan>)
        .method("backward", backward_ungated<LayerNormPlan>);
});

}  // namespace
}  // namespace nd
