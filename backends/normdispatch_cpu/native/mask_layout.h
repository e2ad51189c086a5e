// Where the rows of broadcast masks lie, relative to the rows of the scores.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "kernel_table.h"

namespace nd {

using Shape = std::vector<Index>;

// Maps a flat index over some axes to an offset.
class Axes {
public:
    // Axes are added from the innermost out. Those that can be walked as one are merged.
    void add_outer(Index extent, Index stride);

    Index size() const { return size_; }
    Index offset(Index index) const;

private:
    struct Axis {
        Index extent, stride;
    };

    std::vector<Axis> axes_;
    Index size_ = 1;
};

// A contiguous mask of the scores' rank, each of whose extents is the scores' or 1.
struct MaskLayout {
    MaskLayout(const Shape& scores, const Shape& mask, MaskType type);

    MaskType type;
    Index width;         // the number of keys, or 1
    Index query_stride;  // elements from one query's row to the next one's; 0 if they share it
    Index sharing = 1;   // how many consecutive [queries, keys] matrices have the same mask
    Axes elements;       // a row of the scores -> the first element of its mask

    // The rows of the scores that use the mask's row m are own_rows.offset(m) + shared_rows.offset(any).
    Axes own_rows, shared_rows;
};

// A mask over a tensor of any rank that is walked as one flat array.
struct FlatMask {
    FlatMask(const Shape& tensor, const Shape& mask, MaskType type);

    Index elements;
    Index period;      // the mask repeats after this many elements
    Index row_length;  // rows are as long as the broadcast allows
    MaskLayout rows;

private:
    FlatMask(const std::pair<Shape, Shape>& merged, MaskType type);
};

// The shapes and dtypes of a call.
struct MaskGeometry {
    // A float mask is added, and any other selects. `padding` has the scores' rank too.
    MaskGeometry(const Shape& scores, Dtype dtype, bool causal, std::optional<MaskLayout> mask,
                 std::optional<Dtype> added_dtype, std::optional<MaskLayout> padding);

    // How many keys a row sees, before clamping to [0, keys].
    Index visible(Index row) const { return causal ? row % queries + 1 + keys - queries : keys; }

    // Bytes of scratch for a row in the compute dtype, in whole packs.
    Index scratch_row_bytes() const;

    Index rows, queries, keys;
    Dtype dtype;
    bool causal;
    std::optional<MaskLayout> mask, padding;
    std::optional<Dtype> added_dtype;
};

}  // namespace nd
