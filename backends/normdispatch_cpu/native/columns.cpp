#include "columns.h"

#include <algorithm>

namespace nd {
namespace {

bool usable_as_is(const void* values, Dtype dtype, double offset, Parameter::Order order) {
    return values && dtype == compute_dtype(dtype) && offset == 0 && order == Parameter::Order::plain;
}

}  // namespace

Parameter::Parameter(const KernelTable& kernels, const void* values, Dtype dtype, double offset, Index width,
                     Order order)
    : converted_(usable_as_is(values, dtype, offset, order) ? 0 : width * size_of(compute_dtype(dtype))),
      data_(converted_.data() ? converted_.data() : values) {
    if (!converted_.data()) return;
    if (values) {
        kernels.widen(values, dtype, offset, width, converted_.data());
        if (order == Order::paired) kernels.pair_lanes(reinterpret_cast<float*>(converted_.data()), width);
    } else if (dtype == Dtype::float64) {
        std::fill_n(reinterpret_cast<double*>(converted_.data()), width, 1.0);
    } else {
        std::fill_n(reinterpret_cast<float*>(converted_.data()), width, 1.0f);
    }
}

RowChunks ColumnReduction::chunks(Index rows, Index width) {
    // A chunk's sums cost as much as a few rows to clear and merge, so it should have many more.
    constexpr Index min_rows = 32, min_elements = 16 << 10, max_chunks = 64, max_sums = 2 << 20;
    const Index most = std::min({rows / min_rows, rows * width / min_elements, max_sums / width, max_chunks});
    const Index count = std::max<Index>(most, 1);
    return {rows, (rows + count - 1) / count};
}

ColumnReduction::ColumnReduction(void* result, Dtype dtype, Index width, Index chunks, int threads)
    : result_(result),
      dtype_(dtype),
      width_(width),
      chunks_(chunks),
      threads_(threads),
      stride_(padded(width * sizeof(double)) / sizeof(double)),
      scratch_(result ? (chunks + threads) * stride_ * sizeof(double) : 0) {}

ColumnSums ColumnReduction::part(Index chunk, int slot) const {
    if (!result_) return {nullptr, nullptr};
    double* rows = reinterpret_cast<double*>(scratch_.data());
    return {rows + chunk * stride_, rows + (chunks_ + slot) * stride_};
}

void ColumnReduction::finish(const KernelTable& kernels) const {
    if (!result_) return;
    const Index bytes = chunks_ * width_ * sizeof(double);
    const int threads = useful_threads(bytes, threads_);
    const RowChunks columns = balanced_chunks(width_, bytes, threads);
    parallel_for(columns.count(), threads, [&](Index chunk, int) {
        const Index first = columns.first(chunk);
        kernels.merge_sums(part(0, 0).sums + first, chunks_, stride_, columns.end(chunk) - first, dtype_,
                           static_cast<char*>(result_) + first * size_of(dtype_));
    });
}

}  // namespace nd
