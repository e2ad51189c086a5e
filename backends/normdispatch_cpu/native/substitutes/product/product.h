// Splitting products over threads. No split changes a bit of the result.
#pragma once

#include <functional>

#include "table.h"

namespace nd {

inline Matrix transposed(Matrix it) { return {it.data, it.dtype, it.column_stride, it.row_stride}; }

template <class Void>
Void* advanced(Void* data, Dtype dtype, Index elements) {
    return static_cast<std::conditional_t<std::is_const_v<Void>, const char, char>*>(data) + elements * size_of(dtype);
}

// Computes `count` products like this one. `move` is given a copy of it and an index, and advances its addresses.
using Move = std::function<void(Product&, Index)>;
void multiply(const Product& product, int max_threads, Index count = 1, const Move& move = nullptr);

}  // namespace nd
