// Kernels that only move values: one strided copy serves them all.
#include "elementwise/table.h"
#include "isa.h"
#include "strided_loop.h"

namespace nd {
namespace {

using Loop = StridedLoop<2>;  // Its tensors are the source and the target.

template <class Item>
void copy_items(const char* source, char* target, const Loop& loop, Index rows, Index width) {
    const Loop::Steps along = loop.axes[0].steps, down = loop.axes[1].steps;
    for (Index row = 0; row < rows; ++row) {
        const Item* from = reinterpret_cast<const Item*>(source) + row * down[0];
        Item* to = reinterpret_cast<Item*>(target) + row * down[1];
        if (along == Loop::Steps{1, 1}) std::memmove(to, from, width * sizeof(Item));
        else for (Index i = 0; i < width; ++i) to[i * along[1]] = from[i * along[0]];
    }
}

void copy(Loop loop, const void* source, void* target, int item_bytes, int max_threads) {
    // A transpose goes by narrow tiles whose other axis is the one in which the source is contiguous.
    const auto is_contiguous = [](const Loop::Axis& it) { return it.steps[0] == 1; };
    Loop::Axis* const end = loop.axes + std::max(loop.rank, 1);
    Loop::Axis* const across = loop.axes[0].steps[0] > 1 ? std::find_if(loop.axes + 1, end, is_contiguous) : end;
    if (across != end) std::swap(*across, loop.axes[1]);
    const bool uses_vectors = across != end && item_bytes == 4 && loop.axes[0].steps[1] == 1;
    const auto transpose = elementwise_kernels(active_kernels().isa).transpose;
    const auto plain = item_bytes == 2 ? copy_items<std::uint16_t> : copy_items<std::uint32_t>;
    loop.run(across != end ? 64 : 1 << 14, 2 * item_bytes, max_threads, [&](Loop::Steps at, Index rows, Index width) {
        const char* from = static_cast<const char*>(source) + at[0] * item_bytes;
        char* to = static_cast<char*>(target) + at[1] * item_bytes;
        uses_vectors ? transpose(from, loop.axes[0].steps[0], width, rows, to, loop.axes[1].steps[1])
                     : plain(from, to, loop, rows, width);
    });
}

// `axis(i)` gives the length and the source's stride of each axis of a contiguous result.
template <class Axis>
bool gather(Request& request, int rank, const Axis& axis) {
    Loop loop;
    Index size = 1;
    for (int i = rank - 1; i >= 0; --i) {
        const auto [length, stride] = axis(i);
        loop.add_outer(length, {stride, size}), size *= length;
    }
    if (!are_alike(request, 1) || size != request.outputs[0].size) return false;
    request.accept();
    copy(loop, request.inputs[0].data, request.outputs[0].data, request.inputs[0].item_bytes, request.max_threads);
    return true;
}

template <bool Inverse>
bool transpose(Request& request) {
    const Array& x = request.inputs[0];
    const Value& given = request.attributes[0];
    if (given.count != x.rank) return false;
    int order[kMostAxes], seen = 0;
    for (int i = 0; i < x.rank; ++i) {
        const Index axis = given.list[i] + (given.list[i] < 0 ? x.rank : 0);
        if (axis < 0 || axis >= x.rank || seen >> axis & 1) return false;
        seen |= 1 << axis, Inverse ? order[axis] = i : order[i] = axis;
    }
    return gather(request, x.rank,
                  [&](int i) { return std::pair(x.dims[order[i]], product_of(x.dims, order[i] + 1, x.rank)); });
}

// Each axis is taken as two: the repeats, and the source's own. That serves `expand` too.
bool tile(Request& request) {
    const Array &x = request.inputs[0], &y = request.outputs[0];
    if (y.rank < x.rank || y.size <= 0) return false;
    const Value& given = request.attributes[0];
    for (int i = 0; i < given.count; ++i) {
        if (given.list[i] == 0 || given.list[i] < -1) return false;
    }
    return gather(request, 2 * y.rank, [&](int i) {
        const int own = i / 2 - (y.rank - x.rank);
        const Index length = own < 0 ? 1 : x.dims[own];
        return i % 2 ? std::pair(length, product_of(x.dims, std::max(own + 1, 0), x.rank))
                     : std::pair(y.dims[i / 2] / length, Index(0));
    });
}

bool concat(Request& request) {
    const Array& y = request.outputs[0];
    const int given = int(request.attributes[0].number), axis = given + (given < 0 ? y.rank : 0);
    if (axis < 0 || axis >= y.rank || !are_alike(request, request.input_count)) return false;
    const Index rows = product_of(y.dims, 0, axis);
    Index total = 0;
    for (int i = 0; i < request.input_count; ++i) {
        const Array& x = request.inputs[i];
        if (x.rank != y.rank || !std::equal(x.dims, x.dims + axis, y.dims)) return false;
        total += x.size;
    }
    if (total != y.size) return false;
    request.accept();
    char* target = static_cast<char*>(y.data);
    for (int i = 0; i < request.input_count; ++i) {
        const Index width = request.inputs[i].size / rows;
        Loop loop;
        loop.add_outer(width, {1, 1}), loop.add_outer(rows, {width, y.size / rows});
        copy(loop, request.inputs[i].data, target, y.item_bytes, request.max_threads);
        target += width * y.item_bytes;
    }
    return true;
}

const Offered offered[] = {
    {"transpose", "t:l:t", kFloats, transpose<false>},
    {"transpose_grad", "t:l:t", kFloats, transpose<true>},
    {"tile", "t:l:t", kFloats, tile},
    {"expand", "t:l:t", kFloats, tile},
    {"concat", "l:n:t", kFloats, concat},
};

}  // namespace
}  // namespace nd
