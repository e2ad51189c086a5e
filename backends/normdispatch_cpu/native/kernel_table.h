// The kernels that ops share, which are built once per instruction set. An op's own are in its table.h.
//
// These headers hold only plain data and static functions. An inline function would be compiled once per
// instruction set, and the linker would keep any one of the copies for all callers.
#pragma once

#include "dtype.h"

namespace nd {

enum class Isa { baseline, avx2, avx512, neon };

// Column sums over a range of rows. Both arrays are a row wide, or null if the sum is not wanted.
struct ColumnSums {
    double* sums;  // the result
    void* recent;  // scratch of the compute dtype
};

// Rows whose statistics are found together, so that their reductions and square roots overlap.
constexpr Index kMaxTileRows = 16;

constexpr Index kPairedWidthMultiple = 32;

// How far ahead of a loop to fetch, so that memory has answered by the time that the loop gets there.
constexpr Index kPrefetchBytes = 2048;

// As much of a mask's dtype as it takes to tell zero from the rest.
struct MaskType {
    int bytes;
    bool floating;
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
    // Per group, like the centres. Unless they are null, g is grad * silu'((x - centre) * slope + shift).
    const void *slopes, *shifts;
    void* kept;  // null, or where to store that g; the dtype is then the compute dtype
};

// What `map_channels` stores. With d = x - centre and z = d * slope + shift:
enum class ChannelFormula {
    affine,             // z
    silu,               // silu(z)
    gradient,           // (z + grad) * scale
    weighted_gradient,  // (z + grad * weight) * scale
    silu_gradient,      // the same for grad * silu'(d * scale * weight + bias); for half types only
};

// Coefficients of the compute dtype. Element i of a tensor takes entry i / run % period.
struct ChannelMapArgs {
    const void* x;
    const void* grad;
    void* target;  // may be `grad`
    Dtype dtype;
    ChannelFormula formula;
    const void *centre, *slope, *shift, *scale, *weight, *bias;  // each goes on cyclically for kMaxPackSize entries
    Index run, period;   // `run` is at least a pack, or it is 1 and `period` is
    Index rows, stride;  // unless `run` is 1, the range is repeated for these rows
    Index ahead;         // how many elements on to prefetch
    bool stream;
    bool paired;  // `run` is 1, the dtype is bfloat16, and the coefficients have been through `pair_lanes`
};

struct KernelTable {
    Isa isa;
    Index pack_bytes;  // of the compute dtype
    // target[i] = source[i] + offset, in the compute dtype of `dtype`.
    void (*widen)(const void* source, Dtype dtype, double offset, Index count, void* target);
    // Puts values in the lane order in which bfloat16 is cheapest. `count` is a multiple of kPairedWidthMultiple.
    void (*pair_lanes)(float* values, Index count);
    // target[i] = sums[i] + sums[stride + i] + ..., added in that order. Overwrites sums[0, count).
    void (*merge_sums)(double* sums, Index parts, Index stride, Index count, Dtype dtype, void* target);
    // Sets all bits of flags[i], which is as wide as `compute`, if source[i] is not zero; else none.
    // With `narrow`, a flag that is clear stays so.
    void (*flag_nonzero)(const void* source, MaskType type, Index count, bool narrow, Dtype compute, void* flags);
    // Moves `recent` into `sums`.
    void (*flush_sums)(ColumnSums, Index width, Dtype compute);
    double (*add_up)(const double* values, Index count);
    // A thread calls this after its last kernel that streams, unless the kernel does so itself.
    void (*finish_streaming)();
    // For groups of at least a pack.
    void (*sum_planes)(const CentredSumsArgs&);
    // For adjacent groups of one element. `recent` is scratch for twice whole_packs(groups) of the compute dtype.
    void (*sum_columns)(const CentredSumsArgs&, void* recent);
    // `first` is a multiple of kMaxPackSize.
    void (*map_channels)(const ChannelMapArgs&, Index first, Index end);
};

}  // namespace nd

// The build defines ND_HAS_<name> for each instruction set that it compiles kernels for, besides the baseline.
#if defined(ND_HAS_avx2)
#define ND_AVX2_TABLE(name) &avx2::name
#else
#define ND_AVX2_TABLE(name) nullptr
#endif
#if defined(ND_HAS_avx512)
#define ND_AVX512_TABLE(name) &avx512::name
#else
#define ND_AVX512_TABLE(name) nullptr
#endif
#if defined(ND_HAS_neon)
#define ND_NEON_TABLE(name) &neon::name
#else
#define ND_NEON_TABLE(name) nullptr
#endif

// Declares `const Table name` in each instruction set's namespace, for a kernels.cpp to define, and a function
// `name(isa)` that picks one. The table must be a constant: code that ran at load time would run on any processor.
#define ND_DECLARE_KERNELS(Table, name)                                                                              \
    namespace baseline { extern const Table name; }                                                                  \
    namespace avx2 { extern const Table name; }                                                                      \
    namespace avx512 { extern const Table name; }                                                                    \
    namespace neon { extern const Table name; }                                                                      \
    static inline const Table& name(Isa isa) {                                                                       \
        static const Table* const tables[] = {&baseline::name, ND_AVX2_TABLE(name), ND_AVX512_TABLE(name),           \
                                              ND_NEON_TABLE(name)};                                                  \
        return *tables[int(isa)];                                                                                    \
    }

namespace nd {
ND_DECLARE_KERNELS(KernelTable, kernel_table)
}
