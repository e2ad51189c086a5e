// Turns plans into Python classes. A pointer arrives as an address, with 0 for a tensor that is absent.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <exception>
#include <functional>
#include <type_traits>

#include "dtype.h"

namespace nd {

template <class T>
using FromPython = std::conditional_t<std::is_pointer_v<T>, std::uintptr_t, T>;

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

// A plan has `elements()`, which decides whether its methods release the GIL.
template <class Plan>
class PlanClass {
public:
    explicit PlanClass(nanobind::class_<Plan> type) : type_(type) {}

    template <class Result, class... Args>
    PlanClass& method(const char* name, Result (Plan::*run)(Args...) const) {
        return add<Result, Args...>(name, run);
    }

    template <class Result, class... Args>
    PlanClass& method(const char* name, Result (*run)(const Plan&, Args...)) {
        return add<Result, Args...>(name, run);
    }

private:
    template <class Result, class... Args, class Run>
    PlanClass& add(const char* name, Run run) {
        type_.def(name, [run](const Plan& plan, FromPython<Args>... args) {
            if constexpr (std::is_void_v<Result>) {
                run_kernel(plan.elements(), [&] { std::invoke(run, plan, Args(args)...); });
            } else {
                Result result{};
                run_kernel(plan.elements(), [&] { result = std::invoke(run, plan, Args(args)...); });
                return result;
            }
        });
        return *this;
    }

    nanobind::class_<Plan> type_;
};

class Module {
public:
    explicit Module(nanobind::module_ module) : module_(module) {}

    // The class is constructed by `make`, whose parameters become keyword arguments with the given names.
    template <class Plan, class... Fields, class... Names>
    PlanClass<Plan> plan(const char* name, Plan (*make)(Fields...), Names... names) {
        const auto construct = [make](Plan* self, Fields... fields) { new (self) Plan(make(fields...)); };
        nanobind::class_<Plan> type(module_, name);
        type.def("__init__", construct, nanobind::kw_only(), nanobind::arg(names).none()...);
        return PlanClass<Plan>(type);
    }

    // The function keeps the GIL, so it should be a short one.
    template <class... Args>
    void function(const char* name, void (*run)(Args...)) {
        module_.def(name, [run](FromPython<Args>... args) { run(Args(args)...); });
    }

private:
    nanobind::module_ module_;
};

}  // namespace nd
