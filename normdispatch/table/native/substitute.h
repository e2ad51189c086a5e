// How a backend offers kernels of its own in place of Paddle's. It is plain data, so the backend needs nothing of
// Paddle.
#pragma once

#include <cstdint>

namespace nd::substitute {

constexpr int kMostAxes = 9;

enum class Type { other, boolean, uint8, int8, int16, int32, int64, float16, bfloat16, float32, float64 };

struct Array {
    bool is_present;  // An optional input may be absent, and an output not wanted.
    void* data;       // It is null in an input that is empty or only a shape, and in an output until it is accepted.
    Type type;
    int item_bytes, rank;
    int64_t size;  // It is negative in an output whose shape Paddle has left open.
    const int64_t* dims;
};

// A bool, a number and a dtype are all numbers.
struct Value {
    double number;
    int count;
    int64_t list[kMostAxes];
    const char* text;
};

// The tensors of lists stand in line with the others. All are contiguous, and in host memory.
struct Request {
    const Array* inputs;
    Array* outputs;
    const Value* attributes;
    int input_count, output_count, max_threads;

    // Allocates the outputs whose bits are set. A kernel may not decline after it, nor write before it.
    virtual void accept(uint32_t written = ~0u) = 0;
};

struct Substitute {
    const char* name;
    // Inputs, attributes and outputs, with colons between them. A tensor is t, an optional one o, and a list of them l.
    // A number is n, a list of them l, and a text s. A kernel of Paddle's that takes other arguments is left as it is.
    const char* signature;
    uint32_t types;          // It has a bit for each Type of the kernel's key.
    uint32_t in_place;       // It has a bit for each output that may be the very memory of an input.
    bool (*run)(Request&);   // It returns false to leave the call to Paddle's kernel.
    const Substitute* next;  // All of a backend's form a list.
};

struct Offer {
    const Substitute* first;
    // Large outputs are cheaper in memory that the backend keeps for reuse. `allocate` returns the owner of `data`.
    int64_t least_pooled_bytes;
    void* (*allocate)(int64_t bytes, void** data);
    void (*release)(void* owner);
};

}  // namespace nd::substitute
