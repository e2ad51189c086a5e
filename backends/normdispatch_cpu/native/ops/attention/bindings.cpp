#include <algorithm>
#include <cmath>
#include <cstring>

#include "binding.h"
#include "plan.h"

namespace nd {
namespace {

using Four = std::tuple<Index, Index, Index, Index>;
using TensorSpec = std::tuple<Four, Dtype>;
using Strides = std::vector<Four>;  // of the query, the key and the value, in elements; empty if they are contiguous

// A mask's shape, the bytes of an element, and its dtype if that is a float.
using MaskSpec = std::optional<std::tuple<std::vector<Index>, int, std::optional<Dtype>>>;

HeadRows contiguous(const TensorSpec& spec) {
    const auto [batch, positions, heads, width] = std::get<Four>(spec);
    const Dtype dtype = std::get<Dtype>(spec);
    const Index row = width * size_of(dtype);
    return {nullptr, dtype, width, positions * heads * row, heads * row, row, size_of(dtype)};
}

HeadRows at(In data, HeadRows tensor) {
    tensor.data = static_cast<char*>(const_cast<void*>(data));
    return tensor;
}

void set_strides(HeadRows& tensor, const Four& strides) {
    const auto [batch, position, head, column] = strides;
    const Index bytes = size_of(tensor.dtype);
    tensor.batch_stride = batch * bytes;
    tensor.position_stride = position * bytes;
    tensor.head_stride = head * bytes;
    tensor.column_stride = column * bytes;
}

Axis axis_of(const MaskSpec& spec, std::size_t axis) {
    const auto& [shape, bytes, dtype] = *spec;
    Index stride = bytes;
    for (std::size_t later = axis + 1; later < shape.size(); ++later) stride *= shape[later];
    return {shape.at(axis), shape.at(axis) > 1 ? stride : 0};
}

MaskType type_of(const MaskSpec& spec) { return {std::get<1>(*spec), std::get<2>(*spec).has_value()}; }

DenseMask dense_mask(const MaskSpec& spec) {
    if (!spec) return {};
    const Axis batch = axis_of(spec, 0), head = axis_of(spec, 1), query = axis_of(spec, 2), key = axis_of(spec, 3);
    const Dtype dtype = std::get<2>(*spec).value_or(Dtype::float32);
    const Index query_groups = (query.size + kSummaryQueries - 1) / kSummaryQueries;
    const Index key_blocks = (key.size + kBlockKeys - 1) / kBlockKeys;
    return {nullptr, type_of(spec), dtype, batch, head, query, key, query_groups, key_blocks, nullptr};
}

Dropout dropout_of(double rate) {
    const auto first_kept = std::uint64_t(std::nearbyint(rate * 0x1p32));
    return {first_kept > 0, std::uint32_t(first_kept - 1), 0, rate < 1 ? 1 / (1 - rate) : 0};
}

AttentionPlan make_plan(TensorSpec query, TensorSpec key, TensorSpec value, Dtype y, MaskSpec mask, MaskSpec padding,
                        MaskSpec ranges, std::optional<Dtype> sinks, double scale, bool causal,
                        std::optional<Index> window, std::optional<double> softcap, double dropout, int max_threads) {
    Attention call{};
    std::tie(call.batch, call.queries, call.heads, std::ignore) = std::get<Four>(query);
    std::tie(std::ignore, call.keys, call.key_heads, std::ignore) = std::get<Four>(key);
    call.group = call.heads / call.key_heads;
    const Index own = call.keys - call.queries, widest = call.keys + call.queries;
    const Index reach = std::min(window.value_or(widest), widest) - 1;
    call.lowest = own - reach;
    call.highest = own + (causal ? 0 : reach);
    call.scale = scale;
    call.softcap = softcap.value_or(0);
    call.query = contiguous(query);
    call.key = contiguous(key);
    call.value = contiguous(value);
    const Four y_shape{call.batch, call.queries, call.heads, call.value.width};
    call.y = contiguous({y_shape, y});
    call.grad = contiguous({y_shape, call.query.dtype});
    call.mask = dense_mask(mask);
    if (padding) call.padding = {nullptr, type_of(padding), axis_of(padding, 0)};
    if (ranges) call.ranges = {nullptr, axis_of(ranges, 0), axis_of(ranges, 1), axis_of(ranges, 3).size, causal};
    call.dropout = dropout_of(dropout);
    call.sinks_dtype = sinks.value_or(Dtype::float32);
    return {call, max_threads};
}

Attention call_with(const AttentionPlan& plan, In query, In key, In value, In y, In statistics, In mask, In padding,
                    In sinks, In ranges, In seed) {
    Attention call = plan.call();
    call.query = at(query, call.query);
    call.key = at(key, call.key);
    call.value = at(value, call.value);
    call.y = at(y, call.y);
    call.statistics = const_cast<void*>(statistics);
    call.mask.data = static_cast<const char*>(mask);
    call.padding.data = static_cast<const char*>(padding);
    call.sinks = static_cast<const char*>(sinks);
    call.ranges.data = static_cast<const char*>(ranges);
    if (seed) std::memcpy(&call.dropout.seed, seed, sizeof call.dropout.seed);
    return call;
}

void forward(const AttentionPlan& plan, In query, In key, In value, Out y, Out statistics, In mask, In padding,
             In sinks, In ranges, In seed, Strides strides) {
    Attention call = call_with(plan, query, key, value, y, statistics, mask, padding, sinks, ranges, seed);
    if (!strides.empty()) {
        set_strides(call.query, strides.at(0));
        set_strides(call.key, strides.at(1));
        set_strides(call.value, strides.at(2));
    }
    plan.forward(call);
}

void backward(const AttentionPlan& plan, In grad, In query, In key, In value, In y, In statistics, In mask, In padding,
              In sinks, In ranges, In seed, Out dquery, Out dkey, Out dvalue, Out dmask, Out dsinks) {
    Attention call = call_with(plan, query, key, value, y, statistics, mask, padding, sinks, ranges, seed);
    call.grad = at(grad, call.grad);
    call.dquery = at(dquery, call.query);
    call.dkey = at(dkey, call.key);
    call.dvalue = at(dvalue, call.value);
    call.dmask = static_cast<char*>(dmask);
    call.dsinks = static_cast<char*>(dsinks);
    plan.backward(call);
}

const Binding binding([](Module& module) {
    module
        .plan("AttentionPlan", make_plan, "query", "key", "value", "y", "mask", "padding", "ranges", "sinks",
              "scale", "causal", "window", "softcap", "dropout", "max_threads")
        .method("forward", forward)
        .method("backward", backward);
});

}  // namespace
}  // namespace nd
