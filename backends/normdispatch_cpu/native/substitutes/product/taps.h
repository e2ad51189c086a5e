// Reading the values that one tap of a filter meets in neighbouring windows, a vector at a time.
#pragma once

#include "kernels/vectors.h"
#include "table.h"

namespace nd::ND_ISA {
namespace {

constexpr Index kWidth = kLanes<float>;
using Offsets = Vector<std::int32_t>;

template <class T>
ND_INLINE Floats load_vector(const T* source) {
    if constexpr (sizeof(T) == 2) return decode(source);
    else return get(source);
}

template <class T>
ND_INLINE Floats load_vector(const T* source, Index count) {
    return count >= kWidth ? load_vector(source) : load(source, greater(count, 0)).low;
}

class Taps {
public:
    static Index bytes(const Windows& windows, Index pixels) {
        return windows.filter[0] * windows.filter[1] * (divide_up(pixels, kWidth) + 2) * sizeof(Lanes);
    }

    Taps(const Unfolded& unfolded, Range pixels, void* memory)
        : count(unfolded.windows->filter[0] * unfolded.windows->filter[1]),
          plane(unfolded.windows->image[0] * unfolded.windows->image[1]),
          vectors(divide_up(pixels.end - pixels.first, 2 * kWidth) * 2),
          unfolded_(unfolded),
          lanes_(static_cast<Lanes*>(memory)) {
        const Windows& windows = *unfolded.windows;
        const std::int32_t height = windows.image[0], width = windows.image[1];
        Index row = pixels.first / windows.result[1], column = pixels.first % windows.result[1];
        for (Index vector = 0, pixel = pixels.first; vector < vectors; ++vector) {
            Offsets top, left, is_pixel, number;
            for (int lane = 0; lane < kWidth; ++lane, ++pixel) {
                top[lane] = row * windows.stride[0] - windows.padding[0], is_pixel[lane] = -(pixel < pixels.end);
                left[lane] = column * windows.stride[1] - windows.padding[1], number[lane] = lane;
                if (++column == windows.result[1]) column = 0, ++row;
            }
            const Offsets corner = top * width + left, first = corner[0] + Offsets{};
            const auto is_regular = [&](int step) {
                const Floats fits = (Floats)((corner == first + step * number) | ~is_pixel);
                return all_set(Pack<float>{fits, fits});
            };
            const int step = is_regular(1) ? 1 : is_regular(2) ? 2 : 0;
            Lanes* lanes = lanes_ + vector;
            for (std::int32_t i = 0; i < windows.filter[0]; ++i) {
                for (std::int32_t j = 0; j < windows.filter[1]; ++j, lanes += vectors) {
                    const std::int32_t down = i * windows.dilation[0], across = j * windows.dilation[1];
                    const Offsets y = top + down, x = left + across;
                    lanes->is_inside = is_pixel & (y >= 0) & (y < height) & (x >= 0) & (x < width);
                    lanes->offsets = (corner + down * width + across) & lanes->is_inside;
                    lanes->first = corner[0] + down * width + across, lanes->step = step;
                }
            }
        }
    }

    // Lanes that lie in the padding, or beyond the last window, are zero.
    template <class T>
    ND_INLINE Floats read_at(const T* image, Index channel, Index tap, Index vector) const {
        const Lanes& lanes = lanes_[tap * vectors + vector];
        const Index first = channel * plane + lanes.first;
        Floats values;
        if (!lanes.step || first < -unfolded_.before || first + lanes.step * kWidth > unfolded_.after) {
            values = gathered(image + channel * plane, lanes.offsets);
        } else if (lanes.step == 1) {
            values = load_vector(image + first);
        } else {
            values = evens(load_vector(image + first), load_vector(image + first + kWidth),
                           std::make_integer_sequence<int, kWidth>{});
        }
        return (Floats)((Offsets)values & lanes.is_inside);
    }

    ND_INLINE Offsets is_inside(Index tap, Index vector) const { return lanes_[tap * vectors + vector].is_inside; }

    // It writes only where a lane is inside, since other threads have the neighbouring channels.
    ND_INLINE void add_at(float* image, Index channel, Index tap, Index vector, Floats values) const {
        const Lanes& lanes = lanes_[tap * vectors + vector];
        image += channel * plane;
        if (lanes.step == 1 && lanes.first >= 0 && lanes.first + kWidth <= plane) {
            return put(image + lanes.first, get(image + lanes.first) + (Floats)((Offsets)values & lanes.is_inside));
        }
        for (int lane = 0; lane < kWidth; ++lane) {
            if (lanes.is_inside[lane]) image[lanes.offsets[lane]] += values[lane];
        }
    }

    const Index count, plane, vectors;

private:
    // If `step` is not zero, lane i lies at first + i * step.
    struct Lanes {
        Offsets is_inside, offsets;
        std::int32_t first, step;
    };

    template <int... Lane>
    static ND_INLINE Floats evens(Floats a, Floats b, std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
        return __builtin_shufflevector(a, b, (2 * Lane)...);
#else
        return __builtin_shuffle(a, b, Offsets{(2 * Lane)...});
#endif
    }

    template <class T>
    static ND_INLINE Floats gathered(const T* plane, const Offsets& offsets) {
#if defined(ND_ISA_avx512)
        if constexpr (sizeof(T) == 4) return _mm512_mask_i32gather_ps(Floats{}, 0xffff, (__m512i)offsets, plane, 4);
#elif defined(ND_ISA_avx2)
        if constexpr (sizeof(T) == 4) return _mm256_i32gather_ps(plane, (__m256i)offsets, 4);
#endif
        T values[kWidth];
        ND_UNROLL
        for (int lane = 0; lane < kWidth; ++lane) values[lane] = plane[offsets[lane]];
        return load_vector(values);
    }

    const Unfolded unfolded_;
    Lanes* const lanes_;
};

void unfold(const Patches& patches, float* matrix, Index stride, void* scratch) {
    const Taps taps(patches.unfolded, patches.pixels, scratch);
    const float* image = static_cast<const float*>(patches.image);
    for (Index channel = patches.channels.first; channel < patches.channels.end; ++channel) {
        for (Index tap = 0; tap < taps.count; ++tap) {
            float* row = matrix + (channel * taps.count + tap) * stride;
            for (Index i = 0; i < taps.vectors; ++i) put(row + i * kWidth, taps.read_at(image, channel, tap, i));
        }
    }
}

void fold_into(const Patches& patches, const float* matrix, Index stride, float* image, void* scratch) {
    const Taps taps(patches.unfolded, patches.pixels, scratch);
    for (Index channel = patches.channels.first; channel < patches.channels.end; ++channel) {
        for (Index tap = 0; tap < taps.count; ++tap) {
            const float* row = matrix + (channel * taps.count + tap) * stride;
            for (Index i = 0; i < taps.vectors; ++i) taps.add_at(image, channel, tap, i, get(row + i * kWidth));
        }
    }
}

void slide(const Patches& patches, const float* filters, void* result, void* scratch) {
    const Taps taps(patches.unfolded, patches.pixels, scratch);
    const Index pixels = patches.unfolded.windows->result[0] * patches.unfolded.windows->result[1];
    with_type<float>(patches.dtype, [&](auto element) {
        using T = decltype(element);
        const T* image = static_cast<const T*>(patches.image);
        for (Index channel = patches.channels.first; channel < patches.channels.end; ++channel) {
            T* target = static_cast<T*>(result) + channel * pixels + patches.pixels.first;
            const auto of_vector = [&](Index vector) ND_INLINE_LAMBDA {
                Floats value = splat(filters ? 0 : kLowest<float>);
                for (Index tap = 0; tap < taps.count; ++tap) {
                    const Floats x = taps.read_at(image, channel, tap, vector);
                    if (filters) value = multiply_add(splat(filters[channel * taps.count + tap]), x, value);
                    else value = (taps.is_inside(tap, vector) & ~(value > x)) ? x : value;
                }
                return value;
            };
            for_each_pack<float>(patches.pixels.end - patches.pixels.first, [&](Index i, auto count) ND_INLINE_LAMBDA {
                store(target + i, Pack<float>{of_vector(i / kWidth), of_vector(i / kWidth + 1)}, count);
            });
        }
    });
}

}  // namespace
}  // namespace nd::ND_ISA
