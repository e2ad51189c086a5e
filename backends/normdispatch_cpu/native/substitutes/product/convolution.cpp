// Two-dimensional convolutions and max pooling, with channels first. No step unfolds more than a block of the image.
#include <algorithm>
#include <optional>
#include <vector>

#include "buffer_pool.h"
#include "isa.h"
#include "product.h"
#include "substitutes/elementwise/elementwise.h"
#include "substitutes/substitutes.h"
#include "thread_pool.h"

namespace nd {
namespace {

constexpr Index kMostTaps = 1024, kBandPixels = 256, kMostUnfoldedValues = 1 << 21;

struct Spacing {
    const Value &strides, &paddings, &algorithm, &format;
    const Index* dilations;
};

std::optional<Windows> windows_of(const Array& x, const Index* filter, const Array& y, const Spacing& spacing) {
    const Value& paddings = spacing.paddings;
    if (x.rank != 4 || y.rank != 4 || spacing.strides.count != 2 || (paddings.count != 2 && paddings.count != 4))
        return std::nullopt;
    if (!is(spacing.format, "NCHW") || x.dims[0] != y.dims[0] || filter[0] * filter[1] > kMostTaps) return std::nullopt;
    Windows windows;
    double reach = 1;
    for (const int i : {0, 1}) {
        const Index image = x.dims[2 + i], result = y.dims[2 + i], stride = spacing.strides.list[i];
        Index dilation = spacing.dilations[i], padding = paddings.list[i * paddings.count / 2];
        if (is(spacing.algorithm, "VALID")) padding = 0;
        if (is(spacing.algorithm, "SAME"))
            dilation = 1, padding = std::max<Index>((result - 1) * stride + filter[i] - image, 0) / 2;
        if (stride < 1 || dilation < 1 || padding < 0 || filter[i] < 1 || result < 1) return std::nullopt;
        // `ceil_mode` can add a window that the padding was not made for.
        if (is(spacing.algorithm, "SAME") && result != (image + stride - 1) / stride) return std::nullopt;
        windows.image[i] = image, windows.filter[i] = filter[i], windows.stride[i] = stride;
        windows.padding[i] = padding, windows.dilation[i] = dilation, windows.result[i] = result;
        reach *= image + padding + double(result + kMaxPackSize) * stride + double(filter[i]) * dilation;
    }
    return reach < 0x1p31 ? std::optional(windows) : std::nullopt;  // Offsets in a plane have 32 bits.
}

// Calls body(patches, scratch) for bands of windows and some channels at a time.
template <class Body>
void for_each_band(const Patches& all, Index band, int max_threads, const Body& body) {
    const Windows& windows = *all.unfolded.windows;
    const Index channels = all.channels.end, count = all.pixels.end - all.pixels.first;
    const int threads = useful_threads(channels * count * (windows.filter[0] * windows.filter[1] + 8), max_threads);
    const RowChunks bands{count, band},
        groups{channels, std::max<Index>((channels + 4 * threads - 1) / (4 * threads), 8)};
    const Index bytes =
        padded(product_kernels(active_kernels().isa).tap_bytes(windows, whole_packs(std::min(band, count))));
    const Buffer scratch(threads * bytes);
    const RowChunks chunks = balanced_chunks(bands.count() * groups.count(), Index(1) << 40, threads);
    parallel_for(chunks.count(), threads, [&](Index chunk, int slot) {
        for (Index task = chunks.first(chunk); task < chunks.end(chunk); ++task) {
            Patches own = all;
            const Index group = task / bands.count(), index = task % bands.count();
            own.channels = {groups.first(group), groups.end(group)};
            own.pixels = {all.pixels.first + bands.first(index), all.pixels.first + bands.end(index)};
            body(own, scratch.data() + slot * bytes);
        }
    });
}

void slide(const Array& x, const Windows& windows, const float* filters, const Array& y, int max_threads) {
    const auto kernel = product_kernels(active_kernels().isa).slide;
    const Index in = x.size / x.dims[0], out = y.size / x.dims[0];
    for (Index i = 0; i < x.dims[0]; ++i) {
        const Patches sample{advanced(x.data, dtype_of(x), i * in),
                             dtype_of(x),
                             {&windows, i * in, x.size - i * in},
                             {0, x.dims[1]},
                             {0, y.dims[2] * y.dims[3]}};
        for_each_band(sample, kBandPixels, max_threads, [&](const Patches& own, void* scratch) {
            kernel(own, filters, advanced(y.data, dtype_of(y), i * out), scratch);
        });
    }
}

// Each group of each sample is a product of `rows` filters, of `depth` values, with `pixels` windows.
struct Convolution {
    template <bool IsDepthwise>
    static std::optional<Convolution> of(const Request& request, const Array& y) {
        const Array &x = request.inputs[0], &filters = request.inputs[1];
        const Value *given = request.attributes, &dilations = given[IsDepthwise ? 4 : 3];
        const Index groups = Index(given[IsDepthwise ? 3 : 4].number);
        if (!are_alike(request, request.input_count) || filters.rank != 4 || dilations.count != 2) return std::nullopt;
        const auto windows =
            windows_of(x, filters.dims + 2, y, {given[0], given[1], given[2], given[5], dilations.list});
        if (!windows || groups * filters.dims[1] != x.dims[1] || filters.dims[0] != y.dims[1] || y.dims[1] % groups)
            return std::nullopt;
        return Convolution{*windows,
                           groups,
                           x.dims[0] * groups,
                           y.dims[1] / groups,
                           filters.size / y.dims[1],
                           y.dims[2] * y.dims[3],
                           filters.dims[1]};
    }

    Index inputs() const { return channels * windows.image[0] * windows.image[1]; }
    bool is_pointwise() const {
        const auto is_plain = [&](int i) {
            return windows.filter[i] == 1 && windows.stride[i] == 1 && windows.image[i] == windows.result[i];
        };
        return is_plain(0) && is_plain(1);
    }
    Unfolded unfolded(Index index) const { return {&windows, index * inputs(), (count - index) * inputs()}; }

    Windows windows;
    Index groups, count, rows, depth, pixels, channels;
};

template <bool IsDepthwise>
bool convolve(Request& request) {
    const Array &x = request.inputs[0], &filters = request.inputs[1], &y = request.outputs[0];
    const auto it = Convolution::of<IsDepthwise>(request, y);
    if (!it) return false;
    request.accept();
    const Dtype dtype = dtype_of(x);
    if (it->channels == 1 && it->rows == 1) {
        std::vector<float> wide(filters.size);
        convert(filters.data, dtype, filters.size, wide.data(), Dtype::float32, 1);
        return slide(x, it->windows, wide.data(), y, request.max_threads), true;
    }
    // Images that are each one window, as a vision transformer's patches are, are the rows of one product.
    const Windows& windows = it->windows;
    const auto is_whole = [&](int i) {
        return windows.filter[i] == windows.image[i] && windows.dilation[i] == 1 && !windows.padding[i];
    };
    if (it->groups == 1 && it->pixels == 1 && is_whole(0) && is_whole(1)) {
        return multiply({{x.data, dtype, it->depth, 1},
                         {filters.data, dtype, 1, it->depth},
                         y.data,
                         dtype,
                         it->rows,
                         it->count,
                         it->rows,
                         it->depth,
                         false,
                         {}},
                        request.max_threads),
               true;
    }
    const Product first{{filters.data, dtype, it->depth, 1},
                        {x.data, dtype, it->pixels, 1},
                        y.data,
                        dtype,
                        it->pixels,
                        it->rows,
                        it->pixels,
                        it->depth,
                        false,
                        it->is_pointwise() ? Unfolded{} : it->unfolded(0)};
    multiply(first, request.max_threads, it->count, [&](Product& product, Index index) {
        product.a.data = advanced(product.a.data, dtype, index % it->groups * it->rows * it->depth);
        product.b.data = advanced(product.b.data, dtype, index * it->inputs());
        product.c = advanced(product.c, dtype, index * it->rows * it->pixels);
        if (product.unfolded.windows) product.unfolded = it->unfolded(index);
    });
    return true;
}

// Both gradients are products with a band of the unfolded image, which takes the same scratch in turn.
bool convolve_grad(Request& request) {
    const Array &x = request.inputs[0], &filters = request.inputs[1], &grad = request.inputs[2];
    const auto it = Convolution::of<false>(request, grad);
    const Array &dx = request.outputs[0], &dw = request.outputs[1];
    if (!it || it->rows <= kFewRows || (dx.is_present && dx.size != x.size) ||
        (dw.is_present && dw.size != filters.size))
        return false;
    request.accept();
    const ProductKernels& kernels = product_kernels(active_kernels().isa);
    constexpr Dtype wide = Dtype::float32;
    const int threads = request.max_threads;
    const bool is_pointwise = it->is_pointwise();
    const Index band = whole_packs(
        is_pointwise ? it->pixels
                     : std::clamp<Index>(kMostUnfoldedValues / it->depth, 1, std::min<Index>(it->pixels, 1024)));
    const Buffer scratch(is_pointwise ? 0 : it->depth * band * sizeof(float));
    for (Index index = 0; index < it->count; ++index) {
        const Index of_filters = index % it->groups * it->rows * it->depth;
        float* image = static_cast<float*>(x.data) + index * it->inputs();
        float* of_image = dx.data ? static_cast<float*>(dx.data) + index * it->inputs() : nullptr;
        if (of_image && !is_pointwise) std::fill_n(of_image, it->inputs(), 0.f);
        for (Index first = 0; first < it->pixels; first += band) {
            const Index count = std::min(band, it->pixels - first), stride = is_pointwise ? it->pixels : band;
            const Patches patches{image, wide, it->unfolded(index), {0, it->channels}, {first, first + count}};
            const Matrix incoming{advanced(grad.data, wide, index * it->rows * it->pixels + first), wide, it->pixels,
                                  1};
            float* matrix = reinterpret_cast<float*>(scratch.data());
            if (dw.data) {
                if (!is_pointwise)
                    for_each_band(patches, band, threads,
                                  [&](const Patches& own, void* taps) { kernels.unfold(own, matrix, band, taps); });
                multiply({incoming,
                          {is_pointwise ? image : matrix, wide, 1, stride},
                          advanced(dw.data, wide, of_filters),
                          wide,
                          it->depth,
                          it->rows,
                          it->depth,
                          count,
                          index >= it->groups || first > 0,
                          {}},
                         threads);
            }
            if (!of_image) continue;
            multiply({{advanced(filters.data, wide, of_filters), wide, 1, it->depth},
                      incoming,
                      is_pointwise ? of_image : matrix,
                      wide,
                      stride,
                      it->depth,
                      count,
                      it->rows,
                      false,
                      {}},
                     threads);
            if (!is_pointwise)
                for_each_band(patches, band, threads,
                              [&](const Patches& own, void* taps) { kernels.fold(own, matrix, band, of_image, taps); });
        }
    }
    return true;
}

bool max_pool(Request& request) {
    enum { kFilter, kStrides, kPaddings, kFormat = 5, kKind, kIsGlobal, kIsAdaptive, kAlgorithm };
    const Value* given = request.attributes;
    const Array &x = request.inputs[0], &y = request.outputs[0];
    if (!is(given[kKind], "max") || given[kIsGlobal].number || given[kIsAdaptive].number || given[kFilter].count != 2)
        return false;
    constexpr Index dense[] = {1, 1};
    const auto windows = windows_of(x, given[kFilter].list, y,
                                    {given[kStrides], given[kPaddings], given[kAlgorithm], given[kFormat], dense});
    if (!windows || !are_alike(request, 1) || x.dims[1] != y.dims[1]) return false;
    request.accept();
    slide(x, *windows, nullptr, y, request.max_threads);
    return true;
}

const Offered offered[] = {
    {"conv2d", "tt:llslns:t", kFloats, convolve<false>},
    {"depthwise_conv2d", "tt:llsnls:t", kFloats, convolve<true>},
    {"conv2d_grad", "ttt:llslns:tt", kFloat32, convolve_grad},
    {"pool2d", "t:lllnnssnns:t", kFloats, max_pool},
};

}  // namespace
}  // namespace nd
