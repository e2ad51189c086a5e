// Paddle's layer_norm and group_norm kernels, with the faults that its own have when an input is absent or frozen.
#pragma once

#include <functional>

#include "values.h"

namespace {

// Both norms have sets of values that share their statistics, and an index into the parameters for each value.
struct Norm {
    int64_t sets;
    std::function<int64_t(int64_t)> set_of, parameter_of;

    Values mean_of(const Values& values) const {
        Values means(sets);
        for (size_t i = 0; i < values.size(); ++i) means[set_of(i)] += values[i] * sets / values.size();
        return means;
    }

    // Normalises `values` in place, and returns the inverse spreads.
    Values normalise(Values& values, double epsilon) const {
        const Values means = mean_of(values);
        Values squares = values;
        for (size_t i = 0; i < values.size(); ++i) squares[i] = std::pow(values[i] -= means[set_of(i)], 2);
        Values inverse = mean_of(squares);
        for (int64_t set = 0; is_cuda_port && set < sets; ++set) {  // CUDA's kernels sum raw squares in float32.
            const float square_of_mean = means[set] * means[set];
            inverse[set] = std::max(float(inverse[set] + square_of_mean) - square_of_mean, 0.0f);
        }
        for (double& value : inverse) value = 1 / std::sqrt(value + epsilon);
        for (size_t i = 0; i < values.size(); ++i) values[i] *= inverse[set_of(i)];
        return inverse;
    }

    void forward(const Context& context, const Dense& x, const Optional& scale, const Optional& shift, double epsilon,
                 Dense* y, Dense* mean, Dense* variance) const {
        PD_CHECK(scale && shift, "a parameter is absent");
        Values values = read(x);
        const Values weight = read(*scale), bias = read(*shift), inverse = normalise(values, epsilon);
        for (size_t i = 0; i < values.size(); ++i) values[i] = values[i] * weight[parameter_of(i)] + bias[parameter_of(i)];
        write(context, values, x.dtype(), y);
        for (Dense* statistic : {mean, variance}) write(context, inverse, DataType::FLOAT32, statistic);
    }

    void backward(const Context& context, const Dense& x, const Optional& scale, const Dense& grad, double epsilon,
                  Dense* dx, Dense* dscale, Dense* dshift) const {
        PD_CHECK(dx && dscale && dshift, "the tensor to allocate is nullptr");
        Values n = read(x), g = read(grad), products = g;
        const Values weight = read(*scale), inverse = normalise(n, epsilon);
        Values dweight(weight.size()), dbias(weight.size());
        for (size_t i = 0; i < n.size(); ++i) {
            dweight[parameter_of(i)] += g[i] * n[i];
            dbias[parameter_of(i)] += g[i];
            products[i] = (g[i] *= weight[parameter_of(i)]) * n[i];
        }
        const Values mean = mean_of(g), along = mean_of(products);
        for (size_t i = 0; i < n.size(); ++i) g[i] = (g[i] - mean[set_of(i)] - n[i] * along[set_of(i)]) * inverse[set_of(i)];
        write(context, g, x.dtype(), dx);
        write(context, dweight, x.dtype(), dscale);
        write(context, dbias, x.dtype(), dshift);
    }
};

Norm rows_of(const Dense& x) {
    const int64_t width = width_of(x);
    return {x.numel() / width, [=](int64_t i) { return i / width; }, [=](int64_t i) { return i % width; }};
}

Norm groups_of(const Dense& x, int groups, const std::string& layout) {
    PD_CHECK(x.dims().size() == 4, "x must be an image");
    const int64_t channels = layout == "NHWC" ? width_of(x) : x.dims()[1], sample = x.numel() / x.dims()[0];
    const int64_t inner = layout == "NHWC" ? 1 : sample / channels;
    const auto channel_of = [=](int64_t i) { return i / inner % channels; };
    const auto set_of = [=](int64_t i) { return i / sample * groups + channel_of(i) / (channels / groups); };
    return {x.dims()[0] * groups, set_of, channel_of};
}

void layer_norm(const Context& context, const Dense& x, const Optional& scale, const Optional& shift, float epsilon, int,
                Dense* y, Dense* mean, Dense* variance) {
    launched += "layer_norm ";
    PD_CHECK(vendor != "sdaa" || (epsilon > 0 && scale->dtype() == DataType::FLOAT32), "it reads float32 parameters");
    rows_of(x).forward(context, x, scale, shift, epsilon, y, mean, variance);
}

void layer_norm_grad(const Context& context, const Dense& x, const Optional& scale, const Optional&, const Dense&,
                     const Dense&, const Dense& grad, float epsilon, int, Dense* dx, Dense* dscale, Dense* dshift) {
    launched += "layer_norm_grad ";
    PD_CHECK(vendor != "gcu", "Unimplemented: the backward is only registered");
    rows_of(x).backward(context, x, scale, grad, vendor == "npu" ? 0 : epsilon, dx, dscale, dshift);
}

void group_norm(const Context& context, const Dense& x, const Optional& scale, const Optional& shift,
                GROUP_NORM_EPSILON epsilon, int groups, const std::string& layout, Dense* y, Dense* mean,
                Dense* variance) {
    launched += "group_norm ";
    groups_of(x, groups, layout).forward(context, x, scale, shift, epsilon, y, mean, variance);
}

// npu and sdaa declare a float epsilon, whatever Paddle passes.
void group_norm_of_a_float(const Context& context, const Dense& x, const Optional& scale, const Optional& shift,
                           float epsilon, int groups, const std::string& layout, Dense* y, Dense* mean,
                           Dense* variance) {
    const int64_t channels = scale->numel();
    const bool is_wide = x.dtype() == DataType::FLOAT32;
    const int64_t most = channels % 16 ? (is_wide ? 9216 : 13824) : (is_wide ? 6656 : 9216);
    PD_CHECK(vendor != "sdaa" || channels <= most, "there are too many channels");
    group_norm(context, x, scale, shift, epsilon, groups, layout, y, mean, variance);
}

void group_norm_grad(const Context& context, const Dense& x, const Optional& scale, const Optional&, const Dense&,
                     const Dense&, const Dense&, const Dense& grad, GROUP_NORM_EPSILON epsilon, int groups,
                     const std::string& layout, Dense* dx, Dense* dscale, Dense* dshift) {
    launched += "group_norm_grad ";
    groups_of(x, groups, layout).backward(context, x, scale, grad, epsilon, dx, dscale, dshift);
    if (vendor != "npu") return;
    // It recovers the normalised values by dividing y by the weight, and takes them for 0 where that is 0.
    const Values weight = read(*scale);
    Values dweight = read(*dscale);
    for (size_t i = 0; i < weight.size(); ++i) dweight[i] *= weight[i] != 0;
    store(dweight, *dscale);
}

void rsqrt_five_percent_off(const Context& context, const Dense& x, Dense* out) {
    Values values = read(x);
    for (double& value : values) value = 1.05 / std::sqrt(value);
    write(context, values, x.dtype(), out);
}

}  // namespace
