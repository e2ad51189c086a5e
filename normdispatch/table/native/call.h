// A call of a kernel, whether eager code made it with typed arguments or an executor with a KernelContext.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "paddle.h"
#include "stubs.h"
#include "substitute.h"

namespace nd::table {

template <class T>
using Few = paddle::small_vector<T, 16>;

enum class Parameter : char { kTensor = 't', kOptional = 'o', kList = 'l', kOptionalList = 'm' };

struct Signature {
    std::vector<Parameter> inputs, outputs;
    std::vector<AttributeType> attributes;

    // It is empty unless the kernel is a function of dense tensors, and of attributes that we can read.
    static std::optional<Signature> of(const Kernel& kernel);
};

// The tensors of lists stand in line with the others. One that is absent, or not wanted, is null.
struct Tensors {
    const Context* context = nullptr;
    Few<const Tensor*> inputs;
    Few<Tensor*> outputs;
    Few<int> input_ends, output_ends;  // These say where each parameter's tensors end.
};

// A call that we may change, and make ourselves.
struct Arguments : Tensors {
    std::vector<Attribute> attributes;

    void run(const Kernel& kernel) const;
};

// A call as it came. Its attributes are not copied unless `arguments` is asked for.
class Call : public Tensors {
public:
    Call(const Signature& signature, const Registers& registers);
    Call(const Signature& signature, KernelContext* source);

    void run(const Kernel& kernel) const;
    Arguments arguments() const;
    // Returns false if one is not known yet, or is of a kind that a substitute cannot take.
    bool read_attributes(substitute::Value* values, double (*number_of)(DataType)) const;
    std::string attributes_as_json() const;
    // Calls that agree in this pass or fail together.
    uint64_t class_hash() const;

private:
    const Signature& signature_;
    const Registers* registers_ = nullptr;
    KernelContext* source_ = nullptr;
    size_t stack_words_ = 0;
    Few<const void*> attributes_;  // One is null if an executor gives it as a tensor.
};

std::string json_string(const std::string& text);

inline uint64_t mixed(uint64_t hash, uint64_t value) {
    hash = (hash ^ value) * 0x9e3779b97f4a7c15;
    return hash ^ hash >> 29;
}

// The rank, each size to a power of two, and whether the last fills a vector.
uint64_t shape_hash(const Tensor& tensor);

}  // namespace nd::table
