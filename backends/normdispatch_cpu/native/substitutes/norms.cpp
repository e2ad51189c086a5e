// Our norms behind Paddle's. Each saves what Paddle's CPU kernel does, since its second-order gradients read that.
#include <algorithm>
#include <cmath>
#include <optional>
#include <vector>

#include "columns.h"
#include "elementwise/elementwise.h"
#include "isa.h"
#include "ops/batch_norm/plan.h"
#include "ops/group_norm/plan.h"
#include "ops/layer_norm/table.h"
#include "row_plan.h"
#include "substitutes.h"

namespace nd {
namespace {

using Floats = std::vector<float>;

// An optional tensor fits too.
bool has_size(const Array& array, Index size) { return !array.is_present || (array.size == size && is_float(array)); }

bool fits(const Array& parameter, Index size) {
    return has_size(parameter, size) && bool(parameter.data) == parameter.is_present;
}

bool is_like(const Array& array, const Array& x) {
    return has_size(array, x.size) && (!array.is_present || array.type == x.type);
}

std::optional<Dtype> optional_dtype(const Array& array) {
    return array.is_present ? std::optional(dtype_of(array)) : std::nullopt;
}

void deliver(const Floats& values, const Array& output) {
    if (output.data) convert(values.data(), Dtype::float32, values.size(), output.data, dtype_of(output), 1);
}

Floats widened(const Array& array) {
    Floats values(array.data ? array.size : 0);
    if (array.data) convert(array.data, dtype_of(array), array.size, values.data(), Dtype::float32, 1);
    return values;
}

const float* data_of(const Floats& values) { return values.empty() ? nullptr : values.data(); }

BatchNormPlan channel_plan(ChannelLayout layout, int max_threads) {
    constexpr Dtype wide = Dtype::float32;
    return {layout, wide, wide, wide, wide, wide, wide, max_threads};
}

void invert(Floats& variances, double epsilon) {
    for (float& it : variances) it = float(1 / std::sqrt(it + epsilon));
}

std::optional<RowPlan> row_plan(const Request& request) {
    const Array &x = request.inputs[0], &weight = request.inputs[1], &bias = request.inputs[2];
    const int axis = int(request.attributes[1].number);
    if (axis < 0 || axis >= x.rank || !x.data || !is_float(x)) return std::nullopt;
    const Index width = product_of(x.dims, axis, x.rank);
    if (!fits(weight, width) || !has_size(bias, width) || !is_like(request.outputs[0], x)) return std::nullopt;
    return RowPlan{layer_norm_kernels,
                   x.size / width,
                   width,
                   dtype_of(x),
                   dtype_of(x),
                   optional_dtype(weight),
                   optional_dtype(bias),
                   {},
                   {},
                   {},
                   request.attributes[0].number,
                   0,
                   request.max_threads};
}

bool layer_norm(Request& request) {
    const auto plan = row_plan(request);
    const Array *inputs = request.inputs, *outputs = request.outputs;
    if (!plan || !fits(inputs[2], plan->width) || !has_size(outputs[1], plan->rows) ||
        !has_size(outputs[2], plan->rows))
        return false;
    request.accept();
    Floats mean(plan->rows), variance(plan->rows);
    plan->normalise(inputs[0].data, inputs[1].data, inputs[2].data, nullptr, nullptr, outputs[0].data, nullptr,
                    mean.data(), variance.data());
    deliver(mean, outputs[1]), deliver(variance, outputs[2]);
    return true;
}

// Paddle gives only the shape of the bias.
bool layer_norm_grad(Request& request) {
    auto plan = row_plan(request);
    const Array &x = request.inputs[0], &weight = request.inputs[1], &grad = request.inputs[5],
                *outputs = request.outputs;
    if (!plan || !grad.data || !is_like(grad, x) || !has_size(outputs[2], plan->width)) return false;
    if (outputs[1].is_present && !(weight.data && is_like(outputs[1], weight))) return false;
    plan->bias_dtype = optional_dtype(outputs[2]);
    request.accept();
    plan->differentiate(grad.data, x.data, weight.data, nullptr, nullptr, nullptr, outputs[0].data, outputs[1].data,
                        outputs[2].data, nullptr);
    return true;
}

// Instance norm has a group for each channel, and no attribute but epsilon.
template <bool IsInstance>
std::optional<GroupNormPlan> group_plan(const Request& request, const Array& bias) {
    const Array &x = request.inputs[0], &weight = request.inputs[1];
    if (x.rank < 2 || !x.data || !is_float(x) || !is_like(request.outputs[0], x)) return std::nullopt;
    const bool is_last = !IsInstance && is(request.attributes[2], "NHWC");
    const Index channels = x.dims[is_last ? x.rank - 1 : 1];
    const Index groups = IsInstance ? channels : Index(request.attributes[1].number),
                positions = x.size / x.dims[0] / channels;
    if (!IsInstance && !is_last && !is(request.attributes[2], "NCHW")) return std::nullopt;
    if (groups < 1 || channels % groups || !fits(weight, channels) || !has_size(bias, channels)) return std::nullopt;
    return GroupNormPlan{x.dims[0],
                         channels,
                         positions,
                         groups,
                         is_last,
                         false,
                         dtype_of(x),
                         Dtype::float32,
                         Dtype::float32,
                         request.attributes[0].number,
                         request.max_threads};
}

void group_moments(const GroupNormPlan& plan, const void* x, Floats& mean, Floats& variance) {
    const Index members = plan.members();
    if (!plan.channels_last) {
        return channel_plan({1, plan.batch * plan.groups, members * plan.positions, plan.dtype}, plan.max_threads)
            .moments(x, mean.data(), variance.data());
    }
    const BatchNormPlan sample = channel_plan({plan.positions, plan.groups, members, plan.dtype}, plan.max_threads);
    for (Index i = 0; i < plan.batch; ++i) {
        sample.moments(static_cast<const char*>(x) + i * sample.layout.bytes(), &mean[i * plan.groups],
                       &variance[i * plan.groups]);
    }
}

template <bool IsInstance>
bool group_norm(Request& request) {
    const Array *inputs = request.inputs, *outputs = request.outputs;
    const auto plan = group_plan<IsInstance>(request, inputs[2]);
    const Index count = plan ? plan->batch * plan->groups : 0;
    if (!plan || !fits(inputs[2], plan->channels) || !has_size(outputs[1], count) || !has_size(outputs[2], count))
        return false;
    request.accept();
    Floats mean(count), variance(count);
    group_moments(*plan, inputs[0].data, mean, variance);
    if (IsInstance) invert(variance, plan->epsilon);
    deliver(mean, outputs[1]), deliver(variance, outputs[2]);
    plan->forward(inputs[0].data, data_of(widened(inputs[1])), data_of(widened(inputs[2])), outputs[0].data);
    return true;
}

template <bool IsInstance>
bool group_norm_grad(Request& request) {
    const Array &x = request.inputs[0], &weight = request.inputs[1], &grad = request.inputs[request.input_count - 1];
    const Array* outputs = request.outputs;
    const auto plan = group_plan<IsInstance>(request, outputs[2]);
    if (!plan || !grad.data || !is_like(grad, x) || !has_size(outputs[1], plan->channels)) return false;
    request.accept();
    // Paddle may give the incoming gradient's memory to x's, and our plan needs the two apart.
    const Buffer copy(outputs[0].data == grad.data ? grad.size * grad.item_bytes : 0);
    const void* incoming = copy.data() ? std::memcpy(copy.data(), grad.data, grad.size * grad.item_bytes) : grad.data;
    Floats dweight(plan->channels), dbias(plan->channels);
    plan->backward(incoming, x.data, data_of(widened(weight)), nullptr, outputs[0].data,
                   outputs[1].data ? dweight.data() : nullptr, outputs[2].data ? dbias.data() : nullptr);
    deliver(dweight, outputs[1]), deliver(dbias, outputs[2]);
    return true;
}

std::optional<BatchNormPlan> batch_plan(const Request& request, const Value& format) {
    const Array& x = request.inputs[0];
    if (x.rank < 2 || x.rank > 5 || !x.data || !is_float(x) || !is_like(request.outputs[0], x)) return std::nullopt;
    if (!is(format, "NCHW") && !is(format, "NHWC")) return std::nullopt;
    const int axis = is(format, "NHWC") ? x.rank - 1 : 1;
    return channel_plan({product_of(x.dims, 0, axis), x.dims[axis], product_of(x.dims, axis + 1, x.rank), dtype_of(x)},
                        request.max_threads);
}

bool batch_norm(Request& request) {
    enum { kIsTest, kMomentum, kEpsilon, kFormat, kUsesRunning, kTrainsStatistics };
    const Array *inputs = request.inputs, *outputs = request.outputs;
    const auto number = [&](int it) { return request.attributes[it].number; };
    const auto plan = batch_plan(request, request.attributes[kFormat]);
    if (!plan || (number(kIsTest) && number(kTrainsStatistics))) return false;
    const Index channels = plan->layout.channels;
    const bool uses_running = number(kIsTest) || number(kUsesRunning);
    const auto fit = [&](const Array& it) { return fits(it, channels); };
    const auto can_hold = [&](const Array& it) { return has_size(it, channels); };
    if (!std::all_of(inputs + 1, inputs + 5, fit) ||
        !std::all_of(outputs + 1, outputs + (uses_running ? 3 : 5), can_hold))
        return false;
    // With one value for each channel, Paddle hands the input on and leaves the statistics alone.
    if (!uses_running && plan->elements() == channels) return false;
    request.accept();
    Floats running_mean = widened(inputs[1]), running_variance = widened(inputs[2]), mean(channels), variance(channels);
    const Floats weight = widened(inputs[3]), bias = widened(inputs[4]);
    if (uses_running) {
        plan->normalise(inputs[0].data, {running_mean.data(), running_variance.data(), number(kEpsilon)},
                        data_of(weight), data_of(bias), outputs[0].data);
    } else {
        plan->training(inputs[0].data, data_of(weight), data_of(bias), number(kEpsilon), outputs[0].data, mean.data(),
                       variance.data());
        blend_running(Dtype::float32, channels, number(kMomentum), running_mean.data(), mean.data(),
                      running_mean.data());
        blend_running(Dtype::float32, channels, number(kMomentum), running_variance.data(), variance.data(),
                      running_variance.data());
        invert(variance, number(kEpsilon));
    }
    for (const int i : {1, 2}) {
        if (!uses_running || outputs[i].data != inputs[i].data)
            deliver(i == 1 ? running_mean : running_variance, outputs[i]);
        if (can_hold(outputs[2 + i])) deliver(i == 1 ? mean : variance, outputs[2 + i]);
    }
    return true;
}

bool batch_norm_grad(Request& request) {
    enum { kEpsilon = 1, kFormat, kIsTest, kUsesRunning };
    const Array &x = request.inputs[0], &grad = request.inputs[8], *outputs = request.outputs;
    const auto plan = batch_plan(request, request.attributes[kFormat]);
    const bool uses_running = request.attributes[kIsTest].number || request.attributes[kUsesRunning].number;
    const Array* statistics = request.inputs + (uses_running ? 3 : 5);
    if (!plan || !grad.data || !is_like(grad, x) || !statistics[0].data || !statistics[1].data) return false;
    const Index channels = plan->layout.channels;
    if (!fits(statistics[0], channels) || !fits(statistics[1], channels) || !fits(request.inputs[1], channels))
        return false;
    if (!has_size(outputs[1], channels) || !has_size(outputs[2], channels)) return false;
    if (!uses_running && plan->elements() == channels) return false;
    request.accept();
    const Floats mean = widened(statistics[0]), weight = widened(request.inputs[1]);
    Floats variance = widened(statistics[1]), dweight(channels), dbias(channels);
    if (uses_running) {
        const Statistics running{mean.data(), variance.data(), request.attributes[kEpsilon].number};
        if (outputs[1].data || outputs[2].data) plan->sums(x.data, grad.data, running, dweight.data(), dbias.data());
        if (outputs[0].data)
            plan->input_gradient(x.data, grad.data, running, data_of(weight), nullptr, nullptr, 1, outputs[0].data);
    } else {
        for (float& it : variance) it = float(1 / (double(it) * it));  // It is saved as 1 / sqrt(variance + epsilon).
        plan->training_backward(x.data, grad.data, {mean.data(), variance.data(), 0}, data_of(weight), outputs[0].data,
                                dweight.data(), dbias.data());
    }
    deliver(dweight, outputs[1]), deliver(dbias, outputs[2]);
    return true;
}

const Offered offered[] = {
    {"layer_norm", "too:nn:ttt", kFloats, layer_norm},
    {"layer_norm_grad", "toottt:nn:ttt", kFloats, layer_norm_grad},
    {"group_norm", "too:nns:ttt", kFloats, group_norm<false>},
    {"group_norm_grad", "tootttt:nns:ttt", kFloats, group_norm_grad<false>, /*dx*/ 1},
    {"instance_norm", "too:n:ttt", kFloats, group_norm<true>},
    {"instance_norm_grad", "toottt:n:ttt", kFloats, group_norm_grad<true>},
    {"instance_norm_grad", "tottt:n:ttt", kFloats, group_norm_grad<true>},  // Paddle 3.0 gives no bias.
    {"batch_norm", "tttoo:nnnsnn:tttttt", kFloats, batch_norm, /*the running statistics*/ 0b110},
    {"batch_norm_grad", "toooottot:nnsnnn:ttt", kFloats, batch_norm_grad},
};

}  // namespace
}  // namespace nd
