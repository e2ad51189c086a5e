// Values that have one entry per column: parameters, and sums over all rows.
#pragma once

#include "buffer_pool.h"
#include "kernel_table.h"
#include "thread_pool.h"

namespace nd {

// A parameter in its compute dtype. Converting it once spares the kernels a variant per dtype.
class Parameter {
public:
    enum class Order { plain, paired };  // see KernelTable::pair_lanes

    // values + offset, or ones if `values` is null.
    static Parameter scale(const KernelTable& kernels, const void* values, Dtype dtype, double offset, Index width,
                           Order order = Order::plain) {
        return Parameter(kernels, values, dtype, offset, width, order);
    }

    // values, or null if `values` is null.
    static Parameter shift(const KernelTable& kernels, const void* values, Dtype dtype, Index width, Order order) {
        return Parameter(kernels, values, dtype, 0, values ? width : 0, order);
    }

    const void* data() const { return data_; }

private:
    Parameter(const KernelTable& kernels, const void* values, Dtype dtype, double offset, Index width, Order order);

    Buffer converted_;
    const void* data_;
};

// Sums over all rows, with the same bits whatever the number of threads: the rows are split by
// shape alone, each chunk has its own float64 sums, and those are added in order.
class ColumnReduction {
public:
    static RowChunks chunks(Index rows, Index width);

    // Does nothing if `result` is null.
    ColumnReduction(void* result, Dtype dtype, Index width, Index chunks, int threads);

    ColumnSums part(Index chunk, int slot) const;
    void finish(const KernelTable& kernels) const;

private:
    void* result_;
    Dtype dtype_;
    Index width_, chunks_;
    int threads_;
    Index stride_;  // doubles from one row of scratch to the next
    Buffer scratch_;
};

}  // namespace nd
