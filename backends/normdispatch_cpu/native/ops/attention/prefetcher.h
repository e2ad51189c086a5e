// Fetches the rows that will be packed next, a few at a time, while the register kernel runs.
//
// A head's rows lie far apart, often a page each, where the processor's own prefetching does not follow.
#pragma once

#include "kernels/vectors.h"
#include "table.h"

namespace nd::ND_ISA {
namespace {

// Of a row whose elements are not adjacent, only the first is fetched.
ND_INLINE Index bytes_to_prefetch(const HeadRows& tensor) {
    return tensor.column_stride == size_of(tensor.dtype) ? tensor.width * tensor.column_stride : 1;
}

class Prefetcher {
public:
    void clear() { count_ = 0; }

    // The row that was added last is fetched first.
    void add(const char* row, Index bytes) {
        const auto first = reinterpret_cast<std::uintptr_t>(row);
        if (count_ < kCapacity) rows_[count_++] = {first / kCacheLine * kCacheLine, first + bytes};
    }

    ND_INLINE void step() {
        for (int left = kLinesPerStep; left > 0 && count_;) {
            const Lines row = rows_[--count_];
            for (std::uintptr_t line = row.first; line < row.end; line += kCacheLine, --left) {
                __builtin_prefetch(reinterpret_cast<const void*>(line), 0, 2);
            }
        }
    }

private:
    // More misses at once than the first-level cache can have open would stall the products.
    static constexpr int kLinesPerStep = 8;
    static constexpr int kCapacity = 6 * kBlockKeys;

    struct Lines {
        std::uintptr_t first, end;
    };

    Lines rows_[kCapacity];
    int count_ = 0;
};

}  // namespace
}  // namespace nd::ND_ISA
