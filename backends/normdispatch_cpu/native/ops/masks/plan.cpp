#include "plan.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "buffer_pool.h"
#include "caches.h"
#include "isa.h"
#include "thread_pool.h"

namespace nd {
namespace {

Index divide_up(Index a, Index b) { return (a + b - 1) / b; }

// Blocks of queries, ordered so that those which share a mask, such as a batch entry's heads, are
// consecutive: the mask is then read from memory, and converted, only once.
class Tiles {
public:
    explicit Tiles(const MaskGeometry& geometry)
        : queries_(geometry.queries),
          rows_(std::clamp<Index>(mask_bytes() / geometry.scratch_row_bytes(), 1, queries_)),
          blocks_(divide_up(queries_, rows_)),
          sharing_(geometry.mask && geometry.mask->query_stride ? geometry.mask->sharing : 1),
          count_(geometry.rows / queries_ * blocks_) {}

    Index count() const { return count_; }
    Index max_rows() const { return rows_; }

    MaskTile read(Index tile, MaskReader& reader) const {
        if (blocks_ == 1) return reader.read(tile * queries_, queries_);
        const Index run = tile / sharing_, query = run % blocks_ * rows_;
        const Index matrix = run / blocks_ * sharing_ + tile % sharing_;
        return reader.read(matrix * queries_ + query, std::min(rows_, queries_ - query));
    }

private:
    // This leaves most of the cache to the scores.
    static Index mask_bytes() { return cache_sizes().second_level / 4; }

    Index queries_, rows_, blocks_, sharing_, count_;
};

// Splits the rows that add up to one row of dmask. It goes by shape alone, so the thread count changes no bit.
RowChunks gradient_parts(const MaskLayout& mask, Index keys) {
    constexpr Index min_rows = 32, min_elements = 16 << 10, enough_sums = 128;
    const Index rows = mask.shared_rows.size();
    const Index most = std::min({rows / min_rows, rows * keys / min_elements, enough_sums / mask.own_rows.size()});
    return {rows, divide_up(rows, std::max<Index>(most, 1))};
}

}  // namespace

struct MaskPlan::Job {
    const KernelTable& kernels;
    MaskKernel kernel;
    MaskArgs args;
    MaskData masks;
    Index bytes;

    // Runs the rows [first, end) of those that share a row of the mask, and leaves their sum in `columns.sums`.
    void sum_rows(const MaskLayout& mask, Index mask_row, Index first, Index end, MaskReader& reader,
                  ColumnSums columns) const {
        constexpr Index rows_per_flush = 16;
        const Dtype compute = compute_dtype(args.dtype);
        const Index base = mask.own_rows.offset(mask_row);
        std::fill_n(columns.sums, args.keys, 0.0);
        std::memset(columns.recent, 0, args.keys * size_of(compute));
        for (Index row = first; row < end;) {
            for (const Index flush_row = std::min(row + rows_per_flush, end); row < flush_row; ++row) {
                kernel(args, reader.read(base + mask.shared_rows.offset(row), 1), columns.recent);
            }
            kernels.flush_sums(columns, args.keys, compute);
        }
        if (mask.width == 1) columns.sums[0] = kernels.add_up(columns.sums, args.keys);
    }
};

MaskPlan::Job MaskPlan::job(MaskKernel MaskKernels::*kernel, const void* source, const void* y, MaskData masks,
                            void* target) const {
    if ((masks.mask && !geometry.mask) || (masks.padding && !geometry.padding)) {
        throw std::invalid_argument("the plan was made without this mask");
    }
    const KernelTable& kernels = active_kernels();
    const Index row_bytes = geometry.keys * size_of(geometry.dtype);
    const Index bytes = geometry.rows * row_bytes * (1 + bool(y) + bool(target));
    const bool stream = target && worth_streaming(bytes, max_threads) && can_stream(target, row_bytes);
    const MaskArgs args{source, y, target, geometry.dtype, geometry.keys, scale, stream};
    return {kernels, mask_kernels(kernels.isa).*kernel, args, masks, bytes};
}

void MaskPlan::run_by_tiles(const Job& job, Index kernel_scratch_bytes) const {
    const Tiles tiles(geometry);
    const int threads = int(std::min<Index>(useful_threads(job.bytes, max_threads), tiles.count()));
    const RowChunks chunks = balanced_chunks(tiles.count(), job.bytes, threads);
    const Index slot_bytes = kernel_scratch_bytes + MaskReader::scratch_bytes(geometry, job.masks, tiles.max_rows());
    const Buffer scratch(threads * slot_bytes);
    parallel_for(chunks.count(), threads, [&](Index chunk, int slot) {
        char* own = scratch.data() + slot * slot_bytes;
        MaskReader reader(job.kernels, geometry, job.masks, tiles.max_rows(), own + kernel_scratch_bytes);
        for (Index tile = chunks.first(chunk); tile < chunks.end(chunk); ++tile) {
            job.kernel(job.args, tiles.read(tile, reader), kernel_scratch_bytes ? own : nullptr);
        }
        if (job.args.stream) job.kernels.finish_streaming();
    });
}

void MaskPlan::run_by_mask_rows(const Job& job, void* dmask) const {
    if (!geometry.added_dtype) throw std::invalid_argument("only a float mask has a gradient");
    const MaskLayout& mask = *geometry.mask;
    const RowChunks parts = gradient_parts(mask, geometry.keys);
    const Index mask_rows = mask.own_rows.size(), mask_size = mask_rows * mask.width, tasks = mask_rows * parts.count();
    const int threads = int(std::min<Index>(useful_threads(job.bytes, max_threads), tasks));
    const RowChunks chunks = balanced_chunks(tasks, job.bytes, threads);

    const Index sums_bytes = padded(geometry.keys * sizeof(double));
    const Index slot_bytes = 2 * sums_bytes + MaskReader::scratch_bytes(geometry, job.masks, 1);
    const Buffer scratch(threads * slot_bytes);
    const Buffer partial_bytes(parts.count() > 1 ? parts.count() * mask_size * sizeof(double) : 0);
    double* partial = reinterpret_cast<double*>(partial_bytes.data());
    parallel_for(chunks.count(), threads, [&](Index chunk, int slot) {
        char* own = scratch.data() + slot * slot_bytes;
        const ColumnSums columns{reinterpret_cast<double*>(own), own + sums_bytes};
        MaskReader reader(job.kernels, geometry, job.masks, 1, own + 2 * sums_bytes);
        for (Index task = chunks.first(chunk); task < chunks.end(chunk); ++task) {
            const Index part = task / mask_rows, mask_row = task % mask_rows;
            job.sum_rows(mask, mask_row, parts.first(part), parts.end(part), reader, columns);
            if (partial) {
                std::copy_n(columns.sums, mask.width, partial + task * mask.width);
            } else {
                char* target = static_cast<char*>(dmask) + mask_row * mask.width * mask.type.bytes;
                job.kernels.merge_sums(columns.sums, 1, 0, mask.width, *geometry.added_dtype, target);
            }
        }
        if (job.args.stream) job.kernels.finish_streaming();
    });
    if (partial) job.kernels.merge_sums(partial, parts.count(), mask_size, mask_size, *geometry.added_dtype, dmask);
}

void MaskPlan::add_forward(const void* scores, MaskData masks, void* y) const {
    run_by_tiles(job(&MaskKernels::add_forward, scores, nullptr, masks, y), 0);
}

void MaskPlan::add_backward(const void* grad, MaskData masks, void* dscores, void* dmask) const {
    if (geometry.added_dtype) masks.mask = nullptr;  // its values play no part
    const Job work = job(&MaskKernels::add_backward, grad, nullptr, masks, dscores);
    dmask ? run_by_mask_rows(work, dmask) : run_by_tiles(work, 0);
}

void MaskPlan::softmax_forward(const void* scores, MaskData masks, void* y) const {
    run_by_tiles(job(&MaskKernels::softmax_forward, scores, nullptr, masks, y), geometry.scratch_row_bytes());
}

void MaskPlan::softmax_backward(const void* grad, const void* y, void* dscores, void* dmask) const {
    const Job work = job(&MaskKernels::softmax_backward, grad, y, {}, dscores);
    dmask ? run_by_mask_rows(work, dmask) : run_by_tiles(work, 0);
}

}  // namespace nd
