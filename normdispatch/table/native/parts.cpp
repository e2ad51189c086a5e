#include "parts.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "memory.h"

namespace nd::table {
namespace {

using Axes = Part::Axes;
constexpr Axes kAllAxes = ~Axes(0), kLast = 1, kSecondLast = 2, kBatchAxes = ~Axes(3);
constexpr int64_t kLongestRowRead = 1 << 16;

// The first, the last, and some between them, off any round number that a kernel's tiles would share.
std::vector<int64_t> picked(int64_t length, int64_t most) {
    std::vector<int64_t> indices(std::min(length, most));
    std::iota(indices.begin(), indices.end(), 0);
    for (int64_t i = 1; length > most && i < most; ++i) {
        indices[i] = i == most - 1 ? length - 1 : int64_t((i + std::fmod(i * 0.6180339887, 1) / 2) * length / most);
    }
    return indices;
}

int rank_of(const Tensor* tensor) { return tensor ? tensor->dims().size() : 0; }

template <class T>
T attribute_or(const Arguments& call, size_t index, T otherwise) {
    const T* value = index < call.attributes.size() ? paddle::get_if<T>(&call.attributes[index]) : nullptr;
    return value ? *value : otherwise;
}

Part part_keeping(Axes whole, const Arguments& call) {
    int rank = 0;
    int64_t largest = 0;
    for (const Tensor* it : call.inputs) rank = std::max(rank, rank_of(it));
    for (const Tensor* it : call.inputs) largest = std::max(largest, it ? it->numel() : 0);
    Part part{std::vector(call.inputs.size(), whole), std::vector(call.outputs.size(), whole), {}, 0};
    part.most_indices = rank <= 2 ? 64 : rank == 3 ? 24 : 8;
    for (const Tensor* it : call.outputs) part.is_complete.push_back(it && it->numel() >= largest);
    return part;
}

Part first_and_last_sample(const Entry& entry, const Arguments& call) {
    Part part = part_keeping(kAllAxes, call);
    const Tensor& first = *call.inputs[0];
    const auto has_samples = [&](const Tensor* it, size_t place) {
        const bool is_weight = entry.is_product && place == 1;
        return !is_weight && rank_of(it) == rank_of(&first) && it->dims()[0] == first.dims()[0];
    };
    const Axes but_first = ~(Axes(1) << (rank_of(&first) - 1));
    for (size_t i = 0; i < call.inputs.size(); ++i) {
        if (has_samples(call.inputs[i], i)) part.whole_in_inputs[i] = but_first;
    }
    for (size_t i = 0; i < call.outputs.size(); ++i) {
        if ((part.is_complete[i] = has_samples(call.outputs[i], i))) part.whole_in_outputs[i] = but_first;
    }
    part.most_indices = 2, part.omits_the_incomplete = true;
    return part;
}

std::vector<Part> parts_of_product(const Arguments& call, bool is_gradient) {
    const Tensor *x = call.inputs[0], *y = call.inputs[1];
    if (rank_of(x) < 2 || rank_of(y) < 2) return {};
    const Axes x_inner = attribute_or(call, 0, false) ? kSecondLast : kLast;
    const Axes y_inner = attribute_or(call, 1, false) ? kLast : kSecondLast;
    Part part = part_keeping(0, call);
    if (!is_gradient) {
        part.whole_in_inputs = {x_inner, y_inner}, part.is_complete = {true};
        return {part};
    }
    // Each gradient sums over the other operand's outer axis, and over the batch if its own operand is broadcast.
    const auto batch_size = [](const Tensor* it) {
        const int rank = rank_of(it);
        return it->numel() / std::max<int64_t>(1, it->dims()[rank - 1] * it->dims()[rank - 2]);
    };
    std::vector<Part> parts;
    for (const int side : {0, 1}) {
        if (!call.outputs[side]) continue;
        const Axes batch = batch_size(call.inputs[side]) == batch_size(call.inputs[2]) ? 0 : kBatchAxes;
        const Axes of_x = batch | (side ? 3 - x_inner : 0), of_y = batch | (side ? 0 : 3 - y_inner);
        part.whole_in_inputs = {of_x, of_y, batch | (side ? kSecondLast : kLast)};
        part.whole_in_outputs = {of_x, of_y}, part.is_complete = {side == 0, side == 1};
        part.omits_the_incomplete = true;
        parts.push_back(part);
    }
    return parts;
}

}  // namespace

phi::DDim Part::dims_of(const Tensor& tensor, Axes whole) const {
    phi::DDim dims = tensor.dims();
    for (int axis = 0; axis < dims.size(); ++axis) {
        if (!(whole >> (dims.size() - 1 - axis) & 1)) dims[axis] = std::min(dims[axis], most_indices);
    }
    return dims;
}

Tensor Part::gathered(const Tensor& tensor, Axes whole, const Context& context) const {
    const phi::DDim dims = tensor.dims(), cut = dims_of(tensor, whole);
    if (dims == cut) return copy_to_host(tensor, context);
    Tensor result = blank(tensor, tensor.dtype());
    char* target = static_cast<char*>(host().Alloc(&result.Resize(cut), tensor.dtype()));

    // The axes after the last that is cut are read as one item.
    int last = dims.size() - 1;
    int64_t item = 1;
    while (dims[last] == cut[last]) item *= dims[last--];
    const int64_t item_bytes = item * phi::SizeOf(tensor.dtype()), row_length = dims[last] * item;
    std::vector<int64_t> rows{0};
    for (int axis = 0; axis < last; ++axis) {
        const std::vector<int64_t> outer = std::exchange(rows, {}), indices = picked(dims[axis], cut[axis]);
        for (const int64_t row : outer) {
            for (const int64_t index : indices) rows.push_back(row * dims[axis] + index);
        }
    }
    const char* on_host = is_cpu(tensor.place()) ? static_cast<const char*>(tensor.data()) : nullptr;
    // Each read waits for the device, so a short row is read whole.
    std::vector<char> buffer(row_length <= kLongestRowRead && !on_host ? dims[last] * item_bytes : 0);
    const std::vector<int64_t> indices = picked(dims[last], cut[last]);
    for (const int64_t row : rows) {
        if (!buffer.empty()) read(tensor, row * row_length, row_length, buffer.data(), context);
        const char* source = on_host          ? on_host + row * dims[last] * item_bytes
                             : buffer.empty() ? nullptr
                                              : buffer.data();
        for (const int64_t index : indices) {
            if (source) std::memcpy(target, source + index * item_bytes, item_bytes);
            else read(tensor, row * row_length + index * item, item, target, context);
            target += item_bytes;
        }
    }
    return result;
}

int64_t Part::size(const Tensors& call) const {
    int64_t total = 0;
    for (size_t i = 0; i < call.inputs.size(); ++i) {
        if (call.inputs[i]) total += product(dims_of(*call.inputs[i], whole_in_inputs[i]));
    }
    for (size_t i = 0; i < call.outputs.size(); ++i) {
        if (call.outputs[i] && !omits(i)) total += product(dims_of(*call.outputs[i], whole_in_outputs[i]));
    }
    return total;
}

std::vector<Part> parts_of(const Entry& entry, const Arguments& call) {
    if (call.inputs.empty() || rank_of(call.inputs[0]) < (entry.cut != Cut::kEveryAxis)) return {};
    switch (entry.cut) {
        case Cut::kEveryAxis: return {part_keeping(0, call)};
        case Cut::kBatch: return {first_and_last_sample(entry, call)};
        case Cut::kProduct: return parts_of_product(call, false);
        case Cut::kProductGradient: return parts_of_product(call, true);
        case Cut::kOtherAxes: {  // The last attribute is the axis along which the kernel works.
            const int rank = rank_of(call.inputs[0]), axis = attribute_or(call, call.attributes.size() - 1, 0);
            return {part_keeping(axis < -rank || axis >= rank ? kAllAxes : Axes(1) << (rank - 1 - axis) % rank, call)};
        }
        case Cut::kNone: break;
    }
    return {};
}

}  // namespace nd::table
