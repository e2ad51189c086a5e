#include "channel_sums.h"

#include <algorithm>
#include <cmath>

namespace nd {
namespace {

// Null stays null.
template <class T>
T* shifted(T* start, Index count) {
    return start ? start + count : nullptr;
}

// Finds the two centred sums of every tile, and keeps them by part and channel.
template <class C>
class TileSums {
public:
    TileSums(const KernelTable& kernels, const ChannelLayout& layout, int max_threads, const void* x, const void* grad,
             const ThroughSilu<C>& silu = {})
        : kernels_(kernels),
          layout_(layout),
          by_planes_(layout.by_planes(kernels)),
          tiles_(layout, by_planes_),
          threads_(int(std::min<Index>(useful_threads(layout.bytes() * (grad ? 2 : 1), max_threads), tiles_.count()))),
          x_(static_cast<const char*>(x)),
          grad_(static_cast<const char*>(grad)),
          silu_(silu),
          columns_(by_planes_ ? 0 : whole_packs(tiles_.most_columns())),
          narrow_scratch_(threads_, (silu.slopes ? 5 : 3) * columns_),
          wide_scratch_(threads_, 2 * columns_),
          results_(2 * parts(), layout.channels) {}

    Index parts() const { return tiles_.parts(); }
    double* sums(Index part) const { return results_[2 * part]; }
    double* products(Index part) const { return results_[2 * part + 1]; }

    // Calls body(tile, slot) against the direction of the elementwise step that follows, which so starts in the cache.
    // With threads, that step starts at both ends.
    template <class Body>
    void for_each_tile(const Body& body) const {
        const Index count = tiles_.count(), middle = threads_ == 1 ? count : count / 2;
        const RowChunks chunks{count, (count + kMaxChunks - 1) / kMaxChunks};
        parallel_for(chunks.count(), threads_, [&](Index chunk, int slot) {
            for (Index i = chunks.first(chunk); i < chunks.end(chunk); ++i) {
                body(tiles_[i < middle ? middle - 1 - i : count - 1 - (i - middle)], slot);
            }
        });
    }

    // `centres` starts at the tile's first channel.
    void sum(const ChannelTile& tile, const C* centres, int slot) const { sum_spaced(tile, 1, centres, slot); }

    // Sums only a few values of each channel, from all over the tile, and returns how many.
    Index sum_sample(ChannelTile tile, const C* centres, int slot) const {
        constexpr Index min_values = 24, min_planes = 4;
        if (by_planes_) {
            const Index length = kernels_.pack_bytes / sizeof(C);
            tile.offset += (tile.length - length) / 2;
            tile.length = length;
        }
        const Index fold = tiles_.fold(), rows = tile.rows / fold;
        const Index wanted = std::max(min_planes, min_values / (fold * tile.length));
        const Index spacing = std::max<Index>(rows / wanted, 1);
        if (spacing > 1) tile.rows = rows / spacing * fold;
        sum_spaced(tile, spacing, centres, slot);
        return tile.rows * tile.length;
    }

private:
    // Takes the tile's rows, after folding, `spacing` apart.
    void sum_spaced(const ChannelTile& tile, Index spacing, const C* centres, int slot) const {
        const Index offset = tile.offset * size_of(layout_.dtype);
        const Index first = tile.first_channel;
        const CentredSumsArgs args{x_ + offset, shifted(grad_, offset), layout_.dtype,
                                   tile.rows, spacing * layout_.stride(), tile.channels, layout_.inner, tile.length,
                                   centres, sums(tile.part) + first, products(tile.part) + first,
                                   shifted(silu_.slopes, first), shifted(silu_.shifts, first),
                                   shifted(static_cast<char*>(silu_.kept), offset)};
        std::fill_n(args.sums, args.groups, 0.0);
        std::fill_n(args.products, args.groups, 0.0);
        if (by_planes_) return kernels_.sum_planes(args);
        if (layout_.inner == 1 && tiles_.fold() == 1) return kernels_.sum_columns(args, narrow_scratch_[slot]);
        sum_through_columns(args, slot);
    }

    // For channels that have several columns each.
    void sum_through_columns(const CentredSumsArgs& channels, int slot) const {
        const Index fold = tiles_.fold(), inner = layout_.inner, width = channels.groups * inner;
        C* recent = narrow_scratch_[slot];
        const auto by_column = [&](const void* values, Index scratch_row) -> const C* {
            if (!values) return nullptr;
            C* columns = recent + scratch_row * columns_;
            for (Index channel = 0; channel < channels.groups; ++channel) {
                std::fill_n(columns + channel * inner, inner, static_cast<const C*>(values)[channel]);
            }
            for (Index i = width; i < fold * width; ++i) columns[i] = columns[i - width];
            return columns;
        };
        double* sums = wide_scratch_[slot];
        double* products = sums + columns_;
        std::fill_n(sums, 2 * columns_, 0.0);

        CentredSumsArgs args{channels.x, channels.grad, channels.dtype, channels.rows / fold, channels.stride * fold,
                             fold * width, 1, 1, by_column(channels.centres, 2), sums, products,
                             by_column(channels.slopes, 3), by_column(channels.shifts, 4), channels.kept};
        kernels_.sum_columns(args, recent);
        if (const Index rest = channels.rows % fold) {
            const Index offset = args.rows * args.stride * size_of(args.dtype);
            args.x = static_cast<const char*>(args.x) + offset;
            args.grad = shifted(static_cast<const char*>(args.grad), offset);
            args.kept = shifted(static_cast<char*>(args.kept), offset);
            args.rows = 1;
            args.groups = rest * width;
            kernels_.sum_columns(args, recent);
        }

        for (Index first = 0; first < fold * width; first += width) {
            for (Index i = first; i < first + inner; ++i) {
                for (Index channel = 0; channel < channels.groups; ++channel) {
                    channels.sums[channel] += sums[i + channel * inner];
                    channels.products[channel] += products[i + channel * inner];
                }
            }
        }
    }

    const KernelTable& kernels_;
    ChannelLayout layout_;
    bool by_planes_;
    ChannelTiles tiles_;
    int threads_;
    const char *x_, *grad_;
    ThroughSilu<C> silu_;
    Index columns_;
    Rows<C> narrow_scratch_;
    Rows<double> wide_scratch_, results_;
};

// Sums a tile about centres that are within a standard deviation of its means, so that the variance loses at most
// a bit to cancellation. A sample nearly always finds such; if not, the tile is summed again while it is in the cache.
template <class C>
void sum_about_means(const TileSums<C>& tiles, const ChannelTile& tile, C* centres, int slot) {
    const double* sums = tiles.sums(tile.part) + tile.first_channel;
    const double* squares = tiles.products(tile.part) + tile.first_channel;
    const auto recentre_and_sum = [&](Index summed) {
        const double share = 1.0 / summed;
        for (Index i = 0; i < tile.channels; ++i) centres[i] = C(centres[i] + sums[i] * share);
        tiles.sum(tile, centres, slot);
    };
    std::fill_n(centres, tile.channels, C(0));
    recentre_and_sum(tiles.sum_sample(tile, centres, slot));
    const Index count = tile.rows * tile.length;
    for (Index i = 0; i < tile.channels; ++i) {
        if (2 * sums[i] * sums[i] > squares[i] * count || std::isinf(squares[i])) return recentre_and_sum(count);
    }
}

}  // namespace

template <class C, class R>
void channel_moments(const KernelTable& kernels, const ChannelLayout& layout, int max_threads, const void* x, R* mean,
                     R* variance) {
    const TileSums<C> tiles(kernels, layout, max_threads, x, nullptr);
    const Rows<C> centres(tiles.parts(), layout.channels);
    const Rows<double> counts(1, tiles.parts()), totals(3, layout.channels);
    tiles.for_each_tile([&](const ChannelTile& tile, int slot) {
        if (tile.first_channel == 0) counts[0][tile.part] = double(tile.rows * tile.length);
        sum_about_means(tiles, tile, centres[tile.part] + tile.first_channel, slot);
    });

    // Moves every part's sums to one centre per channel: the average of theirs.
    const Index channels = layout.channels;
    const double share = 1.0 / (layout.outer * layout.inner);
    double *common = totals[0], *sums = totals[1], *squares = totals[2];
    for (double* row : {common, sums, squares}) std::fill_n(row, channels, 0.0);
    for (Index part = 0; part < tiles.parts(); ++part) {
        const double weight = counts[0][part] * share;
        for (Index i = 0; i < channels; ++i) common[i] += weight * (double(centres[part][i]) - centres[0][i]);
    }
    for (Index i = 0; i < channels; ++i) common[i] += centres[0][i];
    for (Index part = 0; part < tiles.parts(); ++part) {
        const double count = counts[0][part], *own_sums = tiles.sums(part), *own_squares = tiles.products(part);
        const C* own_centres = centres[part];
        for (Index i = 0; i < channels; ++i) {
            const double distance = own_centres[i] - common[i], moved = own_sums[i] + count * distance;
            sums[i] += moved;
            squares[i] += own_squares[i] + distance * (own_sums[i] + moved);
        }
    }
    for (Index i = 0; i < channels; ++i) {
        const double excess = sums[i] * share, spread = squares[i] * share - excess * excess;
        mean[i] = R(common[i] + excess);
        variance[i] = R(spread < 0 ? 0 : spread);
    }
}

template <class C, class R>
void channel_gradient_sums(const KernelTable& kernels, const ChannelLayout& layout, int max_threads, const void* x,
                           const void* grad, const C* mean, const double* factor, R* sums, R* products,
                           const ThroughSilu<C>& silu) {
    const TileSums<C> tiles(kernels, layout, max_threads, x, grad, silu);
    tiles.for_each_tile([&](const ChannelTile& tile, int slot) { tiles.sum(tile, mean + tile.first_channel, slot); });

    const Index channels = layout.channels;
    double *all_sums = tiles.sums(0), *all_products = tiles.products(0);
    for (Index part = 1; part < tiles.parts(); ++part) {
        for (Index i = 0; i < channels; ++i) all_sums[i] += tiles.sums(part)[i];
        for (Index i = 0; i < channels; ++i) all_products[i] += tiles.products(part)[i];
    }
    for (Index i = 0; i < channels; ++i) {
        sums[i] = R(all_sums[i]);
        products[i] = R(all_products[i] * factor[i]);
    }
}

#define ND_INSTANTIATE(C, R)                                                                                     \
    template void channel_moments<C>(const KernelTable&, const ChannelLayout&, int, const void*, R*, R*);        \
    template void channel_gradient_sums(const KernelTable&, const ChannelLayout&, int, const void*, const void*, \
                                        const C*, const double*, R*, R*, const ThroughSilu<C>&);
ND_INSTANTIATE(float, float)
ND_INSTANTIATE(float, double)
ND_INSTANTIATE(double, double)

}  // namespace nd
