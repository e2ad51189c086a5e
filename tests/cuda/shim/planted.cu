// Kernels with known bugs, which show that the shim can fail.
#include "rows.cuh"

struct Planted {
    Operands<1> tensors;

    DEVICE float* values() const { return reinterpret_cast<float*>(tensors.data[0]); }
};

DEVICE void reads_past_the_end(const Planted& p) { p.values()[threadIdx.x] = p.values()[threadIdx.x + 1]; }

DEVICE void writes_past_shared_memory(const Planted& p) {
    __shared__ float shared[kWarp];
    float* volatile start = shared;
    start[threadIdx.x] = 1;
}

DEVICE void loads_an_unaligned_vector(const Planted& p) {
    p.values()[0] = __ldg(reinterpret_cast<const uint4*>(p.values() + 1)).x;
}

DEVICE void lacks_a_barrier(const Planted& p) {
    __shared__ float shared;
    if (threadIdx.x == 0) shared = 1;
    p.values()[threadIdx.x] = shared;
}

DEVICE void skips_a_barrier(const Planted& p) {
    if (threadIdx.x < kWarp) __syncthreads();
}

DEVICE void skips_a_shuffle(const Planted& p) {
    if (threadIdx.x % 2) p.values()[threadIdx.x] = __shfl_xor_sync(~0u, 1.0f, 2);
}
