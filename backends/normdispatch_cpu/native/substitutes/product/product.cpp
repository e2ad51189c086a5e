#include "product.h"

#include <algorithm>

#include "buffer_pool.h"
#include "caches.h"
#include "isa.h"
#include "substitutes/elementwise/elementwise.h"
#include "thread_pool.h"

namespace nd {
namespace {

constexpr Index kTermsPerByte = 4;  // So many multiplications take about as long as moving a byte.
constexpr Index kMostTileRows = 1536, kFewRowsColumns = 4096;

Index divide_up(Index count, Index unit) { return (count + unit - 1) / unit; }

RowChunks split(Index length, Index parts, Index unit) {
    return {length, divide_up(divide_up(length, parts), unit) * unit};
}

Range range_of(const RowChunks& chunks, Index index) { return {chunks.first(index), chunks.end(index)}; }

// Calls body(task, slot) for each task.
template <class Body>
void for_each_task(Index tasks, int threads, const Body& body) {
    const RowChunks chunks = split(tasks, kMaxChunks, 1);
    parallel_for(chunks.count(), threads, [&](Index chunk, int slot) {
        for (Index task = chunks.first(chunk); task < chunks.end(chunk); ++task) body(task, slot);
    });
}

// Threads take whole rows of b, which they read in one stream. The split follows the shape alone.
void multiply_few_rows(const ProductKernels& kernels, Product product, int max_threads) {
    const Index rows = product.rows, stride = whole_packs(product.columns);
    const bool adds_rows = product.b.column_stride == 1;
    const RowChunks columns{product.columns, adds_rows ? kFewRowsColumns : divide_up(1 << 16, product.depth)};
    const Index shortest = std::max<Index>((1 << 17) / std::min(product.columns, kFewRowsColumns), 64 * rows);
    const RowChunks terms =
        split(product.depth, adds_rows ? divide_up(product.depth, std::min<Index>(shortest, 1024)) : 1, 8);
    const Index part_size = rows * stride, parts = terms.count();
    const Buffer scratch((parts * part_size + rows * product.depth) * sizeof(float));
    float *sums = reinterpret_cast<float*>(scratch.data()), *a = sums + parts * part_size;
    if (product.a.dtype != Dtype::float32) {
        convert(product.a.data, product.a.dtype, rows * product.depth, a, Dtype::float32, 1);
        product.a.data = a;
    }
    const int threads = useful_threads(4 * product.depth * product.columns * size_of(product.b.dtype), max_threads);
    for_each_task(parts * columns.count(), threads, [&](Index task, int) {
        const Index part = task / columns.count();
        const Range own = range_of(columns, task % columns.count());
        adds_rows ? kernels.add_rows(product, range_of(terms, part), own, sums + part * part_size, stride)
                  : kernels.dot_columns(product, own, sums, stride);
    });
    // Adding in pairs keeps the error small, however many parts there are.
    for (Index gap = 1; gap < parts; gap *= 2) {
        for (Index part = 0; part + gap < parts; part += 2 * gap) {
            float* __restrict first = sums + part * part_size;
            for (Index i = 0; i < part_size; ++i) first[i] += sums[(part + gap) * part_size + i];
        }
    }
    for (Index row = 0; row < rows; ++row) {
        convert(sums + row * stride, Dtype::float32, product.columns,
                advanced(product.c, product.c_dtype, row * product.c_stride), product.c_dtype, 1);
    }
}

}  // namespace

void multiply(const Product& product, int max_threads, Index count, const Move& move) {
    const ProductKernels& kernels = product_kernels(active_kernels().isa);
    const bool has_plain_rows = product.a.column_stride == 1 && product.a.row_stride == product.depth;
    if (count == 1 && product.rows <= kFewRows && has_plain_rows && !product.accumulates && !product.unfolded.windows) {
        return multiply_few_rows(kernels, product, max_threads);
    }
    const double terms =
        double(count) * std::max(product.rows, 4 * kernels.tile_rows) * product.columns * product.depth;
    const int threads = useful_threads(Index(std::min(terms, 1e18)) / kTermsPerByte, max_threads);
    const Index block_bytes = std::min(product.depth, kDepthBlock) * sizeof(float);
    const Index widest =
        std::clamp<Index>(cache_sizes().second_level / 2 / block_bytes, 2 * kernels.tile_columns, 1024);
    Index across = divide_up(product.columns, widest), down = divide_up(product.rows, kMostTileRows);
    // Each tile packs its own rows and columns, so the longer side is cut until threads have equal shares.
    while (count * across * down < 8 * threads && count * across * down % threads) {
        ++(product.columns / across >= product.rows / down ? across : down);
    }
    const RowChunks rows = split(product.rows, down, kernels.tile_rows),
                    columns = split(product.columns, across, kernels.tile_columns / 2);
    across = columns.count(), down = rows.count();
    const Index bytes = padded(kernels.scratch_bytes(product, rows.rows_per_chunk, columns.rows_per_chunk));
    const Buffer scratch(threads * bytes);
    for_each_task(count * across * down, threads, [&](Index task, int slot) {
        Product own = product;
        if (move) move(own, task / across / down);
        kernels.multiply(own, range_of(rows, task / across % down), range_of(columns, task % across),
                         scratch.data() + slot * bytes);
    });
}

}  // namespace nd
