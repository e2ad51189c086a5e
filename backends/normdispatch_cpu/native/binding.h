// How an op's bindings.cpp offers its plans to Python:
//
//   const Binding binding([](Module& module) {
//       module.plan("ScalePlan", make_plan, "size", "factor").method("forward", &ScalePlan::forward);
//   });
//
// It uses nothing of nanobind directly, so that tests/native can build it with a Module that needs no Python.
#pragma once

#include <optional>
#include <tuple>
#include <vector>

#include "dtype.h"

#if defined(ND_MODULE_HEADER)
#include ND_MODULE_HEADER
#else
#include "python_module.h"
#endif

namespace nd {

using In = const void*;
using Out = void*;

// Registers a function as the library loads, so that no list of ops is needed.
class Binding {
public:
    explicit Binding(void (*bind)(Module&)) : bind_(bind), next_(first_) { first_ = this; }

    static void bind_all(Module& module) {
        for (const Binding* binding = first_; binding; binding = binding->next_) binding->bind_(module);
    }

private:
    static inline const Binding* first_ = nullptr;
    void (*bind_)(Module&);
    const Binding* next_;
};

}  // namespace nd
