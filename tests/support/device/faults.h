// Planted faults, read from TEST_DEVICE_FAULTS: a list of kernel:when=fault. The device has only the kernels listed.
//   when:  always, never, rank0 to rank4 (every input has that rank), large (4,096 results or more),
//          past1000 (over 1,000 results), later (from its 21st call on), past20 (its first value is over 20)
//   fault: none, unallocated, zeros, wrong, off (by 5%), off10 (by 10%), negated, nan, raises, crashes, aborts, hangs
#pragma once

#include <unistd.h>

#include <cmath>
#include <csignal>
#include <cstdlib>
#include <map>
#include <string>
#include <vector>

#include "memory.h"
#include "paddle/common/exception.h"
#include "paddle/phi/capi/all.h"

inline std::string listed_faults() { return "," + variable("TEST_DEVICE_FAULTS") + ","; }

inline std::string planted_fault(const std::string& kernel, std::vector<const phi::DenseTensor*> inputs, int64_t size) {
    std::vector<std::string> conditions{"always"};
    static std::map<std::string, int> calls;
    const bool is_counted = listed_faults().find("," + kernel + ":later") != std::string::npos;
    if (is_counted && ++calls[kernel] > 20) conditions.push_back("later");
    const bool asks_for_values = listed_faults().find("," + kernel + ":past20") != std::string::npos;
    if (asks_for_values && *inputs.front()->data<float>() > 20) conditions.push_back("past20");
    if (size >= 4096) conditions.push_back("large");
    if (size > 1000) conditions.push_back("past1000");
    if (inputs.front()->dims().size() == inputs.back()->dims().size()) {
        conditions.push_back("rank" + std::to_string(inputs.front()->dims().size()));
    }
    const std::string faults = listed_faults();
    for (const std::string& condition : conditions) {
        const std::string key = "," + kernel + ":" + condition + "=";
        if (const size_t found = faults.find(key); found != std::string::npos) {
            const size_t start = found + key.size();
            return faults.substr(start, faults.find(',', start) - start);
        }
    }
    return "none";
}

// Calls compute(results), unless a fault is planted for this call.
template <class T, class Compute>
void run_kernel(const std::string& kernel, const phi::Context& context, std::vector<const phi::DenseTensor*> inputs,
                phi::DenseTensor* output, Compute compute) {
    const std::string fault = planted_fault(kernel, inputs, output->numel());
    if (fault == "unallocated") return;
    if (fault == "raises") PD_THROW("the " + kernel + " kernel failed to launch");
    if (fault == "crashes") std::raise(SIGSEGV);
    if (fault == "aborts") std::abort();
    while (fault == "hangs") pause();
    T* results = to_host_address(context.Alloc<T>(output));
    stream.finish();
    compute(results);
    for (int64_t i = 0, size = output->numel(); i < size; ++i) {
        if (fault == "zeros") results[i] = T(0);
        if (fault == "wrong") results[i] = results[i] / T(2) + T(1);
        if (fault == "off") results[i] *= T(1.05);
        if (fault == "off10") results[i] *= T(1.1);
        if (fault == "negated") results[i] = -results[i];
        if (fault == "nan") results[i] = T(NAN);
    }
    if (is_unlike_a_cpu) stream.hold_back(results, output->numel() * sizeof(T));
}

template <class T>
const T* elements(const phi::DenseTensor& tensor) {
    return stream.finish(), to_host_address(tensor.data<T>());
}
