#include "channel_tiles.h"

#include <algorithm>
#include <numeric>

namespace nd {
namespace {

constexpr Index kTileElements = 64 << 10;  // stays in the cache
constexpr Index kMaxTiles = 2048;          // roughly; adding up many more would drift in float64
constexpr Index kMaxColumns = 1024;        // their running sums stay in the first-level cache

// Starting and finishing a tile has a cost per channel or column, which these outweigh.
constexpr Index kMinPlaneValues = 4096, kMinColumnRows = 256;

RowChunks about(Index size, Index total) {
    const Index count = std::max<Index>(total / std::max<Index>(size, 1), 1);
    return {total, (total + count - 1) / count};
}

// Enough rows to make whole packs, or else to make the partial pack rare.
Index rows_to_fold(Index rows, Index width) {
    constexpr Index min_columns = 512, min_folded_rows = 32;
    const Index whole = kMaxPackSize / std::gcd(width, kMaxPackSize);
    const Index fold = whole * width <= kMaxColumns ? whole * std::max<Index>(min_columns / (whole * width), 1)
                                                    : kMaxColumns / width;
    return std::max<Index>(std::min(fold, rows / min_folded_rows), 1);
}

}  // namespace

ChannelTiles::ChannelTiles(const ChannelLayout& layout, bool by_planes) : layout_(layout) {
    const Index elements = std::max(kTileElements, layout.outer * layout.stride() / kMaxTiles);
    plane_ = about(elements, layout.inner);
    if (by_planes) {
        // A block of channels splits its rows and planes as the whole tensor does, so that it gets the same sums.
        rows_ = about(std::max(kMinPlaneValues / layout.inner, elements / layout.stride()), layout.outer);
        channels_ = about(elements / (rows_.rows_per_chunk * plane_.rows_per_chunk), layout.channels);
        return;
    }
    fold_ = rows_to_fold(layout.outer, layout.width());
    channels_ = about(kMaxColumns / layout.inner, layout.channels);
    channels_.rows_per_chunk = std::min(whole_packs(channels_.rows_per_chunk), layout.channels);
    const Index folded_rows = std::max(kMinColumnRows, elements / most_columns());
    rows_ = {layout.outer, fold_ * about(folded_rows, (layout.outer + fold_ - 1) / fold_).rows_per_chunk};
}

ChannelTile ChannelTiles::operator[](Index index) const {
    const Index part = index / channels_.count(), group = index % channels_.count();
    const Index band = part / plane_.count(), piece = part % plane_.count();
    const Index channel = channels_.first(group);
    return {part,
            channel,
            channels_.end(group) - channel,
            rows_.first(band) * layout_.stride() + channel * layout_.inner + plane_.first(piece),
            rows_.end(band) - rows_.first(band),
            plane_.end(piece) - plane_.first(piece)};
}

}  // namespace nd
