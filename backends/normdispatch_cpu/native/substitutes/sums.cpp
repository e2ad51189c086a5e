// Sums over leading and trailing axes: a mean along rows, and the gradient of a bias.
#include <algorithm>
#include <optional>

#include "buffer_pool.h"
#include "channel_sums.h"
#include "elementwise/elementwise.h"
#include "isa.h"
#include "substitutes.h"

namespace nd {
namespace {

// `summed` has a bit for each axis that is. It is empty unless the other axes lie side by side.
std::optional<ChannelLayout> layout_of(const Array& x, std::uint32_t summed) {
    ChannelLayout layout{1, 1, 1, dtype_of(x)};
    for (int axis = 0; axis < x.rank; ++axis) {
        const bool is_summed = summed >> axis & 1;
        if (!is_summed && layout.inner > 1 && x.dims[axis] > 1) return std::nullopt;
        (!is_summed ? layout.channels : layout.channels > 1 ? layout.inner : layout.outer) *= x.dims[axis];
    }
    if (layout.channels == 1) std::swap(layout.outer, layout.inner);
    return layout;
}

void add_up(const ChannelLayout& layout, const void* x, double factor, void* result, int max_threads) {
    const Index count = whole_packs(layout.channels);
    if (layout.elements() == layout.channels) {
        return x == result ? void() : convert(x, layout.dtype, layout.channels, result, layout.dtype, max_threads);
    }
    const Buffer scratch(count * (sizeof(double) + 3 * sizeof(float)));
    double* ones = reinterpret_cast<double*>(scratch.data());
    float *zeros = reinterpret_cast<float*>(ones + count), *sums = zeros + count, *unused = sums + count;
    std::fill_n(ones, count, 1), std::fill_n(zeros, count, 0);
    channel_gradient_sums(active_kernels(), layout, max_threads, x, x, zeros, ones, sums, unused);
    for (Index i = 0; i < layout.channels; ++i) sums[i] = float(sums[i] * factor);
    convert(sums, Dtype::float32, layout.channels, result, layout.dtype, max_threads);
}

template <bool IsMean>
bool reduce(Request& request) {
    const Array &x = request.inputs[0], &y = request.outputs[0];
    const Value& axes = request.attributes[0];
    std::uint32_t summed = axes.count ? 0 : ~0u;
    for (int i = 0; i < axes.count; ++i) {
        if (axes.list[i] < -x.rank || axes.list[i] >= x.rank) return false;
        summed |= 1u << (axes.list[i] + x.rank) % x.rank;
    }
    const auto layout = layout_of(x, summed);
    if (!are_alike(request, 1) || !layout || layout->channels != y.size) return false;
    request.accept();
    add_up(*layout, x.data, IsMean ? double(y.size) / x.size : 1, y.data, request.max_threads);
    return true;
}

bool add_grad(Request& request) {
    const Array& grad = request.inputs[2];
    std::optional<ChannelLayout> layouts[2];
    for (const int side : {0, 1}) {
        const Array& result = request.outputs[side];
        if (!result.is_present) continue;
        std::uint32_t summed = 0;
        for (int axis = 0, own = result.rank - grad.rank; axis < grad.rank; ++axis, ++own) {
            summed |= std::uint32_t(own < 0 || result.dims[own] == 1) << axis;
        }
        layouts[side] = layout_of(grad, summed);
        if (!layouts[side] || layouts[side]->channels != result.size || result.type != grad.type) return false;
    }
    if (!grad.data || !is_float(grad) || request.attributes[0].number != -1) return false;
    request.accept();
    for (const int side : {0, 1}) {
        if (layouts[side]) add_up(*layouts[side], grad.data, 1, request.outputs[side].data, request.max_threads);
    }
    return true;
}

const Offered offered[] = {
    {"mean", "t:ln:t", kFloats, reduce<true>},
    {"sum", "t:lnn:t", kFloats, reduce<false>},
    {"add_grad", "ttt:n:tt", kFloats, add_grad, kInPlace},
};

}  // namespace
}  // namespace nd
