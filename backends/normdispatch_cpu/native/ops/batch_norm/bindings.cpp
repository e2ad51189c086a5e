#include "binding.h"
#include "plan.h"

namespace nd {
namespace {

BatchNormPlan make_plan(Index outer, Index channels, Index inner, Dtype x, Dtype mean, Dtype variance, Dtype weight,
                        Dtype bias, Dtype dweight, Dtype dbias, int max_threads) {
    const BatchNormPlan plan{{outer, channels, inner, x}, mean, variance, weight, bias, dweight, dbias, max_threads};
    plan.validate();
    return plan;
}

void normalise(const BatchNormPlan& plan, In x, In mean, In variance, In weight, In bias, double epsilon, Out y) {
    plan.normalise(x, {mean, variance, epsilon}, weight, bias, y);
}

void sums(const BatchNormPlan& plan, In x, In grad, In mean, In variance, double epsilon, Out dweight, Out dbias) {
    plan.sums(x, grad, {mean, variance, epsilon}, dweight, dbias);
}

void input_gradient(const BatchNormPlan& plan, In x, In grad, In mean, In variance, In weight, In dweight, In dbias,
                    double epsilon, double count, Out dx) {
    plan.input_gradient(x, grad, {mean, variance, epsilon}, weight, dweight, dbias, count, dx);
}

Index training_backward(const BatchNormPlan& plan, In x, In grad, In mean, In variance, In weight, double epsilon,
                        Out dx, Out dweight, Out dbias) {
    return plan.training_backward(x, grad, {mean, variance, epsilon}, weight, dx, dweight, dbias);
}

const Binding binding([](Module& module) {
    module.function("blend_running", blend_running);
    module
        .plan("BatchNormPlan", make_plan, "outer", "channels", "inner", "x", "mean", "variance", "weight", "bias",
              "dweight", "dbias", "max_threads")
        .method("moments", &BatchNormPlan::moments)
        .method("normalise", normalise)
        .method("sums", sums)
        .method("input_gradient", input_gradient)
        .method("training", &BatchNormPlan::training)
        .method("training_backward", training_backward);
});

}  // namespace
}  // namespace nd
