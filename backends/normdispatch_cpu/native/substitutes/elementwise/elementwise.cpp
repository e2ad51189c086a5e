// Broadcasting arithmetic, activations and casts.
#include "elementwise.h"

#include "isa.h"
#include "substitutes/strided_loop.h"
#include "table.h"

namespace nd {
namespace {

using Loop = StridedLoop<3>;
constexpr Index kWidestTile = 1 << 14;

void run(const Loop& loop, MapArgs args, int max_threads) {
    const auto map = elementwise_kernels(active_kernels().isa).map;
    const Index bytes = size_of(args.dtype), target_bytes = size_of(args.target_dtype);
    const auto &along = loop.axes[0].steps, &down = loop.axes[1].steps;
    args.x = {args.x.data, down[0], along[0] == 0}, args.y = {args.y.data, down[1], along[1] == 0};
    args.target_stride = down[2];
    loop.run(kWidestTile, 2 * bytes + target_bytes, max_threads, [&](Loop::Steps at, Index rows, Index width) {
        MapArgs tile = args;
        tile.x.data = static_cast<const char*>(args.x.data) + at[0] * bytes;
        tile.y.data = static_cast<const char*>(args.y.data) + at[1] * bytes;
        tile.target = static_cast<char*>(args.target) + at[2] * target_bytes;
        tile.rows = rows, tile.width = width;
        map(tile);
    });
}

bool apply(Request& request, Formula formula, const Array& x, const Array& y, double p = 1, double q = 0) {
    const Array& result = request.outputs[0];
    if (!x.data || !y.data || x.type != y.type || !is_float(x) || !is_float(result) || result.size <= 0) return false;
    if ((result.type != x.type && formula != Formula::copy) || result.rank != std::max(x.rank, y.rank)) return false;
    Loop loop;
    Loop::Steps sizes{1, 1, 1};
    for (int back = 1; back <= result.rank; ++back) {
        const Index length = result.dims[result.rank - back];
        const Index of_x = back > x.rank ? 1 : x.dims[x.rank - back], of_y = back > y.rank ? 1 : y.dims[y.rank - back];
        if (std::max(of_x, of_y) != length || (of_x != of_y && std::min(of_x, of_y) != 1)) return false;
        loop.add_outer(length, {of_x == 1 ? 0 : sizes[0], of_y == 1 ? 0 : sizes[1], sizes[2]});
        sizes = {sizes[0] * of_x, sizes[1] * of_y, sizes[2] * length};
    }
    request.accept();
    run(loop,
        {formula,
         dtype_of(x),
         dtype_of(result),
         {x.data, 0, false},
         {y.data, 0, false},
         result.data,
         0,
         0,
         0,
         float(p),
         float(q)},
        request.max_threads);
    return true;
}

template <Formula formula, int x = 0, int y = x>
bool applying(Request& request) {
    return apply(request, formula, request.inputs[x], request.inputs[y]);
}

bool scale(Request& request) {
    const Value* given = request.attributes;
    const Formula formula = given[2].number ? Formula::scale_then_shift : Formula::shift_then_scale;
    return apply(request, formula, request.inputs[0], request.inputs[0], given[0].number, given[1].number);
}

bool power(Request& request) {
    const double exponent = request.attributes[0].number;
    return exponent == 2 ? applying<Formula::square>(request) : exponent == 3 && applying<Formula::cube>(request);
}

bool cast(Request& request) {
    const Array &x = request.inputs[0], &y = request.outputs[0];
    return x.type != y.type && y.type == Type(int(request.attributes[0].number)) && applying<Formula::copy>(request);
}

template <Formula exact, Formula approximate, int y>
bool gelu(Request& request) {
    return (request.attributes[0].number ? applying<approximate, 0, y> : applying<exact, 0, y>)(request);
}

const Offered offered[] = {
    {"add", "tt::t", kFloats, applying<Formula::add, 0, 1>, kInPlace},
    {"grad_add", "tt::t", kFloats, applying<Formula::add, 0, 1>, kInPlace},
    {"subtract", "tt::t", kFloats, applying<Formula::subtract, 0, 1>, kInPlace},
    {"multiply", "tt::t", kFloats, applying<Formula::multiply, 0, 1>, kInPlace},
    {"divide", "tt::t", kFloats, applying<Formula::divide, 0, 1>, kInPlace},
    {"scale", "t:nnn:t", kFloats, scale, kInPlace},
    {"pow", "t:n:t", kFloats, power, kInPlace},
    {"cast", "t:n:t", kFloats, cast, kInPlace},
    {"relu", "t::t", kFloats, applying<Formula::relu>, kInPlace},
    {"relu_grad", "tt::t", kFloats, applying<Formula::relu_grad, 0, 1>, kInPlace},
    {"gelu", "t:n:t", kFloats, gelu<Formula::gelu, Formula::tanh_gelu, 0>, kInPlace},
    {"gelu_grad", "tt:n:t", kFloats, gelu<Formula::gelu_grad, Formula::tanh_gelu_grad, 1>, kInPlace},
    {"silu", "t::t", kFloats, applying<Formula::silu>, kInPlace},
    {"silu_grad", "ttt::t", kFloats, applying<Formula::silu_grad, 0, 2>, kInPlace},
    {"swiglu", "to::t", kFloats, applying<Formula::swiglu, 0, 1>, kInPlace},
    {"tanh", "t::t", kFloats, applying<Formula::tanh>, kInPlace},
};

}  // namespace

void convert(const void* source, Dtype dtype, Index count, void* target, Dtype target_dtype, int max_threads) {
    if (dtype == target_dtype && count <= kWidestTile)
        return void(std::memmove(target, source, count * size_of(dtype)));
    Loop loop;
    loop.add_outer(count, {1, 1, 1});
    run(loop, {Formula::copy, dtype, target_dtype, {source, 0, false}, {source, 0, false}, target, 0, 0, 0, 1, 0},
        max_threads);
}

}  // namespace nd
