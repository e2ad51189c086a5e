// Telling the user. A kernel's thread must not wait for the GIL: Paddle holds it while its own threads fold constants.
#pragma once

#include <atomic>
#include <string>
#include <vector>

#include "check.h"

namespace nd::table {

struct Notice {
    size_t entry;
    Fault fault;
    std::string call;
    bool is_of_substitute = false;
    // These are for the doctor. An input that is absent, or only a shape, has no bytes.
    std::string spelt_call{};
    std::vector<std::string> inputs{};
};

// It is called, on any thread, after a notice has been added.
inline std::atomic<void (*)()> on_notice{nullptr};

void add_notice(Notice notice);
std::vector<Notice> take_notices();

// Such as "float32 [2, 3] and [3] on npu:0".
std::string describe(const Entry& entry, const Tensors& call);

// The entry that this thread is inside, if any.
inline thread_local const Entry* running __attribute__((tls_model("initial-exec"))) = nullptr;

// From now on, a crash prints the last words of the entry that was running. With `only_if_unhandled`, that is renewed
// for the signals whose handlers have been taken away, as paddle.disable_signal_handler does.
void watch_for_crashes(bool only_if_unhandled);

}  // namespace nd::table
