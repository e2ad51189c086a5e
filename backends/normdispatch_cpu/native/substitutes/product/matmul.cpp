// matmul and bmm, which are also Paddle's `linear`, and their gradients.
#include <algorithm>
#include <optional>

#include "product.h"
#include "substitutes/substitutes.h"

namespace nd {
namespace {

// A tensor as a batch of matrices.
struct Matrices {
    Matrices(const Array& array, bool is_transposed, bool is_right)
        : batch_rank(std::max(array.rank - 2, 0)), dims(array.dims), count(product_of(dims, 0, batch_rank)) {
        rows = array.rank > 1 ? dims[array.rank - 2] : is_right ? dims[0] : 1, columns = array.size / count / rows;
        first = {array.data, dtype_of(array), columns, 1};
        if (is_transposed && array.rank > 1) transpose();
    }

    void transpose() { first = transposed(first), std::swap(rows, columns); }
    // Takes all matrices as one.
    void stack() { rows *= count, count = 1, batch_rank = 0; }
    Index length(int from_last) const { return from_last < batch_rank ? dims[batch_rank - 1 - from_last] : 1; }

    int batch_rank;
    const Index* dims;
    Index count, rows, columns;
    Matrix first;
};

Matrices transposed(Matrices it) { return it.transpose(), it; }

// Returns the number of products, or 0 if the batches do not broadcast.
Index count_of(const Matrices& a, const Matrices& b) {
    Index count = 1;
    for (int axis = 0; axis < std::max(a.batch_rank, b.batch_rank); ++axis) {
        if (a.length(axis) != b.length(axis) && a.length(axis) > 1 && b.length(axis) > 1) return 0;
        count *= std::max(a.length(axis), b.length(axis));
    }
    return a.columns == b.rows ? count : 0;
}

void multiply(const Matrices& a, const Matrices& b, const Array& c, int max_threads) {
    const Product first{a.first, b.first, c.data, dtype_of(c), b.columns, a.rows, b.columns, a.columns, false, {}};
    const auto move = [&](Product& product, Index index) {
        product.c = advanced(product.c, product.c_dtype, index * a.rows * b.columns);
        Index a_step = a.rows * a.columns, b_step = b.rows * b.columns;
        for (int axis = 0; index; a_step *= a.length(axis), b_step *= b.length(axis), ++axis) {
            const Index length = std::max(a.length(axis), b.length(axis)), place = index % length;
            product.a.data = advanced(product.a.data, product.a.dtype, place % a.length(axis) * a_step);
            product.b.data = advanced(product.b.data, product.b.dtype, place % b.length(axis) * b_step);
            index /= length;
        }
    };
    multiply(first, max_threads, count_of(a, b), std::cref(move));
}

template <bool CanTranspose>
std::optional<std::pair<Matrices, Matrices>> operands_of(const Request& request, const Array& result) {
    const Array &x = request.inputs[0], &y = request.inputs[1];
    if (!are_alike(request, request.input_count) || x.rank < 1 || y.rank < 1) return std::nullopt;
    const bool x_is_transposed = CanTranspose && request.attributes[0].number;
    Matrices a(x, x_is_transposed, false), b(y, CanTranspose && request.attributes[1].number, true);
    if (b.count == 1 && !x_is_transposed) a.stack();
    return count_of(a, b) * a.rows * b.columns == result.size ? std::optional(std::pair(a, b)) : std::nullopt;
}

template <bool CanTranspose>
bool matmul(Request& request) {
    const auto operands = operands_of<CanTranspose>(request, request.outputs[0]);
    if (!operands) return false;
    request.accept();
    multiply(operands->first, operands->second, request.outputs[0], request.max_threads);
    return true;
}

// A gradient that sums over a batch is left to Paddle, unless that batch has been stacked.
template <bool CanTranspose>
bool matmul_grad(Request& request) {
    const auto operands = operands_of<CanTranspose>(request, request.inputs[2]);
    if (!operands) return false;
    const auto& [a, b] = *operands;
    const Array &dx = request.outputs[0], &dy = request.outputs[1];
    if (a.count != count_of(a, b) || b.count != a.count) return false;
    if ((dx.is_present && dx.size != request.inputs[0].size) || (dy.is_present && dy.size != request.inputs[1].size))
        return false;
    Matrices grad = a;
    grad.columns = b.columns, grad.first = {request.inputs[2].data, a.first.dtype, b.columns, 1};
    request.accept();
    const auto differentiate = [&](const Matrices& left, const Matrices& right, int side) {
        const Array& result = request.outputs[side];
        if (!result.is_present) return;
        if (CanTranspose && request.attributes[side].number)
            multiply(transposed(right), transposed(left), result, request.max_threads);
        else multiply(left, right, result, request.max_threads);
    };
    differentiate(grad, transposed(b), 0), differentiate(transposed(a), grad, 1);
    return true;
}

const Offered offered[] = {
    {"matmul", "tt:nn:t", kFloats, matmul<true>},
    {"matmul_grad", "ttt:nn:tt", kFloats, matmul_grad<true>},
    {"bmm", "tt::t", kFloats, matmul<false>},
    {"bmm_grad", "ttt::tt", kFloats, matmul_grad<false>},
};

}  // namespace
}  // namespace nd
