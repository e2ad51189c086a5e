// Whether each class of call has passed or failed, and when it is due another check. The schedule is that of
// verify/health.py. There is no lock, so a fork cannot leave one held, and a race only moves a check by a few calls.
#pragma once

#include <atomic>
#include <cstdint>

namespace nd::table {

class Record {
public:
    // A record that is new, or has lost its place to another class, starts untrusted.
    static Record& of(uint64_t key);
    static void forget_all();

    bool is_check_due(int64_t size);
    // Gaps after a check that has passed are `patience` times as long.
    void add_check(int64_t size, bool is_conclusive, int64_t patience = 1);
    bool has_run() const { return calls_ > 0; }

    std::atomic<bool> has_passed, is_quarantined, is_unchecked;
    std::atomic<uint64_t> allocated_outputs;  // A bit is set for each that had values when the class was checked.

private:
    void reset(uint64_t key);

    std::atomic<uint64_t> key_;
    std::atomic<int64_t> calls_, credit_, granted_, largest_, small_growths_, undecided_;
};

}  // namespace nd::table
