// [outer, length, inner] summed to [outer, parts, inner], in a fixed order: part p takes `per_part` of the length.
#include "rows.cuh"

struct SumParts {
    enum { kSource, kTarget, kCount };
    Operands<kCount> tensors;
    Index length, inner, parts, per_part, tiles;
};

DEVICE void sum_parts(const SumParts& p) {
    const Index column = blockIdx.x % p.tiles * blockDim.x + threadIdx.x, slot = blockIdx.x / p.tiles;
    const Index outer = slot / p.parts, begin = slot % p.parts * p.per_part;
    const Index end = column >= p.inner ? begin : begin + p.per_part < p.length ? begin + p.per_part : p.length;
    Floats<1> sum = {};
#pragma unroll 4
    for (Index i = begin + threadIdx.y; i < end; i += blockDim.y) {
        sum[0] += load_one(p.tensors[p.kSource], (outer * p.length + i) * p.inner + column);
    }
    sum = reduce_columns(sum);
    if (threadIdx.y == 0 && column < p.inner) store_one(p.tensors[p.kTarget], slot * p.inner + column, sum[0]);
}
