// Copy in, widen, run, narrow, write back. That is the fallback, the guard's reference, and the missing kernel.
#pragma once

#include <deque>
#include <vector>

#include "entry.h"
#include "parts.h"

namespace nd::table {

enum class Precision {
    kAsGiven,
    kWorking,  // The half types become float32, and a narrow integer that the CPU lacks becomes a wider one.
    kPrecise,  // All floats become float64.
};

struct Copying {
    Precision precision;
    bool stays_on_device = false;
    bool is_isolated = false;  // If so, no tensor shares memory with the real call's.
    const Part* part = nullptr;
};

class CopiedCall {
public:
    CopiedCall(const Entry& entry, const Arguments& call, Copying copying);
    CopiedCall(const CopiedCall&) = delete;

    void run();
    void write_back() const;

    Arguments arguments;

private:
    const Twins& twins() const { return copying_.precision == Precision::kPrecise ? entry_.precise : entry_.working; }
    DataType widened(DataType dtype) const;
    DataType dtype_of_output(size_t index) const;
    Tensor* copied_input(size_t index);
    Tensor* stand_in_for_output(size_t index);
    Tensor* view_to_write_into();
    void start_from_master_weights();
    void run_forward_again(const Kernel& forward);

    const Entry& entry_;
    const Arguments& real_;
    const Copying copying_;
    std::deque<Tensor> store_;
    std::vector<std::pair<size_t, size_t>> masters_;  // Each is the output for a master weight, and its parameter's.
};

// Runs the kernel with a scratch tensor for each output that is not wanted, if its rule says that it needs one.
bool needs_scratch(const Entry& entry, const Tensors& call);
void run_with_scratch(const Entry& entry, const Kernel& kernel, Arguments call);

// strided_copy takes the sizes, strides and offset of its output as attributes.
Tensor view_written_by(const Arguments& call);

// The place of the first input that this output overwrites, or -1.
int overwritten_input(const Tensors& call, size_t output);

}  // namespace nd::table
