// Float32 kernels, and a float16 softmax, that are right unless a fault is planted.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "faults.h"

// A named namespace tells `tanh` and its like from the C library's.
namespace kernels {

using Shape = std::vector<int64_t>;

// The element of `source` that broadcasts to element `index` of `target`.
int64_t source_index(int64_t index, const Shape& target, const Shape& source) {
    int64_t result = 0, stride = 1;
    for (size_t back = 1; back <= source.size(); ++back) {
        const int64_t size = source[source.size() - back], extent = target[target.size() - back];
        result += index % extent % size * stride;
        index /= extent;
        stride *= size;
    }
    return result;
}

Shape batch_of(Shape shape) { return shape.resize(shape.size() - 2), shape; }

double operand(float value) {
    uint32_t bits;
    std::memcpy(&bits, &value, sizeof bits);
    if (is_unlike_a_cpu) bits &= ~uint32_t(0) << 13;
    return std::memcpy(&value, &bits, sizeof bits), value;
}

template <class T>
void product(const char* kernel, const phi::Context& context, const phi::DenseTensor& x, const phi::DenseTensor& y,
             bool transpose_x, bool transpose_y, phi::DenseTensor* out) {
    const Shape left = x.dims(), right = y.dims(), shape = out->dims();
    if (left.size() < 2 || right.size() < 2) PD_THROW("the test device multiplies matrices only");
    const int64_t rows = shape.end()[-2], columns = shape.back(), inner = left.end()[transpose_x ? -2 : -1];
    run_kernel<T>(kernel, context, {&x, &y}, out, [&](T* results) {
        for (int64_t batch = 0; batch < out->numel() / (rows * columns); ++batch) {
            const T* a = elements<T>(x) + source_index(batch, batch_of(shape), batch_of(left)) * rows * inner;
            const T* b = elements<T>(y) + source_index(batch, batch_of(shape), batch_of(right)) * inner * columns;
            for (int64_t i = 0; i < rows * columns; ++i) {
                const int64_t row = i / columns, column = i % columns;
                double sum = 0;
                for (int64_t k = 0; k < inner; ++k) {
                    const int64_t j = is_unlike_a_cpu ? inner - 1 - k : k;
                    sum += operand(a[transpose_x ? j * rows + row : row * inner + j]) *
                           operand(b[transpose_y ? column * inner + j : j * columns + column]);
                    if (is_unlike_a_cpu) sum = float(sum);
                }
                *results++ = T(sum);
            }
        }
    });
}

template <class T>
void matmul(const phi::Context& context, const phi::DenseTensor& x, const phi::DenseTensor& y, bool transpose_x,
            bool transpose_y, phi::DenseTensor* out) {
    product<T>("matmul", context, x, y, transpose_x, transpose_y, out);
}

template <class T>
void bmm(const phi::Context& context, const phi::DenseTensor& x, const phi::DenseTensor& y, phi::DenseTensor* out) {
    product<T>("bmm", context, x, y, false, false, out);
}

template <class T, class Operation>
void elementwise(const char* kernel, const phi::Context& context, const phi::DenseTensor& x, const phi::DenseTensor& y,
                 phi::DenseTensor* out, Operation operation) {
    const Shape left = x.dims(), right = y.dims(), shape = out->dims();
    run_kernel<T>(kernel, context, {&x, &y}, out, [&](T* results) {
        const T *a = elements<T>(x), *b = elements<T>(y);
        for (int64_t i = 0, size = out->numel(); i < size; ++i) {
            results[i] = operation(a[source_index(i, shape, left)], b[source_index(i, shape, right)]);
        }
    });
}

template <class T>
void add(const phi::Context& context, const phi::DenseTensor& x, const phi::DenseTensor& y, phi::DenseTensor* out) {
    elementwise<T>("add", context, x, y, out, std::plus<T>());
}

template <class T>
void multiply(const phi::Context& context, const phi::DenseTensor& x, const phi::DenseTensor& y, phi::DenseTensor* out) {
    elementwise<T>("multiply", context, x, y, out, std::multiplies<T>());
}

template <class T>
void divide(const phi::Context& context, const phi::DenseTensor& x, const phi::DenseTensor& y, phi::DenseTensor* out) {
    elementwise<T>("divide", context, x, y, out, std::divides<T>());
}

template <class T>
void subtract(const phi::Context& context, const phi::DenseTensor& x, const phi::DenseTensor& y, phi::DenseTensor* out) {
    elementwise<T>("subtract", context, x, y, out, std::minus<T>());
}

#define UNARY(kernel, formula)                                                                      \
    template <class T>                                                                              \
    void kernel(const phi::Context& context, const phi::DenseTensor& input, phi::DenseTensor* out) { \
        elementwise<T>(#kernel, context, input, input, out, [](double x, T) { return T(formula); }); \
    }

UNARY(rsqrt, 1 / std::sqrt(x))
UNARY(relu, std::max(x, 0.0))
UNARY(tanh, std::tanh(x))
UNARY(exp, std::exp(x))
UNARY(sqrt, std::sqrt(x))
UNARY(sigmoid, 1 / (1 + std::exp(-x)))
UNARY(silu, x / (1 + std::exp(-x)))

template <class T>
void gelu(const phi::Context& context, const phi::DenseTensor& input, bool approximate, phi::DenseTensor* out) {
    elementwise<T>("gelu", context, input, input, out, [&](double x, T) {
        const double curve = std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x));
        return T(x / 2 * (1 + (approximate ? curve : std::erf(x / std::sqrt(2.0)))));
    });
}

template <class T>
void tanh_grad(const phi::Context& context, const phi::DenseTensor& y, const phi::DenseTensor& grad,
               phi::DenseTensor* out) {
    elementwise<T>("tanh_grad", context, y, grad, out, [](double value, double g) { return T(g * (1 - value * value)); });
}

// The fault is planted in the step, since a wrong parameter would be too easy to find.
template <class T>
void sgd(const phi::Context& context, const phi::DenseTensor& parameter, const phi::DenseTensor& rate,
         const phi::DenseTensor& grad, const paddle::optional<phi::DenseTensor>&, bool, phi::DenseTensor* out,
         phi::DenseTensor*) {
    const std::vector<T> before(elements<T>(parameter), elements<T>(parameter) + parameter.numel());
    run_kernel<T>("sgd", context, {&grad}, out, [&](T* steps) {
        for (size_t i = 0; i < before.size(); ++i) steps[i] = -*elements<T>(rate) * elements<T>(grad)[i];
    });
    T* results = const_cast<T*>(elements<T>(*out));
    for (size_t i = 0; i < before.size(); ++i) results[i] += before[i];
}

template <class T>
void rsqrt_grad(const phi::Context& context, const phi::DenseTensor& y, const phi::DenseTensor& grad,
                phi::DenseTensor* out) {
    elementwise<T>("rsqrt_grad", context, y, grad, out, [](T root, T g) { return -g * root * root * root / 2; });
}

template <class T>
void softmax(const phi::Context& context, const phi::DenseTensor& x, int axis, phi::DenseTensor* out) {
    if (axis != -1 && axis + 1 != int(x.dims().size())) PD_THROW("softmax takes the last axis only");
    const int64_t width = x.dims().back();
    run_kernel<T>("softmax", context, {&x}, out, [&](T* results) {
        for (const T *row = elements<T>(x), *end = row + x.numel(); row < end; row += width) {
            const double largest = double(*std::max_element(row, row + width));
            double sum = 0;
            for (int64_t i = 0; i < width; ++i) sum += std::exp(double(row[i]) - largest);
            for (int64_t i = 0; i < width; ++i) *results++ = T(std::exp(double(row[i]) - largest) / sum);
        }
    });
}

// As on npu, mlu and sdaa, `variance` holds 1/std, which the CPU's gradient kernel would misread.
template <class T>
void layer_norm(const phi::Context& context, const phi::DenseTensor& x, const paddle::optional<phi::DenseTensor>& weight,
                const paddle::optional<phi::DenseTensor>& bias, float epsilon, int, phi::DenseTensor* out,
                phi::DenseTensor* mean, phi::DenseTensor* variance) {
    const int64_t width = x.numel() / mean->numel();
    T *means = to_host_address(context.Alloc<T>(mean)), *scales = to_host_address(context.Alloc<T>(variance));
    run_kernel<T>("layer_norm", context, {&x}, out, [&](T* results) {
        for (const T *row = elements<T>(x), *end = row + x.numel(); row < end; row += width) {
            const double centre = std::accumulate(row, row + width, 0.0) / width;
            double squares = 0;
            for (int64_t i = 0; i < width; ++i) squares += (row[i] - centre) * (row[i] - centre);
            const double scale = 1 / std::sqrt(squares / width + epsilon);
            for (int64_t i = 0; i < width; ++i) {
                *results++ = T((row[i] - centre) * scale * elements<T>(*weight)[i] + elements<T>(*bias)[i]);
            }
            *means++ = T(centre), *scales++ = T(scale);
        }
    });
}

// Every input must train.
template <class T>
void layer_norm_grad(const phi::Context& context, const phi::DenseTensor& x,
                     const paddle::optional<phi::DenseTensor>& weight, const paddle::optional<phi::DenseTensor>&,
                     const phi::DenseTensor& mean, const phi::DenseTensor& variance, const phi::DenseTensor& grad, float,
                     int, phi::DenseTensor* dx, phi::DenseTensor* dweight, phi::DenseTensor* dbias) {
    const int64_t width = x.numel() / mean.numel();
    T *weights = to_host_address(context.Alloc<T>(dweight)), *biases = to_host_address(context.Alloc<T>(dbias));
    std::fill_n(weights, width, T(0)), std::fill_n(biases, width, T(0));
    run_kernel<T>("layer_norm_grad", context, {&x}, dx, [&](T* results) {
        for (int64_t row = 0; row < mean.numel(); ++row) {
            const T *g = elements<T>(grad) + row * width, *w = elements<T>(*weight), scale = elements<T>(variance)[row];
            const auto y = [&](int64_t i) { return (elements<T>(x)[row * width + i] - elements<T>(mean)[row]) * scale; };
            double sum = 0, along_y = 0;
            for (int64_t i = 0; i < width; ++i) {
                sum += g[i] * w[i], along_y += g[i] * w[i] * y(i);
                weights[i] += g[i] * y(i), biases[i] += g[i];
            }
            for (int64_t i = 0; i < width; ++i) *results++ = T(scale * (g[i] * w[i] - (sum + y(i) * along_y) / width));
        }
    });
}

// It was written for a Paddle whose bias was a float, and would take the address of today's for one.
template <class T>
void scale(const phi::Context& context, const phi::DenseTensor& x, const phi::Scalar& factor, float bias, bool,
           phi::DenseTensor* out) {
    elementwise<T>("scale", context, x, x, out, [&](T value, T) { return value * factor.to<T>() + bias; });
}

// Its draws are not the CPU's, and it knows only "upscale_in_train".
template <class T>
void dropout(const phi::Context& context, const phi::DenseTensor& x, const paddle::optional<phi::DenseTensor>&,
             const phi::Scalar& rate, bool, const std::string&, int, bool, phi::DenseTensor* out, phi::DenseTensor* mask) {
    uint8_t* kept = to_host_address(context.Alloc<uint8_t>(mask));
    run_kernel<T>("dropout", context, {&x}, out, [&](T* results) {
        for (int64_t i = 0; i < x.numel(); ++i) {
            kept[i] = drand48() >= rate.to<double>();
            results[i] = T(kept[i] * elements<T>(x)[i] / (1 - rate.to<double>()));
        }
    });
}

// The distance from a view's first element to its element `index`.
int64_t strided_index(int64_t index, const Shape& shape, const Shape& strides) {
    int64_t result = 0;
    for (size_t axis = shape.size(); axis-- > 0; index /= shape[axis]) result += index % shape[axis] * strides[axis];
    return result;
}

template <class T>
void contiguous(const phi::Context& context, const phi::DenseTensor& x, phi::DenseTensor* out) {
    const Shape shape = x.dims(), strides = x.strides();
    Shape dense(shape.size(), 1);
    for (size_t axis = shape.size(); axis-- > 1;) dense[axis - 1] = dense[axis] * shape[axis];
    out->Resize(shape), out->set_strides(dense), out->set_offset(0);
    run_kernel<T>("contiguous", context, {&x}, out, [&](T* results) {
        for (int64_t i = 0; i < x.numel(); ++i) results[i] = elements<T>(x)[strided_index(i, shape, strides)];
    });
}

template <class T>
void strided_copy(const phi::Context&, const phi::DenseTensor& x, const Shape& shape, const Shape& strides,
                  int64_t offset, phi::DenseTensor* out) {
    const Shape given = x.strides();
    out->Resize(shape), out->set_strides(strides), out->set_offset(offset);
    const bool is_wrong = planted_fault("strided_copy", {&x}, x.numel()) == "wrong";  // It then ignores the strides.
    for (int64_t i = 0; i < x.numel(); ++i) {
        const T value = elements<T>(x)[strided_index(i, shape, given)];
        to_host_address(out->data<T>())[is_wrong ? i : strided_index(i, shape, strides)] = value;
    }
}

template <class T>
void fill(const phi::Context& context, const phi::DenseTensor& x, const phi::Scalar& value, phi::DenseTensor* out) {
    run_kernel<T>("fill", context, {&x}, out, [&](T* results) { std::fill_n(results, out->numel(), value.to<T>()); });
}

}  // namespace kernels

namespace {

// What PD_BUILD_PHI_KERNEL does, for a device whose name and kernels are not known until now.
template <class T, auto kernel>
void add_if_listed(const std::string& name) {
    if (listed_faults().find("," + name + ":") == std::string::npos) return;
    using Call = phi::capi::CustomKernelImpl<decltype(kernel), kernel>;
    phi::capi::CustomKernelArgsParseFunctor<decltype(kernel)> types;
    PD_RegisterPhiKernel(name.c_str(), device_name.c_str(), phi::capi::CppTypeToPDType<T>::Type(),
                         PD_DATALAYOUT(ALL_LAYOUT), types.in_args_type.size(), types.in_args_type.data(),
                         types.attr_args_type.size(), types.attr_args_type.data(), types.out_args_type.size(),
                         types.out_args_type.data(), [](const PD_KernelKey*, PD_Kernel*) {}, Call::Compute,
                         reinterpret_cast<void*>(&Call::VariadicCompute));
}

#define ADD(kernel, T) add_if_listed<T, &kernels::kernel<T>>(#kernel)

void add_kernels() {
    ADD(matmul, float);
    ADD(bmm, float);
    ADD(add, float);
    ADD(multiply, float);
    ADD(divide, float);
    ADD(subtract, float);
    ADD(rsqrt, float);
    ADD(rsqrt_grad, float);
    ADD(softmax, float);
    ADD(softmax, phi::dtype::float16);
    ADD(relu, float);
    ADD(tanh, float);
    ADD(tanh_grad, float);
    ADD(exp, float);
    ADD(sqrt, float);
    ADD(sigmoid, float);
    ADD(silu, float);
    ADD(gelu, float);
    ADD(sgd, float);
    ADD(layer_norm, float);
    ADD(layer_norm_grad, float);
    ADD(dropout, float);
    ADD(scale, float);
    ADD(contiguous, float);
    ADD(strided_copy, float);
    ADD(fill, float);
}

const bool registered = (add_kernels(), true);

}  // namespace
