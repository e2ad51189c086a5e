// Gives kernels the masks of a few rows in one form, which spares them a variant per dtype and broadcast.
#pragma once

#include "mask_layout.h"

namespace nd {

// Null for a mask that is absent, or that the kernel does not need.
struct MaskData {
    const void* mask;
    const void* padding;
};

// Flags `length` elements from `first` on, as `flag_nonzero` does.
void flag_span(const KernelTable& kernels, const FlatMask& layout, const void* mask, Index first, Index length,
               Dtype compute, char* flags);

// For one thread. It remembers what it converted last, so tiles that share their masks should be read in a run.
class MaskReader {
public:
    static Index scratch_bytes(const MaskGeometry& geometry, MaskData data, Index tile_rows);

    MaskReader(const KernelTable& kernels, const MaskGeometry& geometry, MaskData data, Index tile_rows, char* scratch);

    // The rows lie in one [queries, keys] matrix. The result is valid until the next call.
    MaskTile read(Index first_row, Index rows);

private:
    // A part of a mask, in elements.
    struct Window {
        Index offset = 0, rows = 0, columns = 0;

        bool operator!=(const Window& other) const {
            return offset != other.offset || rows != other.rows || columns != other.columns;
        }
    };

    static Window window(const MaskLayout& layout, const MaskTile& tile, Index columns);
    MaskRows added(const MaskTile& tile, Index columns);
    MaskRows kept(const MaskTile& tile, Index columns);
    void flag_row(const MaskLayout& layout, const void* data, Window window, Index row, bool narrow, char* flags) const;
    void repeat_first(char* row, Index columns) const;

    const KernelTable& kernels_;
    const MaskGeometry& geometry_;
    const MaskData data_;
    const Dtype compute_;
    const Index row_bytes_;
    char* const added_;
    char* const kept_;
    Window mask_window_, padding_window_;
};

}  // namespace nd
