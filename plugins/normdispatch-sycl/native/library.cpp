// The C functions that library.py calls. No exception leaves them.
#include <cstring>
#include <string>

#include "batch_norm.hpp"
#include "masks.hpp"
#include "row_norms.hpp"

#define EXPORTED extern "C" __attribute__((visibility("default")))

namespace nd {
namespace {

thread_local std::string last_error;

template <class Work>
Index reporting_errors(Work work) {
    try {
        return work();
    } catch (const std::exception& error) {
        last_error = error.what();
        return -1;
    }
}

// The workspace's size in bytes, or -1 after an error. With a null queue, only that size is worked out.
template <class Call, class Tensors>
Index run(void (*op)(Launcher&, Call, Tensors), sycl::queue* queue, const Limits& limits, const void* call,
          const Dtype* dtypes, void* const* addresses) {
    constexpr int kCount = sizeof(Tensors) / sizeof(Tensor);
    Tensor tensors[kCount];
    for (int i = 0; i < kCount; ++i) tensors[i] = {addresses[i], dtypes[i]};
    return reporting_errors([&] {
        Launcher launcher(queue, limits, static_cast<char*>(addresses[kCount]));
        try {
            op(launcher, *static_cast<const Call*>(call), sycl::bit_cast<Tensors>(tensors));
        } catch (...) {
            launcher.finish();  // earlier kernels may still write to memory that Paddle is about to hand out again
            throw;
        }
        launcher.finish();
        return launcher.workspace_bytes();
    });
}

}  // namespace

// `addresses` has one for each of the op's tensors, and then the workspace's.
#define EXPORT_OP(op)                                                                                       \
    EXPORTED Index nd_##op(sycl::queue* queue, const Limits* limits, const void* call, const Dtype* dtypes, \
                           void* const* addresses) {                                                        \
        return run(op, queue, *limits, call, dtypes, addresses);                                            \
    }

EXPORT_OP(row_norm_forward)
EXPORT_OP(row_norm_backward)
EXPORT_OP(mask_add_forward)
EXPORT_OP(mask_add_backward)
EXPORT_OP(masked_softmax_forward)
EXPORT_OP(masked_softmax_backward)
EXPORT_OP(batch_norm_moments)
EXPORT_OP(batch_norm_sums)
EXPORT_OP(batch_norm_map)

EXPORTED const char* nd_last_error() { return last_error.c_str(); }

// `address` is of a tensor on the device, and must be memory that the queue's kernels can reach.
EXPORTED Index nd_describe(sycl::queue* queue, const void* address, Limits* limits) {
    return reporting_errors([&] {
        if (sycl::get_pointer_type(address, queue->get_context()) == sycl::usm::alloc::unknown) {
            throw std::runtime_error("the device's tensors are not USM allocations of its queue's context");
        }
        const sycl::device device = queue->get_device();
        if (!device.has(sycl::aspect::fp16)) throw std::runtime_error("the device cannot convert float16");
        const auto sizes = device.get_info<sycl::info::device::sub_group_sizes>();
        limits->work_group = device.get_info<sycl::info::device::max_work_group_size>();
        limits->sub_group = std::min<Index>(*std::max_element(sizes.begin(), sizes.end()), 32);
        limits->compute_units = device.get_info<sycl::info::device::max_compute_units>();
        limits->is_cpu = device.is_cpu();
        return 0;
    });
}

}  // namespace nd
