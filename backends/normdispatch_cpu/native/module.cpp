// The Python module. Tensors arrive as addresses, with 0 for one that is absent.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <exception>
#include <memory>

#include "batch_norm_plan.h"
#include "buffer_pool.h"
#include "isa.h"
#include "mask_plan.h"
#include "rms_norm_plan.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace nd {
namespace {

using Address = std::uintptr_t;

void* pointer(Address address) { return reinterpret_cast<void*>(address); }

// Below this a kernel takes microseconds, while winning the GIL back can take milliseconds.
constexpr Index kMinElementsToReleaseGil = 32 << 10;

template <class Work>
void run_kernel(Index elements, Work work) {
    if (elements < kMinElementsToReleaseGil) return work();
    std::exception_ptr failure;
    PyThreadState* state = PyEval_SaveThread();
    try {
        work();
    } catch (...) {
        failure = std::current_exception();
    }
    try {
        PyEval_RestoreThread(state);
    } catch (...) {
        // An exiting interpreter ends daemon threads here by unwinding them, which would abort
        // the process in nanobind's noexcept frames. Wait for the exit, as Python 3.14 does.
        for (;;) pause();
    }
    if (failure) std::rethrow_exception(failure);
}

nb::dlpack::dtype numpy_dtype(Dtype dtype) {
    // NumPy has no bfloat16; Paddle reads uint16 as that.
    const auto code = dtype == Dtype::bfloat16 ? nb::dlpack::dtype_code::UInt : nb::dlpack::dtype_code::Float;
    return {std::uint8_t(code), std::uint8_t(8 * size_of(dtype)), 1};
}

nb::ndarray<nb::numpy> pooled_array(const std::vector<std::size_t>& shape, Dtype dtype) {
    std::size_t bytes = size_of(dtype);
    for (std::size_t extent : shape) {
        if (__builtin_mul_overflow(bytes, extent, &bytes)) throw std::bad_alloc();
    }
    auto buffer = std::make_unique<Buffer>(bytes);
    const nb::capsule owner(buffer.get(), [](void* owned) noexcept { delete static_cast<Buffer*>(owned); });
    return {buffer.release()->data(), shape.size(), shape.data(), owner, nullptr, numpy_dtype(dtype)};
}

void bind_rms_norm(nb::module_& module) {
    using Optional = std::optional<Dtype>;
    nb::class_<RmsNormPlan>(module, "RmsNormPlan")
        .def(
            "__init__",
            [](RmsNormPlan* self, Index rows, Index width, Dtype x, Dtype y, Optional weight, Optional bias,
               Optional residual, Optional round_to, double epsilon, double weight_offset, int max_threads) {
                new (self) RmsNormPlan{rows, width, x, y, weight, bias, residual, round_to,
                                       epsilon, weight_offset, max_threads};
                self->validate();
            },
            nb::kw_only(), "rows"_a, "width"_a, "x"_a, "y"_a, "weight"_a.none(), "bias"_a.none(), "residual"_a.none(),
            "round_to"_a.none(), "epsilon"_a, "weight_offset"_a, "max_threads"_a)
        .def("forward",
             [](const RmsNormPlan& plan, Address x, Address weight, Address bias, Address residual, Address y,
                Address total) {
                 run_kernel(plan.rows * plan.width, [&] {
                     plan.forward(pointer(x), pointer(weight), pointer(bias), pointer(residual), pointer(y),
                                  pointer(total));
                 });
             })
        .def("backward", [](const RmsNormPlan& plan, Address grad, Address x, Address weight, Address total_grad,
                            Address dx, Address dweight, Address dbias) {
            run_kernel(plan.rows * plan.width, [&] {
                plan.backward(pointer(grad), pointer(x), pointer(weight), pointer(total_grad), pointer(dx),
                              pointer(dweight), pointer(dbias));
            });
        });
}

// A mask's shape, the bytes of an element, and whether it is a float.
using MaskSpec = std::optional<std::tuple<Shape, int, bool>>;

std::optional<MaskLayout> mask_layout(const Shape& scores, const MaskSpec& spec) {
    if (!spec) return std::nullopt;
    const auto& [shape, bytes, floating] = *spec;
    return MaskLayout(scores, shape, {bytes, floating});
}

void bind_masks(nb::module_& module) {
    nb::class_<MaskPlan>(module, "MaskPlan")
        .def(
            "__init__",
            [](MaskPlan* self, const Shape& shape, Dtype dtype, const MaskSpec& mask, std::optional<Dtype> added,
               const MaskSpec& padding, bool causal, double scale, int max_threads) {
                new (self) MaskPlan{
                    {shape, dtype, causal, mask_layout(shape, mask), added, mask_layout(shape, padding)},
                    scale, max_threads};
            },
            nb::kw_only(), "shape"_a, "dtype"_a, "mask"_a.none(), "added"_a.none(), "padding"_a.none(), "causal"_a,
            "scale"_a, "max_threads"_a)
        .def("add_forward",
             [](const MaskPlan& plan, Address scores, Address mask, Address padding, Address y) {
                 run_kernel(plan.elements(), [&] {
                     plan.add_forward(pointer(scores), {pointer(mask), pointer(padding)}, pointer(y));
                 });
             })
        .def("add_backward",
             [](const MaskPlan& plan, Address grad, Address mask, Address padding, Address dscores, Address dmask) {
                 run_kernel(plan.elements(), [&] {
                     plan.add_backward(pointer(grad), {pointer(mask), pointer(padding)}, pointer(dscores),
                                       pointer(dmask));
                 });
             })
        .def("softmax_forward",
             [](const MaskPlan& plan, Address scores, Address mask, Address padding, Address y) {
                 run_kernel(plan.elements(), [&] {
                     plan.softmax_forward(pointer(scores), {pointer(mask), pointer(padding)}, pointer(y));
                 });
             })
        .def("softmax_backward", [](const MaskPlan& plan, Address grad, Address y, Address dscores, Address dmask) {
            run_kernel(plan.elements(),
                       [&] { plan.softmax_backward(pointer(grad), pointer(y), pointer(dscores), pointer(dmask)); });
        });
}

void bind_batch_norm(nb::module_& module) {
    module.def("blend_running", [](Dtype dtype, Index size, double momentum, Address old, Address batch, Address to) {
        blend_running(dtype, size, momentum, pointer(old), pointer(batch), pointer(to));
    });
    nb::class_<BatchNormPlan>(module, "BatchNormPlan")
        .def(
            "__init__",
            [](BatchNormPlan* self, Index outer, Index channels, Index inner, Dtype x, Dtype mean, Dtype variance,
               Dtype weight, Dtype bias, Dtype dweight, Dtype dbias, int max_threads) {
                new (self) BatchNormPlan{
                    {outer, channels, inner, x}, mean, variance, weight, bias, dweight, dbias, max_threads};
                self->validate();
            },
            nb::kw_only(), "outer"_a, "channels"_a, "inner"_a, "x"_a, "mean"_a, "variance"_a, "weight"_a, "bias"_a,
            "dweight"_a, "dbias"_a, "max_threads"_a)
        .def("moments",
             [](const BatchNormPlan& plan, Address x, Address mean, Address variance) {
                 run_kernel(plan.layout.elements(),
                            [&] { plan.moments(pointer(x), pointer(mean), pointer(variance)); });
             })
        .def("normalise",
             [](const BatchNormPlan& plan, Address x, Address mean, Address variance, Address weight, Address bias,
                double epsilon, Address y) {
                 run_kernel(plan.layout.elements(), [&] {
                     plan.normalise(pointer(x), {pointer(mean), pointer(variance), epsilon}, pointer(weight),
                                    pointer(bias), pointer(y));
                 });
             })
        .def("sums",
             [](const BatchNormPlan& plan, Address x, Address grad, Address mean, Address variance, double epsilon,
                Address dweight, Address dbias) {
                 run_kernel(plan.layout.elements(), [&] {
                     plan.sums(pointer(x), pointer(grad), {pointer(mean), pointer(variance), epsilon},
                               pointer(dweight), pointer(dbias));
                 });
             })
        .def("training",
             [](const BatchNormPlan& plan, Address x, Address weight, Address bias, double epsilon, Address y,
                Address mean, Address variance) {
                 run_kernel(plan.layout.elements(), [&] {
                     plan.training(pointer(x), pointer(weight), pointer(bias), epsilon, pointer(y), pointer(mean),
                                   pointer(variance));
                 });
             })
        .def("training_backward",
             [](const BatchNormPlan& plan, Address x, Address grad, Address mean, Address variance, Address weight,
                double epsilon, Address dx, Address dweight, Address dbias) {
                 run_kernel(plan.layout.elements(), [&] {
                     plan.training_backward(pointer(x), pointer(grad), {pointer(mean), pointer(variance), epsilon},
                                            pointer(weight), pointer(dx), pointer(dweight), pointer(dbias));
                 });
             })
        .def("input_gradient", [](const BatchNormPlan& plan, Address x, Address grad, Address mean, Address variance,
                                  Address weight, Address dweight, Address dbias, double epsilon, double count,
                                  Address dx) {
            run_kernel(plan.layout.elements(), [&] {
                plan.input_gradient(pointer(x), pointer(grad), {pointer(mean), pointer(variance), epsilon},
                                    pointer(weight), pointer(dweight), pointer(dbias), count, pointer(dx));
            });
        });
}

}  // namespace
}  // namespace nd

NB_MODULE(_native, module) {
    using namespace nd;
    // Cached plans and live tensors are still there at exit by design.
    nb::set_leak_warnings(false);

    nb::enum_<Dtype>(module, "Dtype")
        .value("float32", Dtype::float32)
        .value("float64", Dtype::float64)
        .value("float16", Dtype::float16)
        .value("bfloat16", Dtype::bfloat16);

    module.def("instruction_sets", instruction_sets);
    module.def("active_instruction_set", active_instruction_set);
    module.def("use_instruction_set", use_instruction_set);

    module.def("pooled_array", pooled_array);
    module.def("pool_usage", [] {
        const PoolUsage usage = pool_usage();
        return nb::make_tuple(usage.used_bytes, usage.idle_bytes, usage.limit_bytes);
    });
    module.def("set_pool_limit", set_pool_limit);
    module.def("empty_pool", empty_pool);

    bind_rms_norm(module);
    bind_masks(module);
    bind_batch_norm(module);
}
