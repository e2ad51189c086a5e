// The kernels of attention, and their arguments.
#pragma once

#include "kernel_table.h"

namespace nd {

constexpr Index kBlockKeys = 64;             // keys that are packed, and skipped, together
constexpr Index kSplitKeys = 4 * kBlockKeys;  // keys of one decoding task
constexpr Index kSummaryQueries = 8;         // queries that share a MaskSummary

// A tensor of [batch, positions, heads, width]. Strides are in bytes.
struct HeadRows {
    char* data;
    Dtype dtype;
    Index width;
    Index batch_stride, position_stride, head_stride, column_stride;
};

// An axis of a tensor that broadcasts. The stride is in bytes, and is 0 for a size of 1.
struct Axis {
    Index size, stride;
};

// The extremes of a part of a mask, where a mask that selects counts as 0 or -inf, and a NaN as +inf.
struct MaskSummary {
    double smallest, largest;
};

struct DenseMask {
    const char* data;
    MaskType type;
    Dtype dtype;  // of a float mask
    Axis batch, head, query, key;
    Index query_groups, key_blocks;
    MaskSummary* summaries;  // [batch.size, head.size, query_groups, key_blocks]
};

struct PaddingMask {
    const char* data;
    MaskType type;
    Axis batch;
};

// startend_row_indices.
struct HiddenRanges {
    const char* data;
    Axis batch, head;
    Index bounds;  // for each key
    bool causal;
};

struct Dropout {
    bool drops;
    std::uint32_t last_dropped;  // a weight is kept if its hash is above this
    std::uint64_t seed;
    double factor;
};

// One call. Data that is absent or not wanted is null.
struct Attention {
    Index batch, queries, keys, heads, key_heads;
    Index group;            // heads / key_heads
    Index lowest, highest;  // query q sees at most the keys from q + lowest to q + highest
    double scale, softcap;  // the cap is 0 if there is none
    HeadRows query, key, value, y;
    DenseMask mask;
    PaddingMask padding;
    HiddenRanges ranges;
    Dropout dropout;
    const char* sinks;
    Dtype sinks_dtype;
    void* statistics;  // [batch, heads, queries, 2] of the compute dtype: the largest logit, and the sum of weights
    HeadRows grad, dquery, dkey, dvalue;
    char *dmask, *dsinks;
};

struct Span {
    Index first, end;
};

// Rows of some adjacent heads. Row i is query i / heads of head first_head + i % heads.
struct RowRange {
    Index batch, first_head, heads;
    Span rows;
};

// The memory that a task's caller must provide, and what it needs to size tasks.
struct AttentionSizes {
    Index tile_rows;
    Index forward_tile_bytes, backward_tile_bytes;    // scratch for each tile of a task
    Index settled_bytes;                              // the part of a forward tile that is too seldom used to be cached
    Index forward_block_bytes, backward_block_bytes;  // scratch for a task itself
    Index mask_gradient_bytes, sink_gradient_bytes;   // scratch for a task
    Index decode_bytes, decode_row_bytes;             // scratch for a task, and for each of its rows
    Index decoded_row_bytes;                          // a row's result from one split
    Index key_sums_bytes;                             // sums of dkey and dvalue for one key head
};

// Each function takes one task. All but `summarise` need the mask's summaries.
struct AttentionKernels {
    AttentionSizes (*sizes)(const Attention&);
    // Fills one row of `key_blocks` summaries.
    void (*summarise)(const Attention&, Index row);
    void (*prefill)(const Attention&, const RowRange&, char* scratch);
    // `decoded` is one split's results, of [key_heads, queries * group] rows.
    void (*decode)(const Attention&, Index batch, Span key_heads, Span keys, char* decoded, char* scratch);
    // `decoded` is that of all splits, one after another.
    void (*merge_decoded)(const Attention&, Index batch, Index key_head, const char* decoded, Index splits);
    // Writes the rows' dquery, and adds to `key_sums`.
    void (*backward)(const Attention&, const RowRange&, char* key_sums, char* scratch);
    // Adds up `parts` consecutive key sums, and writes them as dkey and dvalue.
    void (*merge_key_sums)(const Attention&, Index batch, Index key_head, Span keys, char* key_sums, Index parts);
    // The arguments index the mask. A task has at most `tile_rows` queries and kSplitKeys keys.
    void (*mask_gradient)(const Attention&, Index batch, Index head, Span queries, Span keys, char* scratch);
    void (*sink_gradient)(const Attention&, Index head, char* scratch);
};

struct AttentionTable {
    AttentionKernels narrow, wide;  // computing in float32, and in float64
};

ND_DECLARE_KERNELS(AttentionTable, attention_table)

}  // namespace nd
