// Submitting one op's kernels to Paddle's queue: in order, in sizes that suit the device, and with a workspace.
#pragma once

#include <algorithm>
#include <optional>
#include <utility>

#include "tensor.hpp"

namespace nd {

// As Limits in library.py. Asking the device at every call would be slow.
struct Limits {
    Index work_group, sub_group, compute_units, is_cpu, must_wait;
};

// The work-items that share a row: a sub-group for a narrow one, and a work-group for a wide one.
template <class Group>
struct Team {
    Group group;

    bool is_leader() const { return group.leader(); }
    float sum(float value) const { return sycl::reduce_over_group(group, value, sycl::plus<float>()); }
    float largest(float value) const { return sycl::reduce_over_group(group, value, sycl::maximum<float>()); }

    // Calls visit(column, count) for this work-item's chunks. Neighbours take neighbouring chunks.
    template <class Visit>
    void for_chunks(Index width, Visit visit) const {
        const Index step = Index(group.get_local_linear_range()) * kChunk;
        for (Index column = Index(group.get_local_linear_id()) * kChunk; column < width; column += step) {
            visit(column, elements_before(width, column));
        }
    }
};

// A CPU emulates a sub-group's vector loads by gathers, which is 30 times slower than giving one core the whole row.
struct Solo {
    bool is_leader() const { return true; }
    float sum(float value) const { return value; }
    float largest(float value) const { return value; }

    template <class Visit>
    void for_chunks(Index width, Visit visit) const {
        Index column = 0;
        for (; column + kChunk <= width; column += kChunk) visit(column, kChunk);
        if (column < width) visit(column, int(width - column));
    }
};

class Launcher {
public:
    // Without a queue it submits nothing, and only adds up the workspace.
    Launcher(sycl::queue* queue, Limits limits, char* workspace)
        : queue_(queue), limits_(limits), workspace_(workspace) {}

    Index workspace_bytes() const { return used_; }
    Index items_to_fill_device() const { return limits_.compute_units * limits_.sub_group * 16; }

    Tensor scratch(Index floats) {
        const Index offset = std::exchange(used_, used_ + ceiling(4 * floats, 256) * 256);
        return {queue_ ? workspace_ + offset : nullptr, kFloat32};
    }

    // body(team, row). The team's size depends on the width alone, so a row's result does not depend on the others.
    template <class Body>
    void for_rows(Index rows, Index width, Body body) {
        if (limits_.is_cpu) return for_spans(rows, [=](Index row) { body(Solo(), row); });
        const Index items = ceiling(width, kChunk * kChunksPerItem);
        if (items <= 2 * limits_.sub_group) {
            submit(ceiling(rows * limits_.sub_group, usual_size()), usual_size(), [=](sycl::nd_item<1> item) {
                const sycl::sub_group group = item.get_sub_group();
                const Index per_group = group.get_group_linear_range(),
                            step = per_group * Index(item.get_group_range(0));
                const Index first = Index(item.get_group(0)) * per_group + group.get_group_linear_id();
                for (Index row = first; row < rows; row += step) body(Team<sycl::sub_group>{group}, row);
            });
            return;
        }
        const Index size =
            std::min({ceiling(items, limits_.sub_group) * limits_.sub_group, limits_.work_group, kLargestSize});
        submit(rows, size, [=](sycl::nd_item<1> item) {
            const Team<sycl::group<1>> team{item.get_group()};
            for (Index row = item.get_group(0); row < rows; row += item.get_group_range(0)) body(team, row);
        });
    }

    // body(index)
    template <class Body>
    void for_each(Index count, Body body) {
        if (limits_.is_cpu) return for_spans(count, body);
        submit(ceiling(count, usual_size()), usual_size(), [=](sycl::nd_item<1> item) {
            for (Index index = item.get_global_id(0); index < count; index += item.get_global_range(0)) body(index);
        });
    }

    // What Paddle submits next must wait for us.
    void finish() {
        if (last_) queue_->ext_oneapi_submit_barrier({*std::exchange(last_, std::nullopt)});
        if (queue_ && limits_.must_wait) queue_->wait();
    }

private:
    static constexpr Index kChunksPerItem = 4, kLargestSize = 512;
    static constexpr Index kMostItems = Index(1) << 28;  // SYCL's ids must fit an int, so kernels stride beyond this

    Index usual_size() const { return std::min<Index>(limits_.work_group, 128); }

    // Work-groups of one, each with a span of consecutive indices.
    template <class Body>
    void for_spans(Index count, Body body) {
        const Index span = ceiling(count, 16 * limits_.compute_units);
        submit(ceiling(count, span), 1, [=](sycl::nd_item<1> item) [[sycl::reqd_work_group_size(1)]] {
            const Index first = Index(item.get_group(0)) * span;
            for (Index index = first, end = sycl::min(first + span, count); index < end; ++index) body(index);
        });
    }

    template <class Kernel>
    void submit(Index groups, Index size, Kernel kernel) {
        if (!queue_) return;
        const sycl::nd_range<1> range(std::min(groups, kMostItems / size) * size, size);
        if (queue_->is_in_order()) {
            queue_->parallel_for(range, kernel);
        } else {
            last_ = queue_->parallel_for(range, last_ ? *last_ : queue_->ext_oneapi_submit_barrier(), kernel);
        }
    }

    sycl::queue* queue_;
    Limits limits_;
    char* workspace_;
    Index used_ = 0;
    std::optional<sycl::event> last_;  // on a queue that is not in order
};

}  // namespace nd
