#include "serve.h"

#include <algorithm>
#include <chrono>
#include <exception>
#include <string_view>

#include "check.h"
#include "health.h"
#include "memory.h"
#include "notices.h"
#include "substituted_call.h"
#include "watch.h"

namespace nd::table {
namespace {

constexpr size_t kLongestReason = 200;
constexpr int64_t kMostValuesKept = 1 << 24;
// A substitute may be a hundred times as fast as its reference, so it is checked so many times less often.
constexpr int64_t kPatienceWithSubstitutes = 16;

// A check's own casts must not go to the substitutes that it judges.
thread_local bool is_checking __attribute__((tls_model("initial-exec"))) = false;

// It counts the entries that this thread is inside.
thread_local int depth __attribute__((tls_model("initial-exec"))) = 0;

template <class T>
struct Holding {
    Holding(T& variable, std::common_type_t<T> value) : variable(variable), earlier(std::exchange(variable, value)) {}
    ~Holding() { variable = earlier; }
    T& variable;
    const T earlier;
};

struct Failure {
    Fault fault;
    std::exception_ptr error;  // It is null if the kernel returned.
    int unallocated = -1;      // That is no fault if the CPU leaves this output so too.
};

[[noreturn]] void refuse(const Entry& entry, const Tensors& call, const std::string& reason,
                         const std::string& backend = "device") {
    throw std::runtime_error("normdispatch: the " + backend + " kernel of paddle." + entry.name + " (" +
                             describe(entry, call) + ") " + reason);
}

bool has_private_layout(const Tensors& call) {
    const auto is_private = [](const Tensor* it) { return it && it->storage_properties_initialized(); };
    return std::any_of(call.inputs.begin(), call.inputs.end(), is_private) ||
           std::any_of(call.outputs.begin(), call.outputs.end(), is_private);
}

// The inputs must be as the kernel got them.
void give_notice(Entry& entry, const Call& call, const Fault& fault) {
    Notice notice{entry.index, fault, describe(entry, call)};
    const bool is_first = !entry.has_given_notice.exchange(true);
    if (watch.board) notice.spelt_call = spelt_out(entry, call);
    for (const Tensor* it : call.inputs) {
        if (!watch.keeps_inputs || !is_first || has_private_layout(call) || size_of(call) > kMostValuesKept) break;
        std::string& bytes =
            notice.inputs.emplace_back(has_values(it) ? span_of(*it) * phi::SizeOf(it->dtype()) : 0, 0);
        if (has_values(it)) read(*it, 0, span_of(*it), bytes.data(), *call.context);
    }
    add_notice(std::move(notice));
}

using Clock = std::chrono::steady_clock;

void count_host_run(Entry& entry, const Tensors& call, Clock::time_point start) {
    entry.count(kOnHost), entry.count(kHostNanoseconds, (Clock::now() - start) / std::chrono::nanoseconds(1));
    const auto add_bytes = [&](const Tensor* it) {
        if (has_values(it)) entry.count(kHostBytes, it->numel() * phi::SizeOf(it->dtype()));
    };
    std::for_each(call.inputs.begin(), call.inputs.end(), add_bytes);
    std::for_each(call.outputs.begin(), call.outputs.end(), add_bytes);
}

bool is_capturing() {
    void* const* graph = settings.graph_being_captured;
    return settings.is_capturing || (graph && *graph);
}

bool is_out_of_memory(std::string_view text) {
    const auto has = [&](std::string_view word) { return text.find(word) != text.npos; };
    return has("ResourceExhausted") || has("Out of memory") || has("bad_alloc");
}

// Paddle's messages start with a C++ traceback, and end with a source line.
std::string summary_of(std::string text) {
    const std::string heading = "Error Message Summary:\n----------------------\n";
    if (const size_t start = text.find(heading); start != text.npos) text.erase(0, start + heading.size());
    text.erase(0, text.find_first_not_of(" \n"));
    return text.substr(0, std::min({text.find('\n'), text.find(" (at "), kLongestReason}));
}

// A forward and its gradient share this record, for inputs of one class of shape.
Record& record_of_pair(const Entry& entry, const Tensors& call) {
    const uint64_t pair = mixed(std::hash<std::string>()(entry.pair), std::get<0>(entry.key));
    return Record::of(mixed(pair, shape_hash(*call.inputs[entry.pair_input])));
}

// What a random forward has saved cannot be made again, so the CPU's gradient can use only a mask like its own.
bool can_use_host(const Entry& entry, const Tensors& call) {
    if (has_private_layout(call)) return false;
    if (!entry.saved || !entry.saved->inputs.empty()) return true;
    return std::all_of(entry.saved->outputs.begin(), entry.saved->outputs.end(), [&](const auto& places) {
        const Tensor* saved = call.inputs[places.second];
        return saved && saved->dims() == call.inputs[entry.pair_input]->dims();
    });
}

// The doctor must learn whether the kernel needs its scratch outputs, so it goes without them until it has failed.
bool is_tried_without_scratch(const Entry& entry, const Call& call) {
    return watch.board && !entry.is_fatal && needs_scratch(entry, call);
}

void run_original(const Entry& entry, const Call& call) {
    const bool has_scratch = needs_scratch(entry, call) && !is_tried_without_scratch(entry, call);
    has_scratch ? run_with_scratch(entry, entry.original, call.arguments()) : call.run(entry.original);
}

// It is timed, so that the user can learn what falling back has cost.
class HostRun {
public:
    HostRun(Entry& entry, const Call& call, bool is_isolated)
        : entry_(entry),
          arguments_(call.arguments()),
          copy(entry, arguments_, {Precision::kWorking, false, is_isolated}) {
        const Holding inside(running, nullptr);  // A crash here is not the device's.
        copy.run();
    }

    void deliver() {
        copy.write_back();
        count_host_run(entry_, arguments_, start_);
    }

private:
    const Clock::time_point start_ = Clock::now();
    Entry& entry_;
    const Arguments arguments_;

public:
    CopiedCall copy;
};

void run_on_host(Entry& entry, const Call& call) {
    if (!is_cpu(call.context->GetPlace())) {
        if (is_capturing()) refuse(entry, call, "is replaced by the CPU's, which cannot be captured in a graph");
        if (has_private_layout(call))
            refuse(entry, call, "is replaced by the CPU's, which cannot read the device's layout");
    }
    HostRun(entry, call, false).deliver();
}

void run_widened(Entry& entry, const Call& call) {
    const Arguments arguments = call.arguments();
    CopiedCall copy(entry, arguments, {Precision::kWorking, true});
    {
        const Holding rounded(widened_from, entry.dtype());
        copy.run();
    }
    copy.write_back();
    entry.count(kWidenedOnDevice);
}

std::optional<Failure> attempt(const Entry& entry, const Call& call, uint64_t allocated_outputs) {
    try {
        const Holding inside(running, &entry);
        const Posting posting(entry, call);
        run_original(entry, call);
    } catch (const std::exception& error) {
        if (is_out_of_memory(error.what())) throw;
        return Failure{{"raised", "raised " + summary_of(error.what())}, std::current_exception()};
    }
    for (size_t i = 0; i < std::min<size_t>(call.outputs.size(), 64); ++i) {
        const Tensor* output = call.outputs[i];
        if ((allocated_outputs >> i & 1) && output && !output->initialized() && output->numel() != 0) {
            return Failure{
                {"unallocated", "returned an unallocated tensor for output " + std::to_string(i)}, nullptr, int(i)};
        }
    }
    return std::nullopt;
}

// The CPU takes the call over. If it fails too, the call is at fault and not the kernel.
void recover(Entry& entry, const Call& call, Record& record, const Failure& failure, const Check* check) {
    const bool is_restored = check && !check->is_too_large();
    if (is_restored) check->restore();
    std::optional<HostRun> host_run;
    try {
        if (can_use_host(entry, call) && !is_capturing()) host_run.emplace(entry, call, true);
    } catch (const std::exception&) {
        if (!failure.error) throw;
    }
    if (!host_run) failure.error ? std::rethrow_exception(failure.error) : refuse(entry, call, failure.fault.reason);
    if (failure.unallocated >= 0 && !has_values(host_run->copy.arguments.outputs[failure.unallocated])) {
        record.allocated_outputs &= ~(uint64_t(1) << failure.unallocated);
        record.add_check(size_of(call), false);
        return is_restored ? host_run->deliver() : entry.count(kOnDevice);
    }
    if (settings.is_strict) refuse(entry, call, failure.fault.reason);
    record.is_quarantined = true;
    if (!entry.pair.empty()) record_of_pair(entry, call).is_quarantined = true;
    give_notice(entry, call, failure.fault);
    for (size_t i = 0; i < call.outputs.size() && !is_restored; ++i) {
        if (overwritten_input(call, i) >= 0) {
            refuse(entry, call, failure.fault.reason + ". It works in place, so the CPU cannot take this call over");
        }
    }
    host_run->deliver();
}

void run_checked(Entry& entry, const Call& call, Record& record) {
    watch_for_crashes(true);
    const Holding checking(is_checking, true);
    const int64_t size = size_of(call);
    const Arguments arguments = call.arguments();
    Check check(entry, arguments);
    std::optional<Failure> failure = attempt(entry, call, 1);
    if (!failure && !has_private_layout(call)) {
        try {
            const Holding inside(running, &entry);  // An asynchronous kernel fails only when it is waited for.
            const Posting posting(entry, call);
            call.context->Wait();
        } catch (const std::exception& error) {
            failure = Failure{{"raised", "raised " + summary_of(error.what())}, std::current_exception()};
        }
        if (auto fault = failure ? std::nullopt : check.judge()) failure = Failure{*fault, nullptr};
    }
    if (failure) return recover(entry, call, record, *failure, &check);

    uint64_t allocated = 0;
    for (size_t i = 0; i < std::min<size_t>(call.outputs.size(), 64); ++i)
        allocated |= uint64_t(has_values(call.outputs[i])) << i;
    record.allocated_outputs = allocated;
    record.add_check(size, check.is_conclusive());
    const bool was_unchecked = record.is_unchecked.exchange(!check.has_reference());
    if (check.is_too_large() && !was_unchecked) add_notice({entry.index, {"too large", ""}, describe(entry, call)});
    entry.count(check.has_reference() ? kOnDevice : kUnchecked);
}

bool is_check_due(Record& record, const Call& call) {
    const Verify verify =
        watch.board && size_of(call) <= watch.most_values_always_checked ? Verify::kAlways : settings.verify.load();
    const bool is_watched = verify != Verify::kOff && !(verify == Verify::kFirst && record.has_passed);
    return is_watched && (record.is_check_due(size_of(call)) || verify == Verify::kAlways);
}

void run_guarded(Entry& entry, const Call& call) {
    Record& record = Record::of(mixed(call.class_hash(), 32 * entry.index + int(widened_from)));
    if (record.is_quarantined || (!entry.pair.empty() && record_of_pair(entry, call).is_quarantined)) {
        return run_on_host(entry, call);
    }
    if (is_check_due(record, call)) {
        if (!can_use_host(entry, call)) record.is_unchecked = true;
        else if (!is_capturing()) return run_checked(entry, call, record);
        else if (!record.has_run())
            refuse(entry, call, "cannot be checked while a graph is captured; run it once before");
    }
    if (const auto failure = attempt(entry, call, record.has_run() ? record.allocated_outputs.load() : 1)) {
        return recover(entry, call, record, *failure, nullptr);
    }
    entry.count(record.is_unchecked ? kUnchecked : kOnDevice);
}

// Returns false, with the call's tensors as they were, if the entry's route must serve it.
bool run_substitute(Entry& entry, const Call& call) {
    Record& record = Record::of(mixed(call.class_hash(), ~entry.index));
    if (record.is_quarantined) return false;
    struct Checking {
        Checking(const Entry& entry, const Call& call) : arguments(call.arguments()), check(entry, arguments) {}
        const Holding<bool> checking{is_checking, true};
        const Arguments arguments;
        Check check;
    };
    std::unique_ptr<Checking> due;
    int64_t size = 0;
    const auto before = [&] {
        if (is_check_due(record, call)) size = size_of(call), due = std::make_unique<Checking>(entry, call);
    };
    if (!SubstitutedCall(entry, call, settings.max_threads).run(std::cref(before))) return false;
    if (due) {
        if (const auto fault = due->check.judge()) {
            due->check.restore();
            if (settings.is_strict) refuse(entry, call, fault->reason, "cpu");
            record.is_quarantined = true;
            add_notice({entry.index, *fault, describe(entry, call), true});
            return false;
        }
        record.add_check(size, due->check.is_conclusive(), kPatienceWithSubstitutes);
        record.is_unchecked = !due->check.has_reference();
    }
    entry.count(record.is_unchecked ? kSubstitutedUnchecked : kSubstituted);
    return true;
}

// The guard mends these without a word, but they are faults of stock Paddle's.
void tell_the_doctor(Entry& entry, const Call& call) {
    if (entry.has_given_notice || depth > 1) return;
    if (entry.is_fatal && watch.fatal_calls.count(spelt_out(entry, call))) give_notice(entry, call, {"fatal", ""});
    else if (entry.is_missing) give_notice(entry, call, {"missing", "is missing"});
}

void route(Entry& entry, const Call& call) {
    const Holding inner(depth, depth + 1);
    if (watch.board) tell_the_doctor(entry, call);
    else if (entry.uses_substitute && *entry.is_enabled && !running && !is_checking && run_substitute(entry, call))
        return;
    const bool has_original = entry.route == Route::kChecked || entry.route == Route::kUnchecked;
    // An executor that was built before `undo` still comes here.
    if (has_original && !*entry.is_enabled) return call.run(entry.original);
    if (entry.route == Route::kHost || ((entry.is_disabled || entry.is_fatal) && entry.route == Route::kChecked)) {
        if (!entry.objection.empty() && !entry.has_given_notice) give_notice(entry, call, {"refused", entry.objection});
        return run_on_host(entry, call);
    }
    if (entry.route == Route::kWidened) return run_widened(entry, call);
    // One kernel may call another, and is then judged as a whole.
    const bool is_checked = entry.route == Route::kChecked || (entry.fallback && is_tried_without_scratch(entry, call));
    if (is_checked && !running) return run_guarded(entry, call);
    const Holding inside(running, &entry);
    if (!watch.board || depth > 1) return run_original(entry, call);
    const Posting posting(entry, call);
    const auto start = Clock::now();
    run_original(entry, call);
    if (is_cpu(call.context->GetPlace())) count_host_run(entry, call, start);
}

[[noreturn]] void raise_in_python(const std::exception& error) {
    throw common::enforce::EnforceNotMet(common::errors::PreconditionNotMet("%s", error.what()), "normdispatch", 0);
}

}  // namespace

// Paddle ends the process on an exception that is not one of its own.
void serve(Entry& entry, const Call& call) {
    try {
        route(entry, call);
    } catch (const std::runtime_error& error) {
        raise_in_python(error);
    } catch (const std::logic_error& error) {
        raise_in_python(error);
    } catch (const std::bad_alloc&) {
        throw common::enforce::EnforceNotMet(common::errors::ResourceExhausted("Out of memory"), "normdispatch", 0);
    }
}

}  // namespace nd::table
