// Where a channel's values lie, and how a reduction over them is cut into tiles.
#pragma once

#include "kernel_table.h"
#include "thread_pool.h"

namespace nd {

// A contiguous [outer, channels, inner] tensor, or a block of its channels: `outer` rows, with a plane per channel.
struct ChannelLayout {
    Index outer, channels, inner;
    Dtype dtype;
    Index other_channels = 0;  // those of the tensor that are outside the block
    Index next_block = 0;      // the distance in channels to the block that this thread will take next

    Index stride() const { return (channels + other_channels) * inner; }
    Index width() const { return channels * inner; }
    Index elements() const { return outer * width(); }
    Index bytes() const { return elements() * size_of(dtype); }

    // Whether kernels vectorise along a plane. If not, each element of a row is a column with a lane of its own.
    bool by_planes(const KernelTable& kernels) const {
        return inner * size_of(compute_dtype(dtype)) >= kernels.pack_bytes;
    }
};

struct ChannelTile {
    Index part;  // which of the tiles that have these channels
    Index first_channel, channels;
    Index offset, rows, length;  // the first element, the number of rows, and how much of each plane
};

// The split depends on the shape alone, so that sums have the same bits for any number of threads.
class ChannelTiles {
public:
    ChannelTiles(const ChannelLayout& layout, bool by_planes);

    Index count() const { return parts() * channels_.count(); }
    Index parts() const { return rows_.count() * plane_.count(); }
    // In the order of their first elements, but for the pieces of long planes.
    ChannelTile operator[](Index index) const;

    // How many narrow rows the column kernel takes as one. If above 1, a tile has all channels.
    Index fold() const { return fold_; }
    Index most_columns() const { return fold_ * channels_.rows_per_chunk * layout_.inner; }

private:
    ChannelLayout layout_;
    Index fold_ = 1;
    RowChunks rows_, channels_, plane_;
};

}  // namespace nd
