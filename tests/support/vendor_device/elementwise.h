// The plain kernels that every real vendor has, and that Paddle's CPU fallback lacks in half precision or gets wrong.
#pragma once

#include "paddle/phi/common/int_array.h"
#include "paddle/phi/common/scalar.h"
#include "values.h"

namespace {

// For each element of `target`, the element of `source` that broadcasts to it.
std::vector<int64_t> sources(const phi::DDim& source, const phi::DDim& target) {
    std::vector<int64_t> indices(common::product(target));
    int64_t done = 1, stride = 1;
    for (int back = 1; back <= target.size() && !indices.empty(); ++back) {
        const int64_t size = back <= source.size() ? source[source.size() - back] : 1;
        const int64_t extent = target[target.size() - back], step = size == 1 ? 0 : stride;
        for (int64_t i = done; i < done * extent; ++i) indices[i] = indices[i - done] + step;
        done *= extent;
        stride *= size;
    }
    return indices;
}

Values broadcast(const Dense& tensor, const phi::DDim& shape) {
    Values values = read(tensor), spread;
    if (tensor.dims() == shape) return values;
    for (int64_t index : sources(tensor.dims(), shape)) spread.push_back(values[index]);
    return spread;
}

double plus(double a, double b) { return a + b; }
double minus(double a, double b) { return a - b; }
double times(double a, double b) { return a * b; }
double larger_number(double a, double b) { return std::fmax(a, b); }

template <double (*kOperation)(double, double)>
void binary(const Context& context, const Dense& x, const Dense& y, Dense* out) {
    PD_CHECK(x.dtype() == y.dtype(), "the operands' dtypes differ");
    Values left = broadcast(x, out->dims()), right = broadcast(y, out->dims());
    for (size_t i = 0; i < left.size(); ++i) left[i] = kOperation(left[i], right[i]);
    write(context, left, x.dtype(), out);
}

void write_gradient(const Context& context, const Dense& grad, const Values& factors, Dense* out) {
    const Values terms = read(grad);
    const std::vector<int64_t> indices = sources(out->dims(), grad.dims());
    Values sums(out->numel());
    for (size_t i = 0; i < terms.size(); ++i) sums[indices[i]] += terms[i] * factors[i];
    write(context, sums, grad.dtype(), out);
}

template <int kSign>
void add_grad(const Context& context, const Dense&, const Dense&, const Dense& grad, int, Dense* dx, Dense* dy) {
    if (dy) write_gradient(context, grad, Values(grad.numel(), kSign), dy);
    if (dx) write_gradient(context, grad, Values(grad.numel(), 1), dx);
}

void multiply_grad(const Context& context, const Dense& x, const Dense& y, const Dense& grad, int, Dense* dx,
                   Dense* dy) {
    if (dy) write_gradient(context, grad, broadcast(x, grad.dims()), dy);
    if (dx) write_gradient(context, grad, broadcast(y, grad.dims()), dx);
}

void cast(const Context& context, const Dense& x, DataType dtype, Dense* out) { write(context, read(x), dtype, out); }

// Without it, clear_grad would run the CPU's kernel on the device's memory.
void full(const Context& context, const phi::IntArray& shape, const phi::Scalar& value, DataType dtype, Dense* out) {
    out->Resize(common::make_ddim(shape.GetData()));
    write(context, Values(out->numel(), value.to<double>()), dtype, out);
}

void where(const Context& context, const Dense& condition, const Dense& x, const Dense& y, Dense* out) {
    const Values flags = read(condition), others = read(y);
    Values values = read(x);
    for (size_t i = 0; i < values.size(); ++i) values[i] = flags[i] ? values[i] : others[i];
    write(context, values, x.dtype(), out);
}

void where_grad(const Context& context, const Dense& condition, const Dense&, const Dense&, const Dense& grad, Dense* dx,
                Dense* dy) {
    const Values flags = read(condition);
    Values chosen = read(grad), others = chosen;
    for (size_t i = 0; i < flags.size(); ++i) (flags[i] ? others : chosen)[i] = 0;
    write(context, chosen, grad.dtype(), dx);
    write(context, others, grad.dtype(), dy);
}

// Paddle's transpose and expand give views, which it cannot make contiguous on the CPU.
void contiguous(const Context& context, const Dense& x, Dense* out) {
    Values values(x.numel());
    visit_elements(x, [&](auto* elements, auto wide) {
        for (int64_t i = 0; i < x.numel(); ++i) {
            int64_t offset = 0, rest = i;
            for (int axis = x.dims().size() - 1; axis >= 0; rest /= x.dims()[axis--]) {
                offset += rest % x.dims()[axis] * x.strides()[axis];
            }
            values[i] = decltype(wide)(elements[offset]);
        }
    });
    const phi::DenseTensorMeta dense(x.dtype(), x.dims());
    out->set_meta(dense);
    write(context, values, x.dtype(), out);
}

void exponential(const Context& context, const Dense& x, Dense* out) {
    Values values = read(x);
    for (double& value : values) value = std::exp(value);
    write(context, values, x.dtype(), out);
}

void row_mean(const Context& context, const Dense& x, const phi::IntArray& axes, bool, Dense* out) {
    PD_CHECK(axes.size() == 1 && axes[0] == -1, "the stand-in averages half types over the last axis only");
    const Values values = read(x);
    const int64_t width = width_of(x);
    Values means(out->numel());
    for (size_t i = 0; i < values.size(); ++i) means[i / width] += values[i] / width;
    write(context, means, x.dtype(), out);
}

void tril(const Context& context, const Dense& x, int diagonal, Dense* out) {
    Values values = read(x);
    const int64_t columns = width_of(x), rows = x.dims()[x.dims().size() - 2];
    for (int64_t i = 0; i < int64_t(values.size()); ++i) {
        if (i % columns > i / columns % rows + diagonal) values[i] = 0;
    }
    write(context, values, x.dtype(), out);
}

}  // namespace
