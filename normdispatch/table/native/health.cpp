#include "health.h"

#include <algorithm>

namespace nd::table {
namespace {

constexpr size_t kRecordCount = 1 << 16, kMostProbes = 16;
constexpr int64_t kMostSmallGrowths = 3, kScramble = 0x9e3779;
constexpr double kLargeGrowth = 1.125;

Record records[kRecordCount];

}  // namespace

Record& Record::of(uint64_t key) {
    key |= 1;  // Zero marks a free place.
    Record* victim = nullptr;
    for (size_t probe = 0; probe < kMostProbes; ++probe) {
        Record& record = records[((key >> 8) + probe) % kRecordCount];
        uint64_t found = record.key_.load(std::memory_order_relaxed);
        if (found == key || (!found && (record.key_.compare_exchange_strong(found, key) || found == key)))
            return record;
        if (!victim || victim->is_quarantined || (!record.is_quarantined && record.calls_ < victim->calls_))
            victim = &record;
    }
    victim->reset(key);
    return *victim;
}

void Record::forget_all() {
    for (Record& record : records) {
        if (record.key_) record.reset(0);
    }
}

void Record::reset(uint64_t key) {
    has_passed = is_quarantined = is_unchecked = false;
    allocated_outputs = calls_ = credit_ = granted_ = largest_ = small_growths_ = undecided_ = 0;
    key_ = key;
}

bool Record::is_check_due(int64_t size) {
    const bool is_larger = size > largest_ * (small_growths_ < kMostSmallGrowths ? 1 : kLargeGrowth);
    return credit_.fetch_sub(1, std::memory_order_relaxed) <= 0 || is_larger;
}

void Record::add_check(int64_t size, bool is_conclusive, int64_t patience) {
    if (is_conclusive) has_passed = true;
    const int64_t since_last = std::max<int64_t>(granted_ - credit_, 1), calls = calls_ += since_last;
    undecided_ = is_conclusive ? 0 : undecided_ + (undecided_ ? since_last : 1);
    credit_ = granted_ = is_conclusive
                             ? patience * (calls - int64_t(uint64_t(calls) * kScramble >> 16) % (calls / 2 + 1))
                             : undecided_ / 8;
    small_growths_ += largest_ < size && size <= largest_ * kLargeGrowth;
    largest_ = std::max<int64_t>(largest_, size);
}

}  // namespace nd::table
