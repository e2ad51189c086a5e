#include "activations.h"
#include "kernels/vectors.h"
#include "table.h"

namespace nd::ND_ISA {
namespace {

template <class T, class Result, class Function>
ND_INLINE void map_rows(const MapArgs& args, Function function) {
    const bool x_is_constant = args.x.is_constant, y_is_constant = args.y.is_constant;
    const auto constant = [](const T* value) ND_INLINE_LAMBDA {
        if constexpr (sizeof(T) == 4) return broadcast(*value);
        else return broadcast(load(value, Index(1)).low[0]);
    };
    for (Index row = 0; row < args.rows; ++row) {
        const T* x = static_cast<const T*>(args.x.data) + row * args.x.row_stride;
        const T* y = static_cast<const T*>(args.y.data) + row * args.y.row_stride;
        Result* target = static_cast<Result*>(args.target) + row * args.target_stride;
        const P first_x = x_is_constant ? constant(x) : P{}, first_y = y_is_constant ? constant(y) : P{};
        for_each_pack<float>(args.width, [&](Index i, auto count) ND_INLINE_LAMBDA {
            prefetch_soon(x + i);
            if constexpr (std::is_invocable_v<Function, P>) {
                store_output(target + i, function(load(x + i, count)), count, false);
            } else {
                const P a = x_is_constant ? first_x : load(x + i, count),
                        b = y_is_constant ? first_y : load(y + i, count);
                store_output(target + i, function(a, b), count, false);
            }
        });
    }
}

#define ND_UNARY(name, value) \
    case Formula::name: return map_rows<T, T>(args, [=](P x) ND_INLINE_LAMBDA { return value; })
#define ND_BINARY(name, value) \
    case Formula::name: return map_rows<T, T>(args, [=](P x, P y) ND_INLINE_LAMBDA { return value; })

template <class T>
void map_of(const MapArgs& args) {
    const P p = broadcast(args.p), q = broadcast(args.q), zero = broadcast(0.f);
    switch (args.formula) {
        case Formula::copy:
            return with_type<float>(args.target_dtype, [&](auto element) {
                // The product makes a NaN quiet, which the encoding needs. `p` is 1.
                map_rows<T, decltype(element)>(args,
                                               [=](P x) ND_INLINE_LAMBDA { return sizeof element == 2 ? x * p : x; });
            });
            ND_BINARY(add, x + y);
            ND_BINARY(subtract, x - y);
            ND_BINARY(multiply, x * y);
            ND_BINARY(divide, x / y);
            ND_UNARY(scale_then_shift, x * p + q);
            ND_UNARY(shift_then_scale, (x + q) * p);
            ND_UNARY(square, x * x);
            ND_UNARY(cube, x * x * x);
            ND_UNARY(relu, only(less(zero, x), x));
            ND_BINARY(relu_grad, y * only(less(zero, x), p));
            ND_UNARY(gelu, gelu(x).value);
            ND_BINARY(gelu_grad, gelu(x).slope * y);
            ND_UNARY(tanh_gelu, tanh_gelu(x).value);
            ND_BINARY(tanh_gelu_grad, tanh_gelu(x).slope * y);
            ND_UNARY(silu, silu(x).value);
            ND_BINARY(silu_grad, silu(x).slope * y);
            ND_BINARY(swiglu, silu(x).value * y);
            ND_UNARY(tanh, tanh(x));
    }
}

void map(const MapArgs& args) {
    with_type<float>(args.dtype, [&](auto element) { map_of<decltype(element)>(args); });
}

ND_INLINE Floats roots(Floats values) {
#if defined(ND_ISA_avx512)
    return _mm512_maskz_sqrt_ps(0xffff, values);
#elif defined(ND_ISA_avx2)
    return _mm256_sqrt_ps(values);
#else
    return square_root(values);
#endif
}

void adam(const AdamArgs& given, Index first, Index end) {
    const AdamArgs args = given;
    for_each_pack<float>(end - first, [&](Index column, auto count) ND_INLINE_LAMBDA {
        const Index i = first + column;
        for (const float* it : {args.parameter, args.grad, args.mean, args.square}) prefetch_soon(it + i);
        const P grad = load(args.grad + i, count), parameter = load(args.parameter + i, count);
        const P mean = load(args.mean + i, count) * broadcast(args.beta1) + grad * broadcast(1 - args.beta1);
        const P square = load(args.square + i, count) * broadcast(args.beta2) + grad * grad * broadcast(1 - args.beta2);
        const P step = mean / (P{roots(square.low), roots(square.high)} + broadcast(args.epsilon));
        store(args.new_mean + i, mean, count), store(args.new_square + i, square, count);
        const P change = multiply_add(parameter, broadcast(args.decay), step * broadcast(args.rate));
        store(args.new_parameter + i, parameter - change, count);
    });
}

void transpose_items(const void* source, Index source_stride, Index rows, Index columns, void* target,
                     Index target_stride) {
    const float* from = static_cast<const float*>(source);
    float* to = static_cast<float*>(target);
    const Index whole_rows = rows - rows % kLanes<float>, whole_columns = columns - columns % kLanes<float>;
    transpose(from, source_stride, whole_rows, whole_columns, to, target_stride);
    for (Index row = 0; row < rows; ++row) {
        for (Index column = row < whole_rows ? whole_columns : 0; column < columns; ++column) {
            __builtin_memcpy(to + column * target_stride + row, from + row * source_stride + column, 4);
        }
    }
}

}  // namespace

const ElementwiseKernels elementwise_kernels = {map, adam, transpose_items};

}  // namespace nd::ND_ISA
