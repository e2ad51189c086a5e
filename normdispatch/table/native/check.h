// Judging a call's results by the CPU's. It is verify/guard.py's method, for threads that must not take the GIL.
#pragma once

#include <deque>
#include <map>
#include <optional>
#include <string>

#include "copied_call.h"

namespace nd::table {

// These are the rows of verify/tolerances.py, with each dtype's largest value.
struct Tolerance {
    double relative, guard, systematic, floor, largest;
};
std::map<DataType, Tolerance>& tolerances();

struct Fault {
    std::string kind, reason;
    std::optional<std::pair<double, double>> expected_and_actual{};  // This is for one of the wrong values.
};

// While a call runs through the device's float32 kernel, this is its own dtype, to which its tensors have been rounded.
inline thread_local DataType widened_from __attribute__((tls_model("initial-exec"))) = DataType::UNDEFINED;

// It is made before the kernel runs, since the kernel may overwrite its inputs.
class Check {
public:
    Check(const Entry& entry, const Arguments& call);

    bool is_too_large() const { return is_too_large_; }
    // These are known after `judge`: whether the CPU could run the call, and whether the values could have shown a
    // fault.
    bool has_reference() const { return has_reference_ && !is_too_large_; }
    bool is_conclusive() const { return is_conclusive_; }
    std::optional<Fault> judge();
    // Puts the call's tensors back as they were, so that the CPU can take it over.
    void restore() const;

private:
    const Entry& entry_;
    const Arguments& call_;
    std::vector<Part> parts_;
    std::deque<CopiedCall> before_;                   // This has each part, or else the whole call.
    std::vector<std::pair<Tensor, Tensor>> backups_;  // Each is memory of the call, and a copy of it.
    std::vector<Tensor> outputs_;
    bool is_too_large_ = false, has_reference_ = true, is_conclusive_ = true, had_finite_inputs_ = true;
};

int64_t size_of(const Tensors& call);

}  // namespace nd::table
