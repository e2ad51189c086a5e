#include "row_plan.h"

#include <algorithm>
#include <stdexcept>

#include "buffer_pool.h"
#include "caches.h"
#include "columns.h"
#include "isa.h"
#include "thread_pool.h"

namespace nd {

const RowPlan& RowPlan::validated() const {
    if (rows < 1 || width < 1) throw std::invalid_argument("rows and width must be positive");
    for (const auto& dtype : {std::optional(y_dtype), weight_dtype, bias_dtype, residual_dtype, gate_dtype}) {
        if (dtype && compute_dtype(*dtype) != compute_dtype(x_dtype)) {
            throw std::invalid_argument("float64 cannot be mixed with other dtypes");
        }
    }
    return *this;
}

Dtype RowPlan::total_dtype() const { return residual_dtype.value_or(x_dtype) == x_dtype ? x_dtype : Dtype::float32; }

Index RowPlan::tile_rows() const {
    constexpr Index bytes = 4096;
    return std::clamp<Index>(bytes / (width * size_of(total_dtype())), 1, kMaxTileRows);
}

Index RowPlan::tile_bytes(Dtype dtype) const { return padded(tile_rows() * width * size_of(dtype)); }

void RowPlan::normalise(const void* x, const void* weight, const void* bias, const void* residual, const void* gate,
                        void* y, void* total, float* means, float* variances) const {
    const KernelTable& kernels = active_kernels();
    const Dtype compute = compute_dtype(x_dtype), h_dtype = total_dtype();
    // Both orders give the same bits. Reordering the parameters pays only over enough rows.
    const bool paired = h_dtype == Dtype::bfloat16 && y_dtype == Dtype::bfloat16 && !gate &&
                        width % kPairedWidthMultiple == 0 && rows >= 16;
    const auto order = paired ? Parameter::Order::paired : Parameter::Order::plain;
    const auto scale = Parameter::scale(kernels, weight, weight_dtype.value_or(compute), weight_offset, width, order);
    const auto shift = Parameter::shift(kernels, bias, bias_dtype.value_or(compute), width, order);

    const Index residual_bytes = residual_dtype ? size_of(*residual_dtype) + size_of(h_dtype) : 0;
    const Index gate_bytes = gate_dtype ? size_of(*gate_dtype) : 0;
    const Index bytes = rows * width * (size_of(x_dtype) + size_of(y_dtype) + residual_bytes + gate_bytes);
    const bool stream = worth_streaming(bytes, max_threads) && can_stream(y, width * size_of(y_dtype)) &&
                        (!residual || can_stream(total, width * size_of(h_dtype)));
    const RowForwardArgs args{x,
                              residual,
                              gate,
                              scale.data(),
                              shift.data(),
                              total,
                              y,
                              x_dtype,
                              residual_dtype.value_or(x_dtype),
                              gate_dtype.value_or(x_dtype),
                              h_dtype,
                              y_dtype,
                              round_to.value_or(compute),
                              width,
                              tile_rows(),
                              epsilon,
                              stream,
                              paired,
                              means,
                              variances};

    const int threads = int(std::min<Index>(useful_threads(bytes, max_threads), rows));
    const RowChunks chunks = balanced_chunks(rows, bytes, threads);
    const Index scratch_bytes = gate ? tile_bytes(compute) : residual && stream ? tile_bytes(h_dtype) : 0;
    const Buffer scratch(threads * scratch_bytes);
    const auto kernel = row_kernels(kernels.isa).forward;
    parallel_for(chunks.count(), threads, [&](Index chunk, int slot) {
        kernel(args, chunks.first(chunk), chunks.end(chunk), scratch.data() + slot * scratch_bytes);
    });
}

void RowPlan::differentiate(const void* grad, const void* x, const void* weight, const void* bias, const void* gate,
                            const void* total_grad, void* dx, void* dweight, void* dbias, void* dgate) const {
    const KernelTable& kernels = active_kernels();
    const Dtype compute = compute_dtype(x_dtype), h_dtype = total_dtype();
    const Parameter scale = Parameter::scale(kernels, weight, weight_dtype.value_or(compute), weight_offset, width);
    const auto shift = Parameter::shift(kernels, bias, bias_dtype.value_or(compute), width, Parameter::Order::plain);

    const Index row_bytes = width * size_of(h_dtype), gate_row_bytes = gate_dtype ? width * size_of(*gate_dtype) : 0;
    const Index bytes = rows * (width * size_of(y_dtype) + row_bytes * (1 + bool(dx) + bool(total_grad)) +
                                gate_row_bytes * (1 + bool(dgate)));
    const bool stream = worth_streaming(bytes, max_threads) && (!dx || can_stream(dx, row_bytes)) &&
                        (!dgate || can_stream(dgate, gate_row_bytes));
    const RowBackwardArgs args{grad,
                               x,
                               total_grad,
                               gate,
                               scale.data(),
                               shift.data(),
                               dx,
                               dgate,
                               h_dtype,
                               y_dtype,
                               gate_dtype.value_or(x_dtype),
                               round_to.value_or(compute),
                               width,
                               tile_rows(),
                               epsilon,
                               stream};

    const int useful = useful_threads(bytes, max_threads);
    const RowChunks chunks =
        dweight || dbias ? ColumnReduction::chunks(rows, width) : balanced_chunks(rows, bytes, useful);
    const int threads = int(std::min<Index>(useful, chunks.count()));
    const ColumnReduction weight_sums(dweight, weight_dtype.value_or(compute), width, chunks.count(), threads);
    const ColumnReduction bias_sums(dbias, bias_dtype.value_or(compute), width, chunks.count(), threads);
    const Index scratch_bytes = gate ? tile_bytes(compute) : 0;
    const Buffer scratch(threads * scratch_bytes);
    const auto kernel = row_kernels(kernels.isa).backward;
    parallel_for(chunks.count(), threads, [&](Index chunk, int slot) {
        kernel(args, chunks.first(chunk), chunks.end(chunk), weight_sums.part(chunk, slot), bias_sums.part(chunk, slot),
               scratch.data() + slot * scratch_bytes);
    });
    weight_sums.finish(kernels);
    bias_sums.finish(kernels);
}

}  // namespace nd
