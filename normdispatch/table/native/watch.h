// What the doctor needs beyond the guard: each call spelt out, in memory that outlives a crash or a hang.
#pragma once

#include <set>
#include <string>

#include "entry.h"

namespace nd::table {

// It is set once, before any kernel runs.
struct Watch {
    char* board = nullptr;  // This is a file that all of a script's processes share. diagnostics/board.py reads it.
    size_t slots = 0, slot_bytes = 0;
    int64_t most_values_always_checked = 0;
    bool keeps_inputs = false;
    std::set<std::string> fatal_calls;  // These have ended earlier runs.
};

inline Watch& watch = *new Watch;

// JSON with the kernel's name, the device, each input's shape and dtype, and the attributes.
std::string spelt_out(const Entry& entry, const Call& call);

// The call is on this thread's part of the board for as long as this lives.
class Posting {
public:
    Posting(const Entry& entry, const Call& call);
    ~Posting();

    // A handler of a signal may call this.
    static void mark_as_crashed();

private:
    char* slot_ = nullptr;
};

}  // namespace nd::table
