// Flags clear the bits of a deselected value, because multiplying by zero would let a NaN through.
#include "kernels/flags.h"
#include "table.h"

namespace nd::ND_ISA {
namespace {

template <class C>
ND_INLINE double total_of(Short<C> lanes) {
    double total = 0;
    for (unsigned lane = 0; lane < sizeof lanes / sizeof(C); ++lane) total += lanes[lane];
    return total;
}

template <class T, class C = Compute<T>>
Selection sum_of(const T* values, const C* flags, Index length, UpcomingMask mask) {
    using Sums = Both<Pack<C>>;
    const auto lanes = sum_row<C, Sums>(length, [=](Index i, auto n, Sums sums) ND_INLINE_LAMBDA {
        prefetch(values + i, 2 * kPrefetchBytes / sizeof(T));
        for (Index byte = 0; byte < Pack<C>::size * mask.bytes_per_value; byte += kCacheLine) {
            __builtin_prefetch(mask.data + i * mask.bytes_per_value + byte, 0, int(Cache::second_level));
        }
        const Pack<C> kept = load(flags + i, n);
        return sums + Sums{only(kept, load(values + i, n)), only(kept, broadcast(C(1)))};
    });
    return {total_of<C>(lanes.first), total_of<C>(lanes.second)};
}

template <class C>
double count_of(const C* flags, Index length) {
    return total_of<C>(sum_row<C>(length, [=](Index i, auto n, Pack<C> sum) ND_INLINE_LAMBDA {
        return sum + only(load(flags + i, n), broadcast(C(1)));
    }));
}

Selection sum(const void* values, Dtype dtype, const void* flags, Index length, UpcomingMask mask) {
    return with_type(dtype, [=](auto element) {
        using T = decltype(element);
        return sum_of(static_cast<const T*>(values), static_cast<const Compute<T>*>(flags), length, mask);
    });
}

double count(Dtype dtype, const void* flags, Index length) {
    return dtype == Dtype::float64 ? count_of(static_cast<const double*>(flags), length)
                                   : count_of(static_cast<const float*>(flags), length);
}

void spread(double share, Dtype dtype, const void* flags, Index length, void* target, bool stream) {
    with_type(dtype, [=](auto element) {
        using T = decltype(element);
        using C = Compute<T>;
        const Pack<C> shares = broadcast(C(share));
        const C* kept = static_cast<const C*>(flags);
        T* gradient = static_cast<T*>(target);
        for_each_pack<C>(length, [&](Index i, auto n) ND_INLINE_LAMBDA {
            store_output(gradient + i, only(load(kept + i, n), shares), n, stream);
        });
    });
}

}  // namespace

const MaskedMeanKernels masked_mean_kernels = {sum, count, spread};

}  // namespace nd::ND_ISA
