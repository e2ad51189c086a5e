// Reading, writing and summing rows of any dtype, width and alignment.
#pragma once

#include <type_traits>

#include "../kernel_table.h"
#include "half.h"

namespace nd::ND_ISA {

template <class T>
using Compute = std::conditional_t<std::is_same_v<T, double>, double, float>;

// The cheapest way to read T when lane order does not matter.
template <class T>
using AnyOrder = std::conditional_t<std::is_same_v<T, BFloat16>, PairedBFloat16, T>;

template <class T>
constexpr Index kPackSize = Pack<Compute<T>>::size;

// Calls visit(T{}) with the element type of a dtype that computes in C.
template <class C, class Visit>
ND_INLINE auto with_type(Dtype dtype, Visit visit) {
    if constexpr (std::is_same_v<C, double>) {
        return visit(double{});
    } else {
        if (dtype == Dtype::float16) return visit(Float16{});
        if (dtype == Dtype::bfloat16) return visit(BFloat16{});
        return visit(float{});
    }
}

template <class Visit>
ND_INLINE auto with_type(Dtype dtype, Visit visit) {
    return dtype == Dtype::float64 ? with_type<double>(dtype, visit) : with_type<float>(dtype, visit);
}

// Loop bodies take a `count` that is either Whole or the number of elements in a row's last pack.
struct Whole {};

template <class T>
ND_INLINE Pack<Compute<T>> load(const T* source, Whole) {
    if constexpr (std::is_same_v<T, PairedBFloat16>) {
        return decode(source);
    } else if constexpr (sizeof(T) == 2) {
        return {decode(source), decode(source + kFloatLanes)};
    } else {
        return {read<Vector<T>>(source), read<Vector<T>>(source + kPackSize<T> / 2)};
    }
}

template <class T>
ND_INLINE void store(T* target, Pack<Compute<T>> pack, Whole, bool stream = false) {
    if constexpr (sizeof(T) == 2) {
        write(target, encode(pack, T{}), stream);
    } else if (stream) {
        write(target, pack.low, true);
        write(target + kPackSize<T> / 2, pack.high, true);
    } else {
        write(target, pack.low, false);
        write(target + kPackSize<T> / 2, pack.high, false);
    }
}

// Copies fewer than 2 * Bytes bytes, an even number, without the cost of a call to memcpy.
template <int Bytes>
ND_INLINE void copy_short(void* target, const void* source, Index bytes) {
    if (bytes >= Bytes) {
        __builtin_memcpy(target, source, Bytes);
        __builtin_memcpy(static_cast<char*>(target) + bytes - Bytes, static_cast<const char*>(source) + bytes - Bytes,
                         Bytes);
    } else if constexpr (Bytes > 2) {
        copy_short<Bytes / 2>(target, source, bytes);
    }
}

// The missing lanes are zero. Out of line, to keep the many loops that end with it small.
template <class T>
__attribute__((noinline)) Pack<Compute<T>> load(const T* source, Index count) {
    T padded[kPackSize<T>] = {};
    copy_short<sizeof padded / 2>(padded, source, count * sizeof(T));
    return load(padded, Whole{});
}

template <class T>
__attribute__((noinline)) void store(T* target, Pack<Compute<T>> pack, Index count, bool /*stream*/ = false) {
    T padded[kPackSize<T>];
    store(padded, pack, Whole{});
    copy_short<sizeof padded / 2>(target, padded, count * sizeof(T));
}

template <class T>
ND_INLINE void stream_copy(T* target, const T* source, Whole) {
    for (Index i = 0; i < kPackSize<T>; i += kVectorBytes / sizeof(T)) write(target + i, read<Words>(source + i), true);
}

template <class T>
ND_INLINE void stream_copy(T* target, const T* source, Index count) {
    copy_short<kPackSize<T> * sizeof(T) / 2>(target, source, count * sizeof(T));
}

// The values are those of __builtin_prefetch.
enum class Cache { first_level = 3, second_level = 2 };

// Asks for the pack `distance` elements on, which may lie beyond the tensor.
template <Cache Into = Cache::second_level, class T>
ND_INLINE void prefetch(const T* source, Index distance) {
    const std::uintptr_t address = reinterpret_cast<std::uintptr_t>(source) + distance * sizeof(T);
    for (std::uintptr_t byte = 0; byte < kPackSize<T> * sizeof(T); byte += kCacheLine) {
        __builtin_prefetch(reinterpret_cast<const void*>(address + byte), 0, int(Into));
    }
}

// For a loop that walks a tensor in order. Where the tensor is in the second-level cache already, asking for it there
// again only takes time.
template <class T>
ND_INLINE void prefetch_soon(const T* source) {
    prefetch<Cache::first_level>(source, kPrefetchBytes / sizeof(T));
}

// Stores a pack of an output that is written in order. An ordinary store has to read its cache line first, and the
// processor's own prefetcher starts that too late to keep memory busy.
template <class T, class Count>
ND_INLINE void store_output(T* target, Pack<Compute<T>> pack, Count count, bool stream) {
    if (!stream) prefetch_soon(target);
    store(target, pack, count, stream);
}

// Calls body(column, count) for each pack of a row.
template <class C, class Body>
ND_INLINE void for_each_pack(Index width, Body body) {
    Index column = 0;
    for (; column + Pack<C>::size <= width; column += Pack<C>::size) body(column, Whole{});
    if (__builtin_expect(column < width, false)) body(column, width - column);
}

// Two sums that are taken in one pass.
template <class T>
struct Both {
    T first, second;
};

template <class T>
ND_INLINE Both<T> operator+(Both<T> a, Both<T> b) {
    return {a.first + b.first, a.second + b.second};
}

template <class T, class Change>
ND_INLINE auto each(T sum, Change change) {
    return change(sum);
}

template <class T, class Change>
ND_INLINE auto each(Both<T> sums, Change change) {
    return Both<decltype(change(sums.first))>{change(sums.first), change(sums.second)};
}

// Returns lanes that add up to the sum along a row; add(column, count, sum) returns sum plus a pack's terms.
// A lane takes few terms before it is emptied into a double, so a wide row does not drift.
// `Sum` is a pack, or both of two.
template <class C, class Sum = Pack<C>, class Add>
ND_INLINE auto sum_row(Index width, Add add) {
    constexpr Index step = Pack<C>::size, block = 64 * step;
    auto total = each(Sum{}, [](Pack<C>) ND_INLINE_LAMBDA { return 0.0; });
    for (Index column = 0, end = smaller(block, width);; end = smaller(end + block, width)) {
        Sum even{}, odd{};
        for (; column + 2 * step <= end; column += 2 * step) {
            even = add(column, Whole{}, even);
            odd = add(column + step, Whole{}, odd);
        }
        if (__builtin_expect(column < end, false)) {
            if (column + step <= end) {
                even = add(column, Whole{}, even);
                column += step;
            }
            if (column < end) odd = add(column, end - column, odd);
        }
        const auto lanes = each(even + odd, [](Pack<C> sum) ND_INLINE_LAMBDA { return fold<C>(sum.low + sum.high); });
        if (__builtin_expect(width <= block, true)) return lanes;
        total = total + each(lanes, [](Short<C> sum) ND_INLINE_LAMBDA {
            const Short<C> copies[] = {sum, sum, sum, sum};
            return double(sum_each(copies)[0]);
        });
        if (end == width) return each(total, [](double sum) ND_INLINE_LAMBDA { return Short<C>{C(sum)}; });
    }
}

// results[row] = finish(mean along the row) for each row of a tile, where sum(row) calls `sum_row`.
// Rows are finished a vector at a time, after all the sums: one by one, that would dominate narrow rows.
template <class C, class Sum, class Finish>
ND_INLINE void row_means(Index rows, Index width, C (&results)[kMaxTileRows], Sum sum, Finish finish) {
    constexpr Index group = sizeof(Short<C>) / sizeof(C);
    static_assert(kMaxTileRows % group == 0);
    Short<C> lanes[kMaxTileRows + group];
    for (Index row = 0; row < rows; ++row) lanes[row] = sum(row);
    for (Index unused = 0; unused < group - 1; ++unused) lanes[rows + unused] = lanes[0];
    for (Index row = 0; row < rows; row += group) {
        const Short<C> finished = finish(sum_each(lanes + row) / C(width));
        __builtin_memcpy(results + row, &finished, sizeof finished);
    }
}

// The same for a sum(row) that gives both of two sums.
template <class C, class Sum>
ND_INLINE void both_row_means(Index rows, Index width, C (&first)[kMaxTileRows], C (&second)[kMaxTileRows], Sum sum) {
    const auto unchanged = [](Short<C> mean) ND_INLINE_LAMBDA { return mean; };
    Short<C> held[kMaxTileRows];
    const auto sum_and_hold = [&](Index row) ND_INLINE_LAMBDA {
        const auto sums = sum(row);
        held[row] = sums.second;
        return sums.first;
    };
    row_means(rows, width, first, sum_and_hold, unchanged);
    row_means(rows, width, second, [&](Index row) ND_INLINE_LAMBDA { return held[row]; }, unchanged);
}

}  // namespace nd::ND_ISA
