// How GroupNorm cuts a tensor into blocks of whole groups, each of which goes through all steps while it is in the
// cache. The cut depends on the shape alone, so that sums have the same bits for any number of threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <new>

#include "channel_tiles.h"
#include "plan.h"

namespace nd {

// Some groups of one sample, or all groups of some samples. To the channel code, each sample has channels of its own.
struct GroupBlock {
    ChannelLayout layout;
    Index offset;                   // of its first element
    Index first_channel, channels;  // of one sample
    Index band;                     // the blocks of a band that have the same channels run in order, on one thread
    Index next;                     // the distance in elements to the block that this thread is likely to take next
    int threads;
};

class GroupBlocks {
public:
    // `tensors` is how many of x's size the call reads and writes.
    GroupBlocks(const GroupNormPlan& plan, const KernelTable& kernels, int tensors) : plan_(plan) {
        const Index members = plan.members(), group_elements = members * plan.positions;
        const Index coefficients = ChannelLayout{1, 1, plan.positions, plan.dtype}.by_planes(kernels) ? members
                                                                                                     : group_elements;
        const Index fitting = std::max<Index>(std::min(kElements / group_elements, kCoefficients / coefficients), 1);
        const Index fewest = (plan.groups + kMaxChunks - 1) / kMaxChunks;
        groups_ = {plan.groups, plan.channels_last ? plan.groups : std::clamp(fitting, fewest, plan.groups)};
        samples_ = {plan.batch, plan.channels_last ? 1 : std::clamp<Index>(fitting / plan.groups, 1, plan.batch)};
        const Index bands = (kTasks + groups_.count() - 1) / groups_.count();
        bands_ = {samples_.count(), (samples_.count() + bands - 1) / bands};

        // Threads share each block if whole ones would leave them idle. Sharing has a cost, so it must win clearly.
        const Index item = size_of(plan.dtype), tasks = bands_.count() * groups_.count();
        const int across = useful_threads(tensors * plan.elements() * item, plan.max_threads);
        const int within = useful_threads(tensors * most_channels() * plan.positions * item, plan.max_threads);
        const bool shares = 8 * tasks < 7 * within * ((tasks + across - 1) / across);
        across_ = shares ? 1 : int(std::min<Index>(across, tasks));
        within_ = shares ? within : 1;
    }

    Index bands() const { return bands_.count(); }
    Index most_samples() const { return samples_.rows_per_chunk; }
    Index most_channels() const { return most_samples() * groups_.rows_per_chunk * plan_.members(); }
    int slots() const { return across_; }
    int threads_per_block() const { return within_; }

    // Calls body(block, slot), which may throw std::bad_alloc.
    template <class Body>
    void for_each(const Body& body) const {
        std::atomic<bool> out_of_memory{false};
        parallel_for(bands() * groups_.count(), across_, [&](Index task, int slot) {
            const Index band = task / groups_.count(), part = task % groups_.count();
            try {
                for (Index i = bands_.first(band); i < bands_.end(band); ++i) body(block(band, i, part, slot), slot);
            } catch (const std::bad_alloc&) {
                out_of_memory = true;
            }
        });
        if (out_of_memory) throw std::bad_alloc();
    }

private:
    static constexpr Index kElements = 16 << 10;  // with their gradients, they stay in the second-level cache
    static constexpr Index kCoefficients = 1024;
    static constexpr Index kTasks = 256;  // roughly; each band has its own sums for the parameters' gradients

    GroupBlock block(Index band, Index chunk, Index part, int slot) const {
        const Index sample = samples_.first(chunk), samples = samples_.end(chunk) - sample, positions = plan_.positions;
        const Index first = groups_.first(part) * plan_.members();
        const Index channels = groups_.end(part) * plan_.members() - first;
        const ChannelLayout layout = plan_.channels_last ? ChannelLayout{positions, channels, 1, plan_.dtype}
                                                         : ChannelLayout{1, samples * channels, positions, plan_.dtype};
        const Index next = chunk + 1 < bands_.end(band) ? samples * plan_.channels * positions
                           : slot == 0                  ? layout.elements()
                                                        : -layout.elements();  // workers go backwards
        return {layout, (sample * plan_.channels + first) * positions, first, channels, band, next, within_};
    }

    const GroupNormPlan& plan_;
    RowChunks groups_, samples_, bands_;  // a band is some chunks of samples
    int across_, within_;
};

}  // namespace nd
