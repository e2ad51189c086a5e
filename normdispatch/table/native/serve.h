// The way of a call through one of our entries.
//
//     a backend's substitute takes it, under the same guard; or else
//     trusted      -> the kernel -> are its results allocated?
//     quarantined  -> the CPU's kernel
//     due a check  -> keep the inputs -> the kernel -> compare with the CPU's -> trust it, or quarantine it
#pragma once

#include <atomic>

#include "entry.h"

namespace nd::table {

enum class Verify { kPeriodic, kFirst, kAlways, kOff };

struct Settings {
    std::atomic<Verify> verify{Verify::kPeriodic};
    std::atomic<bool> is_strict{false};
    std::atomic<int> max_threads{1};
    std::atomic<bool> is_capturing{false};  // Python has begun to capture a graph.
    std::atomic<void* const*> graph_being_captured{
        nullptr};  // This is Paddle's own note of that, where it is exported.
};

inline Settings settings;

void serve(Entry& entry, const Call& call);

}  // namespace nd::table
