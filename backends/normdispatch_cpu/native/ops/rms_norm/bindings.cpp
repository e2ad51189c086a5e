#include "binding.h"
#include "row_plan.h"
#include "table.h"

namespace nd {
namespace {

using Optional = std::optional<Dtype>;

struct RmsNormPlan : RowPlan {};

RmsNormPlan make_plan(Index rows, Index width, Dtype x, Dtype y, Optional weight, Optional bias, Optional residual,
                      Optional round_to, double epsilon, double weight_offset, int max_threads) {
    const RowPlan plan{rms_norm_kernels, rows, width, x, y, weight, bias, residual, /*gate=*/{}, round_to,
                       epsilon, weight_offset, max_threads};
    return {plan.validated()};
}

struct GatedRmsNormPlan : RowPlan {
    void forward(In x, In weight, In bias, In gate, Out y) const {
        normalise(x, weight, bias, nullptr, gate, y, nullptr);
    }

    void backward(In grad, In x, In weight, In bias, In gate, Out dx, Out dweight, Out dbias, Out dgate) const {
        differentiate(grad, x, weight, bias, gate, nullptr, dx, dweight, dbias, dgate);
    }
};

GatedRmsNormPlan make_gated_plan(Index rows, Index width, Dtype x, Dtype y, Optional weight, Optional bias, Dtype gate,
                                 Optional round_to, double epsilon, double weight_offset, int max_threads) {
    const RowPlan plan{rms_norm_kernels, rows, width, x, y, weight, bias, /*residual=*/{}, gate, round_to,
                       epsilon, weight_offset, max_threads};
    return {plan.validated()};
}

const Binding binding([](Module& module) {
    module
        .plan("RmsNormPlan", make_plan, "rows", "width", "x", "y", "weight", "bias", "residual", "round_to", "epsilon",
              "weight_offset", "max_threads")
        .method("forward", forward_ungated<RmsNormPlan>)
        .method("backward", backward_ungated<RmsNormPlan>);
    module
        .plan("GatedRmsNormPlan", make_gated_plan, "rows", "width", "x", "y", "weight", "bias", "gate", "round_to",
              "epsilon", "weight_offset", "max_threads")
        .method("forward", &GatedRmsNormPlan::forward)
        .method("backward", &GatedRmsNormPlan::backward);
});

}  // namespace
}  // namespace nd
