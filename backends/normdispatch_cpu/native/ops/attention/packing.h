// Moves rows between the caller's tensors, of any dtype and strides, and scratch memory of the compute dtype.
#pragma once

#include "kernels/vectors.h"
#include "table.h"

namespace nd::ND_ISA {
namespace {

// Hands out parts of a task's scratch. Starting it from null measures how much the task needs.
class Scratch {
public:
    explicit Scratch(char* memory) : next_(reinterpret_cast<std::uintptr_t>(memory)) {}

    template <class T>
    T* take(Index count) {
        const std::uintptr_t taken = next_;
        next_ += round_up(count * sizeof(T), kCacheLine);
        return reinterpret_cast<T*>(taken);
    }

    Index end() const { return Index(next_); }

private:
    std::uintptr_t next_;
};

// Room for whole packs. An odd number of cache lines spreads a column over all of the cache's sets.
template <class C>
ND_INLINE Index packed_stride(Index width) {
    constexpr Index line = kCacheLine / sizeof(C);
    return (divide_up(round_up(width, Pack<C>::size), line) | 1) * line;
}

ND_INLINE char* row_at(const HeadRows& tensor, Index batch, Index position, Index head) {
    return tensor.data + batch * tensor.batch_stride + position * tensor.position_stride + head * tensor.head_stride;
}

// Whether a tensor's rows are arrays of the compute dtype, which need no packing.
template <class C>
ND_INLINE bool is_plain(const HeadRows& tensor) {
    return size_of(tensor.dtype) == sizeof(C) && tensor.column_stride == sizeof(C);
}

// Calls body(column, count) for packs that cover a row. A last pack that overlaps the one before is cheaper than a
// short one, which goes through a copy.
template <class C, class Body>
ND_INLINE void cover_with_packs(Index width, Body body) {
    const Index last = width - Pack<C>::size;
    if (last < 0) return body(0, width);
    for (Index column = 0; column < last; column += Pack<C>::size) body(column, Whole{});
    body(last, Whole{});
}

// Rows that lie anywhere, with their elements `step` bytes apart.
struct SourceRows {
    const char* const* rows;
    Index count, width, step;
    Dtype dtype;
};

template <class T>
__attribute__((noinline)) Pack<Compute<T>> gather(const char* source, Index step, Index count) {
    T elements[kPackSize<T>] = {};
    for (Index i = 0; i < count; ++i) elements[i] = read<T>(source + i * step);
    return load(elements, Whole{});
}

// The largest magnitude among some vectors, or NaN if there is one.
template <class C>
class Bound {
public:
    ND_INLINE Vector<C> include(Vector<C> values) {
        largest_ = larger_lanes(largest_, (Vector<Magnitude>)values & ~(Vector<Magnitude>)splat(C(-0.0)));
        return values;
    }

    ND_INLINE C value() const {
        const Magnitude bits = largest_lane<Magnitude>(largest_);
        return read<C>(&bits);
    }

private:
    // As integers, the magnitudes of NaNs are above infinity's.
    using Magnitude = std::make_signed_t<Bits<C>>;
    Vector<Magnitude> largest_{};
};

template <class T, class C>
C pack_typed_rows(const SourceRows source, C factor, C* target, Index stride) {
    Bound<C> bound;
    const auto keep = [&](C* to, Pack<C> values) ND_INLINE_LAMBDA {
        put(to, bound.include(values.low * factor));
        put(to + kLanes<C>, bound.include(values.high * factor));
    };
    for (Index row = 0; row < source.count; ++row, target += stride) {
        const char* from = source.rows[row];
        if (source.step == sizeof(T)) {
            if (source.width % Pack<C>::size) keep(target + source.width / Pack<C>::size * Pack<C>::size, Pack<C>{});
            cover_with_packs<C>(source.width, [&](Index i, auto count) ND_INLINE_LAMBDA {
                keep(target + i, load(reinterpret_cast<const T*>(from) + i, count));
            });
            continue;
        }
        for (Index i = 0; i < source.width; i += Pack<C>::size) {
            keep(target + i, gather<T>(from + i * source.step, source.step, smaller(source.width - i, Pack<C>::size)));
        }
    }
    return bound.value();
}

// Writes the rows times `factor`, in whole packs. Returns the largest magnitude written, or NaN if there is one.
template <class C>
C pack_rows(const SourceRows& source, C factor, C* target, Index stride) {
    return with_type<C>(source.dtype, [&](auto element) {
        return pack_typed_rows<decltype(element)>(source, factor, target, stride);
    });
}

// The same for at most a block of one head's keys or values.
template <class C>
C pack_positions(const HeadRows& tensor, Index batch, Index head, Span positions, C* target, Index stride) {
    const char* rows[kBlockKeys];
    const Index count = positions.end - positions.first;
    for (Index i = 0; i < count; ++i) rows[i] = row_at(tensor, batch, positions.first + i, head);
    return pack_rows<C>({rows, count, tensor.width, tensor.column_stride, tensor.dtype}, 1, target, stride);
}

template <class C>
ND_INLINE bool is_finite(C value) {
    return value - value == 0;
}

// `source` is readable in whole packs.
template <class C>
void store_row(const C* source, C factor, Index width, Dtype dtype, char* target) {
    with_type<C>(dtype, [&](auto element) {
        auto* row = reinterpret_cast<decltype(element)*>(target);
        cover_with_packs<C>(width, [&](Index i, auto count) ND_INLINE_LAMBDA {
            store(row + i, load(source + i, Whole{}) * broadcast(factor), count);
        });
    });
}

template <class C>
C sink_of(const Attention& call, Index head) {
    if (!call.sinks) return kHidden<C>;
    return with_type<C>(call.sinks_dtype, [&](auto element) {
        return load(reinterpret_cast<const decltype(element)*>(call.sinks) + head, Index(1)).low[0];
    });
}

template <class C>
ND_INLINE C* statistics_of(const Attention& call, Index batch, Index head, Index query) {
    return static_cast<C*>(call.statistics) + 2 * ((batch * call.heads + head) * call.queries + query);
}

// A row that sees no key has a sum of 0, and gives zeros.
template <class C>
ND_INLINE C inverse_of_sum(C sum) {
    return sum == 0 ? 0 : 1 / sum;
}

}  // namespace
}  // namespace nd::ND_ISA
