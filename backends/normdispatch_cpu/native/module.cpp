// The Python module. Each op adds its own plans to it, from its bindings.cpp.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <memory>

#include "binding.h"
#include "buffer_pool.h"
#include "caches.h"
#include "isa.h"
#include "substitutes/substitutes.h"

namespace nb = nanobind;

namespace nd {
namespace {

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

void watch_cgroups(const std::vector<std::tuple<std::string, std::string, std::string>>& paths) {
    std::vector<CgroupCap> caps;
    for (const auto& [limit, usage, statistics] : paths) caps.push_back({limit, usage, statistics});
    set_cgroup_caps(std::move(caps));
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
    module.def("watch_cgroups", watch_cgroups);

    module.def("cache_sizes", [] { return nb::make_tuple(cache_sizes().second_level, cache_sizes().last_level); });
    module.def("set_cache_sizes", [](Index second, Index last) { set_cache_sizes({second, last}); });

    module.def("offer", [] { return reinterpret_cast<std::uintptr_t>(&offer()); });

    Module ops(module);
    Binding::bind_all(ops);
}
