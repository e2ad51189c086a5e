#include "plan.h"

#include <algorithm>
#include <atomic>
#include <cstring>

#include "buffer_pool.h"
#include "caches.h"
#include "isa.h"
#include "thread_pool.h"

namespace nd {
namespace {

// A task's tiles stay in the second-level cache while the keys pass. More tiles would share each packed block better.
Index prefill_task_bytes() { return cache_sizes().second_level / 8 * 3; }

// Backward's tasks set the order of the sums for dkey and dvalue, so their size must not depend on the machine.
constexpr Index kBackwardTaskBytes = 384 << 10;

constexpr Index kTasksPerThread = 4;

// Beyond this many rows for each key head, filling the lanes with rows is faster than decoding.
constexpr Index kMaxDecodeRows = 16;
constexpr Index kMaxDecodeTaskRows = 64;

// Backward splits a key head's rows by shape alone, since each part has sums of its own for dkey and dvalue.
constexpr Index kBackwardTasks = 16;
constexpr Index kMaxBackwardParts = 8;

Index divide_up(Index count, Index unit) { return (count + unit - 1) / unit; }

Span piece(Index index, Index size, Index end) { return {index * size, std::min((index + 1) * size, end)}; }

// Saturates, since expanded views may have any shape.
Index product(std::initializer_list<Index> factors) {
    Index result = 1;
    for (Index factor : factors) {
        if (__builtin_mul_overflow(result, factor, &result)) return INT64_MAX;
    }
    return result;
}

// One call, with the kernels that it has picked.
class Job {
public:
    Job(Attention& call, int max_threads)
        : call_(call),
          kernels_(kernels_for(call)),
          sizes_(kernels_.sizes(call)),
          max_threads_(max_threads),
          head_rows_(call.queries * call.group),
          key_heads_(call.batch * call.key_heads),
          summaries_(product({summary_rows(), call.mask.key_blocks, sizeof(MaskSummary)})) {
        call.mask.summaries = reinterpret_cast<MaskSummary*>(summaries_.data());
        const Index bytes = product({summary_rows(), kSummaryQueries, call.mask.key.size, call.mask.type.bytes});
        run(summary_rows(), useful_threads(bytes, max_threads), 0,
            [&](Index row, char*) { kernels_.summarise(call_, row); });
    }

    // Backward must find the very same logits, so a call that keeps statistics does not decode.
    bool decodes() const {
        const bool few_rows = head_rows_ <= kMaxDecodeRows && call_.keys >= 8 * call_.queries;
        return !call_.statistics && (call_.queries == 1 || few_rows);
    }

    void prefill() const {
        const int threads = threads_for_scores();
        const Index tiles = divide_up(head_rows_, sizes_.tile_rows);
        const Index wanted = threads == 1 ? 1 : divide_up(kTasksPerThread * threads, key_heads_);
        const Index cached_bytes = sizes_.forward_tile_bytes - sizes_.settled_bytes;
        const Index task_tiles = tiles_per_task(tiles, prefill_task_bytes() / cached_bytes, wanted);
        const Index chunks = divide_up(tiles, task_tiles);
        const Index scratch_bytes = sizes_.forward_block_bytes + task_tiles * sizes_.forward_tile_bytes;
        // The last rows see the most keys under `causal`, so they go first, and the short tasks fill the gaps.
        run(key_heads_ * chunks, threads, scratch_bytes, [&](Index task, char* scratch) {
            kernels_.prefill(call_, rows_of(task / chunks, chunks - 1 - task % chunks, task_tiles), scratch);
        });
    }

    void decode() const {
        const int threads = threads_for_scores();
        const Index first_split = std::max<Index>(call_.lowest, 0) / kSplitKeys;
        const Index splits = divide_up(call_.keys, kSplitKeys) - first_split;
        const Index heads = heads_per_decode_task(threads, call_.batch * splits);
        const Index head_chunks = divide_up(call_.key_heads, heads);
        const Index split_bytes = product({call_.heads, call_.queries, sizes_.decoded_row_bytes});
        const Buffer decoded(product({call_.batch, splits, split_bytes}));
        const Index scratch_bytes = sizes_.decode_bytes + heads * head_rows_ * sizes_.decode_row_bytes;
        run(call_.batch * splits * head_chunks, threads, scratch_bytes, [&](Index task, char* scratch) {
            const Index split = task / head_chunks;
            kernels_.decode(call_, split / splits, piece(task % head_chunks, heads, call_.key_heads),
                            piece(first_split + split % splits, kSplitKeys, call_.keys),
                            decoded.data() + split * split_bytes, scratch);
        });
        run(key_heads_, useful_threads(call_.batch * splits * split_bytes, threads), 0, [&](Index task, char*) {
            const Index batch = task / call_.key_heads;
            kernels_.merge_decoded(call_, batch, task % call_.key_heads, decoded.data() + batch * splits * split_bytes,
                                   splits);
        });
    }

    void input_gradients() const {
        const int threads = threads_for_scores();
        const Index tiles = divide_up(head_rows_, sizes_.tile_rows), sums_bytes = sizes_.key_sums_bytes;
        const Index task_tiles = tiles_per_task(tiles, kBackwardTaskBytes / sizes_.backward_tile_bytes, 1);
        const Index chunks = divide_up(tiles, task_tiles);
        const Index parts =
            sums_bytes ? std::min({divide_up(kBackwardTasks, key_heads_), kMaxBackwardParts, chunks}) : chunks;
        const Index own_bytes = sizes_.backward_block_bytes + task_tiles * sizes_.backward_tile_bytes;
        const auto add_part = [&](Index key_head, Index part, char* sums, char* scratch) {
            if (sums_bytes) std::memset(sums, 0, sums_bytes);
            for (Index chunk = chunks - 1 - part; chunk >= 0; chunk -= parts) {
                kernels_.backward(call_, rows_of(key_head, chunk, task_tiles), sums, scratch);
            }
        };
        const auto merge = [&](Index key_head, Span keys, char* sums) {
            kernels_.merge_key_sums(call_, key_head / call_.key_heads, key_head % call_.key_heads, keys, sums, parts);
        };
        if (parts == 1 || threads == 1) {
            // A task that takes all the parts of a key head needs their sums only while it runs.
            return run(key_heads_, threads, own_bytes + parts * sums_bytes, [&](Index key_head, char* scratch) {
                char* sums = scratch + own_bytes;
                for (Index part = 0; part < parts; ++part) add_part(key_head, part, sums + part * sums_bytes, scratch);
                merge(key_head, {0, call_.keys}, sums);
            });
        }
        const Buffer sums(product({key_heads_, parts, sums_bytes}));
        run(key_heads_ * parts, threads, own_bytes, [&](Index task, char* scratch) {
            add_part(task / parts, task % parts, sums.data() + task * sums_bytes, scratch);
        });
        const Index splits = sums_bytes ? divide_up(call_.keys, kSplitKeys) : 0;
        run(key_heads_ * splits, threads, 0, [&](Index task, char*) {
            const Index key_head = task / splits;
            merge(key_head, piece(task % splits, kSplitKeys, call_.keys), sums.data() + key_head * parts * sums_bytes);
        });
    }

    void mask_gradient() const {
        const DenseMask& mask = call_.mask;
        const Index tiles = divide_up(mask.query.size, sizes_.tile_rows), splits = divide_up(mask.key.size, kSplitKeys);
        const Index tasks = mask.batch.size * mask.head.size * tiles * splits;
        run(tasks, threads_for_scores(), sizes_.mask_gradient_bytes, [&](Index task, char* scratch) {
            const Index matrix = task / (tiles * splits);
            kernels_.mask_gradient(call_, matrix / mask.head.size, matrix % mask.head.size,
                                   piece(task / splits % tiles, sizes_.tile_rows, mask.query.size),
                                   piece(task % splits, kSplitKeys, mask.key.size), scratch);
        });
    }

    void sink_gradient() const {
        const int threads = useful_threads(2 * call_.batch * call_.y.batch_stride, max_threads_);
        run(call_.heads, threads, sizes_.sink_gradient_bytes,
            [&](Index head, char* scratch) { kernels_.sink_gradient(call_, head, scratch); });
    }

private:
    static const AttentionKernels& kernels_for(const Attention& call) {
        const AttentionTable& table = attention_table(active_kernels().isa);
        return call.query.dtype == Dtype::float64 ? table.wide : table.narrow;
    }

    // Calls body(task, scratch). Tasks differ in length, so threads claim them one at a time, in order.
    template <class Body>
    static void run(Index tasks, int threads, Index scratch_bytes, const Body& body) {
        threads = int(std::min<Index>(threads, tasks));
        const Buffer scratch(product({threads, scratch_bytes}));
        std::atomic<Index> next{0};
        parallel_for(threads, threads, [&](Index, int slot) {
            for (Index task; (task = next++) < tasks;) body(task, scratch.data() + slot * scratch_bytes);
        });
    }

    Index summary_rows() const {
        const DenseMask& mask = call_.mask;
        return mask.data ? mask.batch.size * mask.head.size * mask.query_groups : 0;
    }

    // Four multiply-adds take about as long as moving a byte.
    int threads_for_scores() const {
        const Index keys = std::min(call_.keys, call_.highest - call_.lowest + call_.queries);
        const Index bytes_per_column = size_of(call_.key.dtype) + head_rows_ / 4;
        return useful_threads(product({key_heads_, keys, call_.key.width + call_.value.width, bytes_per_column}),
                              max_threads_);
    }

    static Index tiles_per_task(Index tiles, Index fitting_tiles, Index fewest_tasks) {
        const Index most = std::max<Index>(fitting_tiles, 1);
        return divide_up(tiles, std::max(divide_up(tiles, most), fewest_tasks));
    }

    Index heads_per_decode_task(int threads, Index splits) const {
        if (call_.key.head_stride > call_.key.position_stride) return 1;
        const Index wanted = threads == 1 ? 1 : divide_up(kTasksPerThread * threads, splits);
        const Index most = std::max<Index>(kMaxDecodeTaskRows / head_rows_, 1);
        return divide_up(call_.key_heads, std::max(divide_up(call_.key_heads, most), wanted));
    }

    // `key_head` counts through the whole batch.
    RowRange rows_of(Index key_head, Index chunk, Index task_tiles) const {
        return {key_head / call_.key_heads, key_head % call_.key_heads * call_.group, call_.group,
                piece(chunk, task_tiles * sizes_.tile_rows, head_rows_)};
    }

    const Attention& call_;
    const AttentionKernels& kernels_;
    const AttentionSizes sizes_;
    const int max_threads_;
    const Index head_rows_;  // of one key head
    const Index key_heads_;  // of the whole batch
    const Buffer summaries_;
};

}  // namespace

Index AttentionPlan::elements() const { return product({call_.batch, call_.heads, call_.queries, call_.keys}); }

void AttentionPlan::forward(Attention call) const {
    const Job job(call, max_threads_);
    job.decodes() ? job.decode() : job.prefill();
}

void AttentionPlan::backward(Attention call) const {
    const Job job(call, max_threads_);
    if (call.dquery.data || call.dkey.data || call.dvalue.data) job.input_gradients();
    if (call.dmask) job.mask_gradient();
    if (call.dsinks) job.sink_gradient();
}

}  // namespace nd
