// What each instruction set's build of kernels/ provides.
//
// Plain data only: an inline function defined here would be compiled once per instruction set,
// and the linker would keep any one of the copies for all callers.
#pragma once

#include "dtype.h"

namespace nd {

// `scale` and `bias` have the compute dtype. Optional tensors are null when absent.
struct RmsNormForwardArgs {
    const void* x;
    const void* residual;
    const void* scale;
    const void* bias;
    void* total;
    void* y;
    Dtype x_dtype, residual_dtype, total_dtype, y_dtype, round_to;
    Index width;
    Index tile_rows;
    double epsilon;
    bool stream;
    bool paired;  // total and y are bfloat16, and `scale` and `bias` have been through `pair_lanes`
};

struct RmsNormBackwardArgs {
    const void* grad;
    const void* x;
    const void* total_grad;
    const void* scale;
    void* dx;
    Dtype x_dtype, grad_dtype, round_to;
    Index width;
    Index tile_rows;
    double epsilon;
    bool stream;
};

// Column sums over a range of rows. Both arrays are a row wide, or null if the sum is not wanted.
struct ColumnSums {
    double* sums;  // the result
    void* recent;  // scratch of the compute dtype
};

// Rows whose statistics are found together, so that their reductions and square roots overlap.
constexpr Index kMaxTileRows = 16;

constexpr Index kPairedWidthMultiple = 32;

// As much of a mask's dtype as it takes to tell zero from the rest.
struct MaskType {
    int bytes;
    bool floating;
};

struct MaskArgs {
    const void* source;  // the scores, or in a backward the gradient
    const void* y;       // for the backward of softmax
    void* target;        // y, or dscores, which is null if not wanted
    Dtype dtype;
    Index keys;
    double scale;
    bool stream;
};

// Rows of the compute dtype, `stride` elements apart; null and 0 if absent.
struct MaskRows {
    const void* first;
    Index stride;
};

// Consecutive queries, and their masks.
struct MaskTile {
    Index first_row, rows;
    Index visible;  // row i sees the first visible + i keys, which may be fewer than none or more than all
    MaskRows added;
    MaskRows kept;  // from `flag_nonzero`
};

// `row` is in the compute dtype. The forward of softmax uses it as scratch, in whole packs. A backward
// adds each row's share of dmask to it, unless it is null.
using MaskKernel = void (*)(const MaskArgs&, const MaskTile&, void* row);

// A multiple of every instruction set's pack.
constexpr Index kMaxPackSize = 32;

static constexpr Index whole_packs(Index count) { return (count + kMaxPackSize - 1) / kMaxPackSize * kMaxPackSize; }

// Sums of g and of g * (x - centre), where g is grad, or x - centre itself if `grad` is null. The block has `rows`
// rows, `stride` elements apart, of `groups` groups, `group_stride` apart, of `length` elements.
struct CentredSumsArgs {
    const void* x;
    const void* grad;
    Dtype dtype;
    Index rows, stride, groups, group_stride, length;
    const void* centres;      // per group, in the compute dtype
    double *sums, *products;  // per group; added to
};

// Coefficients of the compute dtype. Element i of a tensor takes entry i / run % period.
struct ChannelMapArgs {
    const void* x;
    const void* grad;
    void* target;  // (x - centre) * slope + shift, or with `grad`, (that + grad) * scale
    Dtype dtype;
    const void *centre, *slope, *shift, *scale;  // each goes on cyclically for kMaxPackSize more entries
    Index run, period;                           // `run` is at least a pack, or it is 1 and `period` is
    Index rows, stride;                          // unless `run` is 1, the range is repeated for these rows
    Index ahead;                                 // how many elements on to prefetch
    bool stream;
    bool paired;  // `run` is 1, the dtype is bfloat16, and the coefficients have been through `pair_lanes`
};

struct KernelTable {
    Index pack_bytes;  // of the compute dtype
    // target[i] = source[i] + offset, in the compute dtype of `dtype`.
    void (*widen)(const void* source, Dtype dtype, double offset, Index count, void* target);
    // Puts values in the lane order in which bfloat16 is cheapest. `count` is a multiple of kPairedWidthMultiple.
    void (*pair_lanes)(float* values, Index count);
    // target[i] = sums[i] + sums[stride + i] + ..., added in that order. Overwrites sums[0, count).
    void (*merge_sums)(double* sums, Index parts, Index stride, Index count, Dtype dtype, void* target);
    // `tile` is scratch for one tile of `total`; it is used only when streaming with a residual.
    void (*rms_norm_forward)(const RmsNormForwardArgs&, Index first_row, Index end_row, void* tile);
    void (*rms_norm_backward)(const RmsNormBackwardArgs&, Index first_row, Index end_row, ColumnSums dweight,
                              ColumnSums dbias);
    // Sets all bits of flags[i], which is as wide as `compute`, if source[i] is not zero; else none.
    // With `narrow`, a flag that is clear stays so.
    void (*flag_nonzero)(const void* source, MaskType type, Index count, bool narrow, Dtype compute, void* flags);
    // Moves `recent` into `sums`.
    void (*flush_sums)(ColumnSums, Index width, Dtype compute);
    double (*add_up)(const double* values, Index count);
    // A thread calls this after its last mask kernel that streams.
    void (*finish_streaming)();
    MaskKernel mask_add_forward, mask_add_backward, masked_softmax_forward, masked_softmax_backward;
    // For groups of at least a pack.
    void (*sum_planes)(const CentredSumsArgs&);
    // For adjacent groups of one element. `recent` is scratch for twice whole_packs(groups) of the compute dtype.
    void (*sum_columns)(const CentredSumsArgs&, void* recent);
    // `first` is a multiple of kMaxPackSize.
    void (*map_channels)(const ChannelMapArgs&, Index first, Index end);
};

}  // namespace nd
