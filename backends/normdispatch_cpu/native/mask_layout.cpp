#include "mask_layout.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <stdexcept>
#include <utility>

namespace nd {
namespace {

void check_scores(const Shape& scores) {
    if (scores.size() < 2) throw std::invalid_argument("scores need two axes or more");
    for (Index extent : scores) {
        if (extent < 1) throw std::invalid_argument("scores must not be empty");
    }
}

void check_broadcast(const Shape& scores, const Shape& mask) {
    check_scores(scores);
    if (mask.size() != scores.size()) throw std::invalid_argument("a mask must have the scores' rank");
    for (std::size_t axis = 0; axis < mask.size(); ++axis) {
        if (mask[axis] != 1 && mask[axis] != scores[axis]) throw std::invalid_argument("a mask does not broadcast");
    }
}

Index product(Shape::const_iterator first, Shape::const_iterator end) {
    return std::accumulate(first, end, Index(1), std::multiplies());
}

// Joins neighbouring axes that the mask treats alike. The results have two axes or more.
std::pair<Shape, Shape> merge_axes(const Shape& tensor, const Shape& mask) {
    if (mask.size() != tensor.size()) throw std::invalid_argument("a mask must have its tensor's rank");
    Shape sizes{1, 1}, mask_sizes{1, 1};
    for (std::size_t axis = 0; axis < tensor.size(); ++axis) {
        if (tensor[axis] == 1 && mask[axis] == 1) continue;
        if ((mask[axis] == 1) != (mask_sizes.back() == 1)) {
            sizes.push_back(1);
            mask_sizes.push_back(1);
        }
        sizes.back() *= tensor[axis];
        mask_sizes.back() *= mask[axis];
    }
    return {sizes, mask_sizes};
}

}  // namespace

void Axes::add_outer(Index extent, Index stride) {
    if (extent == 1) return;
    size_ *= extent;
    if (!axes_.empty() && axes_.back().extent * axes_.back().stride == stride) {
        axes_.back().extent *= extent;
    } else {
        axes_.push_back({extent, stride});
    }
}

Index Axes::offset(Index index) const {
    if (axes_.empty()) return 0;
    Index result = 0;
    for (auto axis = axes_.begin(); axis + 1 != axes_.end(); ++axis) {
        result += index % axis->extent * axis->stride;
        index /= axis->extent;
    }
    return result + index * axes_.back().stride;
}

MaskLayout::MaskLayout(const Shape& scores, const Shape& mask, MaskType type) : type(type) {
    check_broadcast(scores, mask);
    const int query_axis = int(scores.size()) - 2;
    width = mask.back();
    query_stride = mask[query_axis] == 1 ? 0 : width;
    Index element_stride = width, row_stride = 1;
    for (int axis = query_axis; axis >= 0; --axis) {
        const bool shared = mask[axis] == 1;
        elements.add_outer(scores[axis], shared ? 0 : element_stride);
        (shared ? shared_rows : own_rows).add_outer(scores[axis], row_stride);
        element_stride *= mask[axis];
        row_stride *= scores[axis];
    }
    for (int axis = query_axis - 1; axis >= 0 && mask[axis] == 1; --axis) sharing *= scores[axis];
}

FlatMask::FlatMask(const Shape& tensor, const Shape& mask, MaskType type) : FlatMask(merge_axes(tensor, mask), type) {}

FlatMask::FlatMask(const std::pair<Shape, Shape>& merged, MaskType type) : rows(merged.first, merged.second, type) {
    const auto& [tensor, mask] = merged;
    const auto varying = std::find_if(mask.begin(), mask.end(), [](Index extent) { return extent > 1; });
    elements = product(tensor.begin(), tensor.end());
    period = product(tensor.begin() + (varying - mask.begin()), tensor.end());
    row_length = tensor.back();
}

MaskGeometry::MaskGeometry(const Shape& scores, Dtype dtype, bool causal, std::optional<MaskLayout> mask,
                           std::optional<Dtype> added_dtype, std::optional<MaskLayout> padding)
    : dtype(dtype), causal(causal), mask(std::move(mask)), padding(std::move(padding)), added_dtype(added_dtype) {
    check_scores(scores);
    if (compute_dtype(added_dtype.value_or(dtype)) != compute_dtype(dtype)) {
        throw std::invalid_argument("float64 cannot be mixed with other dtypes");
    }
    rows = product(scores.begin(), scores.end() - 1);
    queries = scores[scores.size() - 2];
    keys = scores.back();
}

Index MaskGeometry::scratch_row_bytes() const { return whole_packs(keys) * size_of(compute_dtype(dtype)); }

}  // namespace nd
