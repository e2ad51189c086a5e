#include "mask_reader.h"

#include <algorithm>
#include <cstring>

namespace nd {
namespace {

bool adds(const MaskGeometry& geometry, MaskData data) { return data.mask && geometry.added_dtype; }
bool selects(const MaskGeometry& geometry, MaskData data) { return data.mask && !geometry.added_dtype; }

bool converts_added(const MaskGeometry& geometry, MaskData data) {
    return adds(geometry, data) &&
           (*geometry.added_dtype != compute_dtype(geometry.dtype) || geometry.mask->width != geometry.keys);
}

const char* row_of(const MaskLayout& layout, const void* data, Index offset, Index row) {
    return static_cast<const char*>(data) + (offset + row * layout.query_stride) * layout.type.bytes;
}

}  // namespace

void flag_span(const KernelTable& kernels, const FlatMask& layout, const void* mask, Index first, Index length,
               Dtype compute, char* flags) {
    const MaskLayout& rows = layout.rows;
    const bool uniform = rows.width == 1;
    for (Index row = first / layout.row_length, column = first % layout.row_length; length > 0; ++row, column = 0) {
        const Index count = std::min(layout.row_length - column, length), bytes = count * size_of(compute);
        const char* source = row_of(rows, mask, rows.elements.offset(row) + (uniform ? 0 : column), 0);
        kernels.flag_nonzero(source, rows.type, uniform ? 1 : count, false, compute, flags);
        if (uniform) std::memset(flags, flags[0], bytes);
        flags += bytes;
        length -= count;
    }
}

Index MaskReader::scratch_bytes(const MaskGeometry& geometry, MaskData data, Index tile_rows) {
    const int arrays = converts_added(geometry, data) + (selects(geometry, data) || data.padding);
    return arrays * tile_rows * geometry.scratch_row_bytes();
}

MaskReader::MaskReader(const KernelTable& kernels, const MaskGeometry& geometry, MaskData data, Index tile_rows,
                       char* scratch)
    : kernels_(kernels),
      geometry_(geometry),
      data_(data),
      compute_(compute_dtype(geometry.dtype)),
      row_bytes_(geometry.scratch_row_bytes()),
      added_(scratch),
      kept_(scratch + (converts_added(geometry, data) ? tile_rows * row_bytes_ : 0)) {}

MaskTile MaskReader::read(Index first_row, Index rows) {
    MaskTile tile{first_row, rows, geometry_.visible(first_row), {}, {}};
    const Index columns = std::min(whole_packs(std::max<Index>(tile.visible + rows - 1, 1)), geometry_.keys);
    if (adds(geometry_, data_)) tile.added = added(tile, columns);
    if (selects(geometry_, data_) || data_.padding) tile.kept = kept(tile, columns);
    return tile;
}

MaskReader::Window MaskReader::window(const MaskLayout& layout, const MaskTile& tile, Index columns) {
    return {layout.elements.offset(tile.first_row), layout.query_stride ? tile.rows : 1, columns};
}

MaskRows MaskReader::added(const MaskTile& tile, Index columns) {
    const MaskLayout& layout = *geometry_.mask;
    const Window wanted = window(layout, tile, columns);
    if (!converts_added(geometry_, data_)) return {row_of(layout, data_.mask, wanted.offset, 0), layout.query_stride};
    if (wanted != mask_window_) {
        mask_window_ = wanted;
        for (Index row = 0; row < wanted.rows; ++row) {
            char* target = added_ + row * row_bytes_;
            // Adding -0.0 changes no value, not even a zero's sign.
            kernels_.widen(row_of(layout, data_.mask, wanted.offset, row), *geometry_.added_dtype, -0.0,
                           std::min(layout.width, columns), target);
            if (layout.width == 1) repeat_first(target, columns);
        }
    }
    return {added_, wanted.rows > 1 ? whole_packs(geometry_.keys) : 0};
}

MaskRows MaskReader::kept(const MaskTile& tile, Index columns) {
    const bool by_mask = selects(geometry_, data_);
    const Window mask = by_mask ? window(*geometry_.mask, tile, columns) : mask_window_;
    const Window padding = data_.padding ? window(*geometry_.padding, tile, columns) : padding_window_;
    const Index rows = std::max(by_mask ? mask.rows : 1, padding.rows);
    if (mask != mask_window_ || padding != padding_window_) {
        mask_window_ = mask;
        padding_window_ = padding;
        for (Index row = 0; row < rows; ++row) {
            char* flags = kept_ + row * row_bytes_;
            if (by_mask) flag_row(*geometry_.mask, data_.mask, mask, row, false, flags);
            if (data_.padding) flag_row(*geometry_.padding, data_.padding, padding, row, by_mask, flags);
        }
    }
    return {kept_, rows > 1 ? whole_packs(geometry_.keys) : 0};
}

// With `narrow`, only lanes that are already flagged can stay so.
void MaskReader::flag_row(const MaskLayout& layout, const void* data, Window window, Index row, bool narrow,
                          char* flags) const {
    kernels_.flag_nonzero(row_of(layout, data, window.offset, row), layout.type, std::min(layout.width, window.columns),
                          narrow, compute_, flags);
    if (layout.width == 1) repeat_first(flags, window.columns);
}

void MaskReader::repeat_first(char* row, Index columns) const {
    const Index bytes = columns * size_of(compute_);
    for (Index done = size_of(compute_); done < bytes; done *= 2) {
        std::memcpy(row + done, row, std::min(done, bytes - done));
    }
}

}  // namespace nd
