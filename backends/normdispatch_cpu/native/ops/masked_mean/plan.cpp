#include "plan.h"

#include <algorithm>
#include <cstring>

#include "buffer_pool.h"
#include "caches.h"
#include "channel_coefficients.h"
#include "isa.h"
#include "table.h"
#include "thread_pool.h"

namespace nd {
namespace {

// The values are summed in runs of this length whatever their shape, so neither the thread count nor the way that
// the mask is broadcast changes a bit.
constexpr Index kRunLength = 2048;

// A mask that repeats within this many elements is flagged once for the whole call.
constexpr Index kMaxSharedPeriod = 16 << 10;

RowChunks runs_of(const FlatMask& layout) { return {layout.elements, kRunLength}; }

// Flags for a run that one element of the mask decides, wide enough for either compute type.
struct alignas(kCacheLine) SameFlags {
    explicit SameFlags(int byte) { std::memset(bytes, byte, sizeof bytes); }

    char bytes[kRunLength * sizeof(double)];
};
const SameFlags kAllKept(0xff), kNoneKept(0);

// Returns the run's flags, which it writes to `scratch` unless they are all the same.
const char* flags_of_run(const KernelTable& kernels, const FlatMask& layout, const void* mask, Index first,
                         Index length, Dtype compute, char* scratch) {
    if (layout.rows.width == 1 && first % layout.row_length + length <= layout.row_length) {
        flag_span(kernels, layout, mask, first, 1, compute, scratch);
        return scratch[0] ? kAllKept.bytes : kNoneKept.bytes;
    }
    flag_span(kernels, layout, mask, first, length, compute, scratch);
    return scratch;
}

}  // namespace

MaskedMeanPlan::MaskedMeanPlan(const Shape& values, Dtype dtype, const Shape& mask, MaskType type, int max_threads)
    : broadcast_(values, mask, type), unbroadcast_(mask, mask, type), dtype_(dtype), max_threads_(max_threads) {}

// Calls body(first, length, flags) for each run.
template <class Body>
void MaskedMeanPlan::for_each_run(const KernelTable& kernels, const FlatMask& layout, const void* mask, bool streams,
                                  const Body& body) const {
    const Dtype compute = compute_dtype(dtype_);
    const Index bytes = layout.elements * size_of(dtype_), flag_bytes = size_of(compute);
    const int threads = useful_threads(bytes, max_threads_);
    const RowChunks runs = runs_of(layout), chunks = balanced_chunks(runs.count(), bytes, threads);
    const bool shared = layout.period <= kMaxSharedPeriod;
    const Index held = shared ? std::min(layout.period + kRunLength, layout.elements) : threads * kRunLength;
    const Buffer scratch(held * flag_bytes);
    if (shared) flag_span(kernels, layout, mask, 0, held, compute, scratch.data());
    parallel_for(chunks.count(), threads, [&](Index chunk, int slot) {
        for (Index run = chunks.first(chunk); run < chunks.end(chunk); ++run) {
            const Index first = runs.first(run), length = runs.end(run) - first;
            char* flags = scratch.data() + (shared ? first % layout.period : slot * kRunLength) * flag_bytes;
            body(first, length, shared ? flags : flags_of_run(kernels, layout, mask, first, length, compute, flags));
        }
        if (streams) kernels.finish_streaming();
    });
}

void MaskedMeanPlan::forward(const void* values, const void* mask, void* y) const {
    const KernelTable& kernels = active_kernels();
    const auto sum = masked_mean_kernels(kernels.isa).sum;
    const Index runs = runs_of(broadcast_).count();
    const Buffer results(2 * runs * sizeof(double));
    double *sums = reinterpret_cast<double*>(results.data()), *counts = sums + runs;
    const Index mask_item = elements() == unbroadcast_.elements ? broadcast_.rows.type.bytes : 0;
    for_each_run(kernels, broadcast_, mask, false, [&](Index first, Index length, const void* flags) {
        const Index next = std::min(first + length, elements() - length);
        const char* run = static_cast<const char*>(values) + first * size_of(dtype_);
        const UpcomingMask upcoming{static_cast<const char*>(mask) + next * mask_item, mask_item};
        const Selection kept = flags == kNoneKept.bytes ? Selection{} : sum(run, dtype_, flags, length, upcoming);
        sums[first / kRunLength] = kept.sum;
        counts[first / kRunLength] = kept.count;
    });
    double mean = kernels.add_up(sums, runs) / std::max(kernels.add_up(counts, runs), 1.0);
    kernels.merge_sums(&mean, 1, 0, 1, dtype_, y);
}

double MaskedMeanPlan::count_kept(const KernelTable& kernels, const void* mask) const {
    const auto count = masked_mean_kernels(kernels.isa).count;
    const Index runs = runs_of(unbroadcast_).count();
    const Buffer results(runs * sizeof(double));
    double* counts = reinterpret_cast<double*>(results.data());
    for_each_run(kernels, unbroadcast_, mask, false, [&](Index first, Index length, const void* flags) {
        counts[first / kRunLength] = count(dtype_, flags, length);
    });
    return kernels.add_up(counts, runs) * (broadcast_.elements / unbroadcast_.elements);
}

void MaskedMeanPlan::backward(const void* grad, const void* mask, void* dvalues) const {
    const KernelTable& kernels = active_kernels();
    const auto spread = masked_mean_kernels(kernels.isa).spread;
    double share = 0;
    with_compute_type(dtype_, [&](auto compute) {
        kernels.widen(grad, dtype_, -0.0, 1, &compute);
        share = compute / std::max(count_kept(kernels, mask), 1.0);
    });
    const Index item = size_of(dtype_);
    const bool stream = worth_streaming(elements() * item, max_threads_) && can_stream(dvalues, kRunLength * item);
    for_each_run(kernels, broadcast_, mask, stream, [&](Index first, Index length, const void* flags) {
        spread(share, dtype_, flags, length, static_cast<char*>(dvalues) + first * item, stream);
    });
}

}  // namespace nd
