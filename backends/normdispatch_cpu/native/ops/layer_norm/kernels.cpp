// LayerNorm. With means taken along a row, d = h - centre, and g = grad * scale:
//
//   r = 1 / sqrt(mean(d^2) - mean(d)^2 + epsilon)      n = (d - mean(d)) * r
//   dx = r * (g - mean(g) - n * mean(g * n))
//
// Any centre within a standard deviation of the mean keeps the variance from cancelling. Zero usually is one, so
// most rows take a single pass. The others are summed again from the cache, about the mean that was found.
#include "kernels/row_backward.h"
#include "table.h"

namespace nd::ND_ISA {
namespace {  // so that another op's kernels may use the same names

// The sums of d and of its square.
template <class C, class Read>
ND_INLINE auto sum_powers(Index width, Read read_pack) {
    using Sums = Both<Pack<C>>;
    return sum_row<C, Sums>(width, [&](Index column, auto count, Sums sums) ND_INLINE_LAMBDA {
        const Pack<C> d = read_pack(column, count);
        return Sums{sums.first + d, multiply_add(d, d, sums.second)};
    });
}

// The means of d and of its square.
template <class H, class C = Compute<H>>
__attribute__((noinline)) Both<C> moments_about(C centre, const H* h, Index width) {
    const Pack<C> centres = broadcast(centre);
    const auto sums = sum_powers<C>(width, [&](Index column, auto count) ND_INLINE_LAMBDA {
        const Pack<C> d = load(h + column, count) - centres;
        if constexpr (std::is_same_v<decltype(count), Whole>) {
            return d;
        } else {
            return splice(d, Pack<C>{}, count);
        }
    });
    const Short<C> lanes[] = {sums.first, sums.second, sums.first, sums.second};
    const Short<C> means = sum_each(lanes) / C(width);
    return {means[0], means[1]};
}

template <class C>
struct LayerNorm {
    using Value = C;
    static constexpr bool centred = true, rounds = false, usually_biased = true;

    C centre[kMaxTileRows], inverse_deviation[kMaxTileRows];
    C mean[kMaxTileRows], mean_square[kMaxTileRows];     // of d
    C mean_grad[kMaxTileRows], projection[kMaxTileRows];  // mean(g) and mean(g * d)

    template <class Reader>
    ND_INLINE void measure(Index rows, Index width, double /*epsilon*/, Reader reader) {
        both_row_means(rows, width, mean, mean_square,
                       [&](Index row) ND_INLINE_LAMBDA { return sum_powers<C>(width, reader(row)); });
    }

    void settle(const void* h, Dtype dtype, Index rows, Index width, double epsilon) {
        for (Index row = 0; row < rows; ++row) {
            centre[row] = 0;
            if (__builtin_expect(!is_centred(row), false)) {
                with_type<C>(dtype, [&](auto element) {
                    recentre(row, static_cast<const decltype(element)*>(h) + row * width, width);
                });
            }
            inverse_deviation[row] = 1 / square_root(Short<C>{variance(row) + C(epsilon)})[0];
        }
    }

    ND_INLINE C variance(Index row) const { return mean_square[row] - mean[row] * mean[row]; }

    // This is false if the squares overflowed, since those about a better centre might not.
    ND_INLINE bool is_centred(Index row) const {
        return mean[row] == 0 || (mean[row] * mean[row] < variance(row) && __builtin_isfinite(mean_square[row]));
    }

    // A rounded mean may still miss a nearly constant row by more than its spread, so this can take another pass.
    template <class H>
    void recentre(Index row, const H* h, Index width) {
        constexpr int most_passes = 3;
        for (int pass = 0; pass < most_passes && !is_centred(row); ++pass) {
            // If the sum overflowed, any of the values is a better centre than zero.
            const C better = __builtin_isfinite(mean[row]) ? centre[row] + mean[row] : load(h, Index(1)).low[0];
            if (better == centre[row]) return;
            const Both<C> moments = moments_about(better, h, width);
            centre[row] = better;
            mean[row] = moments.first;
            mean_square[row] = moments.second;
        }
    }

    ND_INLINE C inverse(Index row) const { return inverse_deviation[row]; }

    ND_INLINE auto normaliser(Index row) const {
        const Pack<C> centres = broadcast(centre[row]), r = broadcast(inverse_deviation[row]);
        const Pack<C> shift = broadcast(-mean[row] * inverse_deviation[row]);
        return [=](Pack<C> h) ND_INLINE_LAMBDA { return multiply_add(h - centres, r, shift); };
    }

    template <class Reader>
    ND_INLINE void project(Index rows, Index width, Reader reader) {
        using Sums = Both<Pack<C>>;
        both_row_means(rows, width, mean_grad, projection, [&](Index row) ND_INLINE_LAMBDA {
            const Pack<C> centres = broadcast(centre[row]);
            return sum_row<C, Sums>(width, [&](Index column, auto count, Sums sums) ND_INLINE_LAMBDA {
                const auto [h, g] = reader(row, column, count);
                return Sums{sums.first + g, multiply_add(g, h - centres, sums.second)};
            });
        });
    }

    ND_INLINE auto differentiator(Index row) const {
        const Pack<C> r = broadcast(inverse_deviation[row]), mean_g = broadcast(mean_grad[row]);
        const Pack<C> slope = broadcast((mean[row] * mean_grad[row] - projection[row]) * inverse_deviation[row]);
        return [=](Pack<C> n, Pack<C> g) ND_INLINE_LAMBDA { return multiply_add(n, slope, g - mean_g) * r; };
    }
};

}  // namespace

const RowKernels layer_norm_kernels = {row_forward<LayerNorm>, row_backward<LayerNorm>};

}  // namespace nd::ND_ISA
