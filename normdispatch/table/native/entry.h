// One of our entries in Paddle's table. table/rules.py decides what each does, and table/policy.py explains the fields.
#pragma once

#include <array>
#include <atomic>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "call.h"

namespace nd::table {

using Key = std::tuple<int, int, int>;  // These are Paddle's numbers for a backend, a layout and a dtype.

enum class Route {
    kChecked,    // The kernel that was there runs under the guard.
    kUnchecked,  // It runs as it is, but for scratch outputs, since the CPU has nothing to compare it with.
    kHost,       // The CPU's kernel runs.
    kWidened,    // The device's float32 entry runs.
};

enum class Cut { kNone, kEveryAxis, kOtherAxes, kBatch, kProduct, kProductGradient };

// How a gradient kernel gets the tensors that its forward saved. The numbers are places among the gradient's inputs,
// or -1 for none.
struct Saved {
    std::string forward;
    std::vector<int> inputs, attributes;  // These are the forward's. Without them, it cannot be run again.
    std::vector<int> output_shapes;       // Each of the forward's outputs is shaped like this input.
    std::map<int, int> outputs;           // These outputs of the forward are those inputs.
};

struct Rule {
    std::string name;
    Key key;
    Route route = Route::kChecked;
    Key declaration;  // The kernel under this key has the signature with which Paddle calls ours.
    std::optional<Key> fallback, reference;
    std::string objection;  // It says why the device's own kernel must not be called.
    std::string last_words;
    bool is_random = false, has_many_answers = false, has_ties = false, is_optimizer = false, is_product = false;
    bool is_missing = false;  // Stock Paddle raises for want of this kernel.
    bool writes_into_view = false, needs_scratch_only_if_empty = false;
    std::vector<int> uncompared, keeps_float32, scratch;
    int needed_scale = -1;
    int64_t most_values = 0;
    std::array<double, 2> reliable_sizes;  // The CPU's results say nothing where they are smaller or larger.
    Cut cut = Cut::kNone;
    std::string pair;  // A forward and its gradient have the same, if they must fall back together.
    int pair_input = 0;
    std::optional<Saved> saved;
};

enum Tally {
    kOnDevice,
    kOnHost,
    kWidenedOnDevice,
    kUnchecked,
    kSubstituted,
    kSubstitutedUnchecked,
    kHostNanoseconds,
    kHostBytes,
    kTallyCount
};

// The kernels that serve a call in one precision.
struct Twins {
    Kernel kernel, forward;
};

// Executors keep copies of a table's entry for as long as they live, so this is never freed.
struct Entry : Rule {
    size_t index;
    Signature signature;
    Kernel original;
    Twins working, precise;
    std::vector<bool> stays_on_host;  // This has each output parameter.
    const std::atomic<bool>* is_enabled;
    const substitute::Offer* offer = nullptr;
    const substitute::Substitute* substitute = nullptr;  // It is tried first, and the route serves what it declines.
    std::atomic<bool> is_disabled{false}, has_given_notice{false}, uses_substitute{false};
    bool is_fatal = false;  // It has ended an earlier run of the doctor's.
    std::array<std::atomic<int64_t>, kTallyCount> tallies{};

    DataType dtype() const { return DataType(std::get<2>(key)); }
    void count(Tally tally, int64_t amount = 1) { tallies[tally].fetch_add(amount, std::memory_order_relaxed); }
};

}  // namespace nd::table
