// A block of b is packed into panels that stay in the second-level cache. A few rows of a at a time are copied to the
// first, and meet each panel in a tile of registers. Packing widens the half types, and unfolds an image.
#include "few_rows.h"

namespace nd::ND_ISA {
namespace {

#if defined(ND_ISA_avx512) || defined(ND_ISA_neon)
constexpr int kTileRows = 12;
#else
constexpr int kTileRows = 6;
#endif
constexpr Index kPanelWidth = 2 * kWidth;
// The rows of a lie so far apart, which spreads them over the sets of the cache.
constexpr Index kRowStride = kDepthBlock + 16;
// A transposed a is packed for four tiles at once, which is whole squares of lanes.
constexpr Index kTransposedRows = 4 * kTileRows, kRowsSize = kTransposedRows * kRowStride;

// Cache lines that the next tiles will need, fetched one at each step of this one.
struct Upcoming {
    const char* row;
    Index stride, bytes, offset, rows;

    ND_INLINE void fetch_one() {
        if (rows <= 0) return;
        __builtin_prefetch(row + offset, 0, int(Cache::second_level));
        if ((offset += kCacheLine) >= bytes) offset = 0, row += stride, --rows;
    }
};

template <int Rows, int Vectors>
__attribute__((noinline)) void multiply_tile(const float* a, const float* b, Index depth, float* c, Index stride,
                                             Index columns, bool accumulates, Upcoming& shared) {
    Upcoming upcoming = shared;
    Floats sums[Rows][Vectors] = {};
    ND_UNROLL
    for (int row = 0; row < Rows; ++row) prefetch<Cache::first_level>(c + row * stride, 0);
    const auto step = [&](Index term) ND_INLINE_LAMBDA {
        Floats values[Vectors];
        ND_UNROLL
        for (int i = 0; i < Vectors; ++i) values[i] = get(b + term * kPanelWidth + i * kWidth);
        ND_UNROLL
        for (int row = 0; row < Rows; ++row) {
            const Floats factor = splat(a[row * kRowStride + term]);
            ND_UNROLL
            for (int i = 0; i < Vectors; ++i) sums[row][i] = multiply_add(factor, values[i], sums[row][i]);
        }
    };
    Index term = 0;
    for (; term + 2 <= depth; term += 2) upcoming.fetch_one(), step(term), step(term + 1);
    if (term < depth) step(term);
    shared = upcoming;

    if (columns >= Vectors * kWidth) {
        ND_UNROLL
        for (int row = 0; row < Rows; ++row) {
            ND_UNROLL
            for (int i = 0; i < Vectors; ++i) {
                float* target = c + row * stride + i * kWidth;
                put(target, accumulates ? sums[row][i] + get(target) : sums[row][i]);
            }
        }
        return;
    }
    float spilt[Rows][kPanelWidth];
    ND_UNROLL
    for (int row = 0; row < Rows; ++row)
        put(spilt[row], sums[row][0]), put(spilt[row] + kWidth, sums[row][Vectors - 1]);
    for (int row = 0; row < Rows; ++row) {
        for (Index i = 0; i < columns; ++i)
            c[row * stride + i] = spilt[row][i] + (accumulates ? c[row * stride + i] : 0);
    }
}

// target[column][row] = source[row][column]. The target has room for whole squares, whose other values become zero.
template <class T>
void pack_transposed(const T* source, Index stride, Index rows, Index columns, float* target, Index target_stride) {
    for (Index row = 0; row < rows; row += kWidth) {
        for (Index column = 0; column < columns; column += kWidth) {
            const T* from = source + row * stride + column;
            float* to = target + column * target_stride + row;
            const auto write = [=](int i, Floats lanes) ND_INLINE_LAMBDA { put(to + i * target_stride, lanes); };
            if (row + kWidth <= rows && column + kWidth <= columns) {
                move_square<float>(
                    [=](int i) ND_INLINE_LAMBDA {
                        __builtin_prefetch(from + i * stride + 4 * kWidth);
                        return load_vector(from + i * stride);
                    },
                    write);
            } else {
                Floats edge[kWidth] = {};
                for (Index i = 0; i < smaller(kWidth, rows - row); ++i)
                    edge[i] = load_vector(from + i * stride, columns - column);
                move_square<float>([&](int i) ND_INLINE_LAMBDA { return edge[i]; }, write);
            }
        }
    }
}

template <class T>
void pack_rows(const Matrix& a, Index first, Index rows, Range terms, float* target) {
    const T* source = static_cast<const T*>(a.data) + first * a.row_stride + terms.first * a.column_stride;
    const Index depth = terms.end - terms.first;
    if (a.column_stride != 1) return pack_transposed(source, a.column_stride, depth, rows, target, kRowStride);
    for (Index row = 0; row < rows; ++row) {
        for_each_pack<float>(depth, [&](Index i, auto count) ND_INLINE_LAMBDA {
            store(target + row * kRowStride + i, load(source + row * a.row_stride + i, count), Whole{});
        });
    }
}

template <class T>
void pack_panels(const Matrix& b, const Taps* taps, Range terms, Range columns, float* panels, Index panel_size) {
    const T* data = static_cast<const T*>(b.data);
    const Index depth = terms.end - terms.first, width = columns.end - columns.first;
    if (taps) {
        Index channel = terms.first / taps->count, tap = terms.first % taps->count;
        for (Index term = 0; term < depth; ++term) {
            for (Index i = 0; i < taps->vectors; ++i) {
                put(panels + i / 2 * panel_size + term * kPanelWidth + i % 2 * kWidth,
                    taps->read_at(data, channel, tap, i));
            }
            if (++tap == taps->count) tap = 0, ++channel;
        }
        return;
    }
    const T* source = data + terms.first * b.row_stride + columns.first * b.column_stride;
    for (Index term = 0; term < depth && b.column_stride == 1; ++term) {
        for_each_pack<float>(width, [&](Index i, auto count) ND_INLINE_LAMBDA {
            prefetch(source + term * b.row_stride + i, 4 * b.row_stride);
            store(panels + i / kPanelWidth * panel_size + term * kPanelWidth,
                  load(source + term * b.row_stride + i, count), Whole{});
        });
    }
    for (Index i = 0; i < width && b.column_stride != 1; i += kPanelWidth) {
        pack_transposed(source + i * b.column_stride, b.column_stride, smaller(kPanelWidth, width - i), depth,
                        panels + i / kPanelWidth * panel_size, kPanelWidth);
    }
}

// The parts of a tile's scratch, in floats.
struct Layout {
    Layout(const Product& product, Index rows, Index columns)
        : block(round_up(divide_up(product.depth, divide_up(product.depth, kDepthBlock)), kPanelWidth)),
          width(round_up(columns, kPanelWidth)),
          panel_size((block + 1) * kPanelWidth),
          sums(kRowsSize + width / kPanelWidth * panel_size),
          taps(sums + (product.c_dtype == Dtype::float32 ? 0 : rows * width)) {}

    const Index block, width, panel_size, sums, taps;
};

Index scratch_bytes(const Product& product, Index rows, Index columns) {
    const Windows* windows = product.unfolded.windows;
    return Layout(product, rows, columns).taps * sizeof(float) + (windows ? Taps::bytes(*windows, columns) : 0);
}

void multiply_block(const Product& product, Range rows, Range terms, Index columns, float* packed, Index panel_size,
                    float* c, Index stride) {
    const Matrix& a = product.a;
    const Index depth = terms.end - terms.first, bytes = size_of(a.dtype);
    const bool accumulates = product.accumulates || terms.first > 0;
    const Index group = a.column_stride == 1 ? kTileRows : kTransposedRows;
    for (Index first = rows.first; first < rows.end; first += group) {
        const Index count = smaller(group, rows.end - first), next = smaller(group, rows.end - first - count);
        with_type<float>(a.dtype, [&](auto element) { pack_rows<decltype(element)>(a, first, count, terms, packed); });
        const char* later =
            static_cast<const char*>(a.data) + ((first + count) * a.row_stride + terms.first * a.column_stride) * bytes;
        Upcoming upcoming = a.column_stride == 1
                                ? Upcoming{later, a.row_stride * bytes, depth * bytes, 0, next}
                                : Upcoming{later, a.column_stride * bytes, next * bytes, 0, next ? depth : 0};
        for (Index row = 0; row < count; row += kTileRows, c += kTileRows * stride) {
            with_count<kTileRows>(count - row, [&](auto tile_rows) {
                const float* panel = packed + kRowsSize;
                for (Index i = 0; i < columns; i += kPanelWidth, panel += panel_size) {
                    (columns - i > kWidth ? multiply_tile<tile_rows, 2>
                                          : multiply_tile<tile_rows, 1>)(packed + row * kRowStride, panel, depth, c + i,
                                                                         stride, columns - i, accumulates, upcoming);
                }
            });
        }
    }
}

void multiply_with(const Product& product, const Taps* taps, Range rows, Range columns, float* scratch) {
    const Index count = rows.end - rows.first, width = columns.end - columns.first;
    const Index corner = rows.first * product.c_stride + columns.first;
    const Layout layout(product, count, width);
    const bool is_wide = product.c_dtype == Dtype::float32;
    float* sums = is_wide ? static_cast<float*>(product.c) + corner : scratch + layout.sums;
    for (Index term = 0; term < product.depth; term += layout.block) {
        const Range terms{term, smaller(term + layout.block, product.depth)};
        with_type<float>(product.b.dtype, [&](auto element) {
            pack_panels<decltype(element)>(product.b, taps, terms, columns, scratch + kRowsSize, layout.panel_size);
        });
        multiply_block(product, rows, terms, width, scratch, layout.panel_size, sums,
                       is_wide ? product.c_stride : layout.width);
    }
    with_type<float>(product.c_dtype, [&](auto element) {
        auto* c = static_cast<decltype(element)*>(product.c) + corner;
        for (Index row = 0; row < count && !is_wide; ++row) {
            for_each_pack<float>(width, [&](Index i, auto lanes) ND_INLINE_LAMBDA {
                store(c + row * product.c_stride + i, load(sums + row * layout.width + i, lanes), lanes);
            });
        }
    });
}

void multiply(const Product& product, Range rows, Range columns, void* memory) {
    float* scratch = static_cast<float*>(memory);
    if (!product.unfolded.windows) return multiply_with(product, nullptr, rows, columns, scratch);
    const Layout layout(product, rows.end - rows.first, columns.end - columns.first);
    const Taps taps(product.unfolded, columns, scratch + layout.taps);
    multiply_with(product, &taps, rows, columns, scratch);
}

}  // namespace

const ProductKernels product_kernels = {
    kTileRows, kPanelWidth, scratch_bytes, multiply, add_rows, dot_columns, Taps::bytes, unfold, fold_into, slide,
};

}  // namespace nd::ND_ISA
