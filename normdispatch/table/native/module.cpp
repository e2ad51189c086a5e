// The Python side of the table. Every function holds the GIL.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <chrono>
#include <thread>

#include "check.h"
#include "health.h"
#include "notices.h"
#include "serve.h"
#include "substituted_call.h"
#include "table.h"
#include "watch.h"

namespace nb = nanobind;
using namespace nd::table;
using nd::substitute::Offer;

namespace {

PyObject* listener = nullptr;  // It is never released, since a pending call may outlive the request for it.

int call_listener(void*) {
    PyObject* result = on_notice ? PyObject_CallNoArgs(listener) : Py_NewRef(Py_None);
    Py_XDECREF(result);
    return result ? 0 : -1;
}

// Python's main thread calls the listener before its next bytecode.
void listen(nb::object function) {
    if (!function.is_none()) listener = function.release().ptr();
    on_notice = function ? nullptr : +[] { Py_AddPendingCall(call_listener, nullptr); };
}

// Python's other threads look a kernel up just after they release the GIL. While this one keeps it, they cannot go on.
void set_enabled(Replacement& replacement, bool is_enabled, bool has_other_threads) {
    if (has_other_threads) std::this_thread::sleep_for(std::chrono::milliseconds(20));
    replacement.set_enabled(is_enabled);
}

nb::list taken_notices() {
    nb::list notices;
    for (const Notice& it : take_notices()) {
        const auto bytes_of = [](const std::string& text) { return nb::bytes(text.data(), text.size()); };
        nb::list inputs;
        for (const std::string& input : it.inputs) inputs.append(bytes_of(input));
        // A device's words may be in any encoding.
        notices.append(nb::make_tuple(entries()[it.entry]->name, it.fault.kind, bytes_of(it.fault.reason), it.call,
                                      it.is_of_substitute, it.fault.expected_and_actual, it.spelt_call, inputs));
    }
    return notices;
}

nb::list taken_tallies() {
    nb::list rows;
    for (Entry* entry : entries()) {
        std::vector<int64_t> tallies;
        for (auto& it : entry->tallies) tallies.push_back(it.exchange(0));
        if (tallies != std::vector<int64_t>(kTallyCount)) rows.append(nb::make_tuple(entry->name, entry->key, tallies));
    }
    return rows;
}

// Gives each substitute's name and dtype.
std::vector<std::tuple<std::string, std::string>> offered(uintptr_t offer) {
    std::vector<std::tuple<std::string, std::string>> kernels;
    for (auto* it = offer ? reinterpret_cast<const Offer*>(offer)->first : nullptr; it; it = it->next) {
        for (uint32_t types = it->types; types; types &= types - 1) {
            kernels.emplace_back(it->name, phi::DataTypeToString(dtype_of(nd::substitute::Type(__builtin_ctz(types)))));
        }
    }
    return kernels;
}

// Gives the calls at which checks fall, so that a test can hold the schedule to that of verify/health.py.
std::vector<size_t> checked_calls(const std::vector<std::tuple<int64_t, bool>>& calls) {
    Record record{};
    std::vector<size_t> checked;
    for (size_t i = 0; i < calls.size(); ++i) {
        const auto [size, is_conclusive] = calls[i];
        if (record.is_check_due(size)) record.add_check(size, is_conclusive), checked.push_back(i);
    }
    return checked;
}

}  // namespace

#define FIELD(Class, name) def_rw(#name, &Class::name)

NB_MODULE(_table, module) {
    nb::set_leak_warnings(false);
    nb::enum_<Route>(module, "Route")
        .value("CHECKED", Route::kChecked)
        .value("UNCHECKED", Route::kUnchecked)
        .value("HOST", Route::kHost)
        .value("WIDENED", Route::kWidened);
    nb::enum_<Cut>(module, "Cut")
        .value("NONE", Cut::kNone)
        .value("EVERY_AXIS", Cut::kEveryAxis)
        .value("OTHER_AXES", Cut::kOtherAxes)
        .value("BATCH", Cut::kBatch)
        .value("PRODUCT", Cut::kProduct)
        .value("PRODUCT_GRADIENT", Cut::kProductGradient);
    nb::enum_<Verify>(module, "Verify")
        .value("periodic", Verify::kPeriodic)
        .value("first", Verify::kFirst)
        .value("always", Verify::kAlways)
        .value("off", Verify::kOff);
    nb::class_<Saved>(module, "Saved")
        .def(nb::init<>())
        .FIELD(Saved, forward)
        .FIELD(Saved, inputs)
        .FIELD(Saved, attributes)
        .FIELD(Saved, output_shapes)
        .FIELD(Saved, outputs);
    nb::class_<Rule>(module, "Rule")
        .def(nb::init<>())
        .FIELD(Rule, name)
        .FIELD(Rule, key)
        .FIELD(Rule, route)
        .FIELD(Rule, declaration)
        .FIELD(Rule, fallback)
        .FIELD(Rule, reference)
        .FIELD(Rule, objection)
        .FIELD(Rule, last_words)
        .FIELD(Rule, is_missing)
        .FIELD(Rule, is_random)
        .FIELD(Rule, has_many_answers)
        .FIELD(Rule, has_ties)
        .FIELD(Rule, is_optimizer)
        .FIELD(Rule, is_product)
        .FIELD(Rule, writes_into_view)
        .FIELD(Rule, needs_scratch_only_if_empty)
        .FIELD(Rule, uncompared)
        .FIELD(Rule, scratch)
        .FIELD(Rule, needed_scale)
        .FIELD(Rule, most_values)
        .FIELD(Rule, cut)
        .FIELD(Rule, pair)
        .FIELD(Rule, pair_input)
        .FIELD(Rule, saved)
        .FIELD(Rule, reliable_sizes)
        .FIELD(Rule, keeps_float32);
    nb::class_<Replacement>(module, "Replacement").def("set_enabled", set_enabled);

    module.def(
        "replacement",
        [](const std::vector<Rule>& rules, uintptr_t offer) {
            return new Replacement(rules, reinterpret_cast<const Offer*>(offer));
        },
        nb::rv_policy::reference);
    module.def("offered", offered);
    module.def("self_test", self_test);
    module.def("hide_onednn_kernels", hide_onednn_kernels);
    module.def("kernels", [] {
        nb::list rows;
        for (const Listing& it : list_kernels()) {
            rows.append(nb::make_tuple(it.name, it.backend, it.layout, it.dtype, it.key, it.signature));
        }
        return rows;
    });
    module.def("backend_of_plug_in",
               [](const std::string& name) { return int(phi::TransToPhiBackend(phi::CustomPlace(name))); });
    module.def("set_tolerance",
               [](int dtype, double relative, double guard, double systematic, double floor, double largest) {
                   tolerances()[DataType(dtype)] = {relative, guard, systematic, floor, largest};
               });
    module.def("configure", [](Verify verify, bool is_strict, nb::callable is_disabled) {
        settings.verify = verify, settings.is_strict = is_strict;
        for (Entry* entry : entries()) entry->is_disabled = nb::cast<bool>(is_disabled(entry->name));
    });
    module.def("configure_substitutes", [](int max_threads, nb::callable is_used) {
        settings.max_threads = max_threads;
        for (Entry* entry : entries()) {
            entry->uses_substitute = entry->substitute && nb::cast<bool>(is_used(entry->name, std::get<0>(entry->key)));
        }
    });
    module.def("watch", [](uintptr_t board, size_t slots, size_t slot_bytes, int64_t most_values, bool keeps_inputs,
                           const std::set<std::string>& fatal_calls, const std::set<std::string>& fatal_kernels) {
        watch = {reinterpret_cast<char*>(board), slots, slot_bytes, most_values, keeps_inputs, fatal_calls};
        for (Entry* entry : entries()) entry->is_fatal = fatal_kernels.count(entry->name);
    });
    module.def("set_capturing", [](bool is_capturing) { settings.is_capturing = is_capturing; });
    module.def("watch_captured_graph",
               [](uintptr_t address) { settings.graph_being_captured = reinterpret_cast<void**>(address); });
    module.def("watch_for_crashes", [] { watch_for_crashes(false); });
    module.def("forget_health", Record::forget_all);
    module.def("listen", listen, nb::arg().none());
    module.def("take_notices", taken_notices);
    module.def("take_tallies", taken_tallies);
    module.def("checked_calls", checked_calls);
}
