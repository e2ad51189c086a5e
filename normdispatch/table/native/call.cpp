#include "call.h"

#include <cmath>
#include <cstdio>
#include <typeindex>

namespace nd::table {
namespace {

using Inputs = std::vector<const Tensor*>;
using Outputs = std::vector<Tensor*>;

// Calls `visit` with a null pointer to the attribute's type, or returns false for a type that we cannot read.
template <class Visit>
bool with_type(AttributeType type, Visit visit) {
    const auto as = [&](auto* tag) { return visit(tag), true; };
    switch (type) {
        case AttributeType::BOOL: return as((bool*)nullptr);
        case AttributeType::INT32: return as((int*)nullptr);
        case AttributeType::INT64: return as((int64_t*)nullptr);
        case AttributeType::FLOAT32: return as((float*)nullptr);
        case AttributeType::FLOAT64: return as((double*)nullptr);
        case AttributeType::STRING: return as((std::string*)nullptr);
        case AttributeType::BOOLS: return as((std::vector<bool>*)nullptr);
        case AttributeType::INT32S: return as((std::vector<int>*)nullptr);
        case AttributeType::INT64S: return as((std::vector<int64_t>*)nullptr);
        case AttributeType::FLOAT32S: return as((std::vector<float>*)nullptr);
        case AttributeType::FLOAT64S: return as((std::vector<double>*)nullptr);
        case AttributeType::STRINGS: return as((std::vector<std::string>*)nullptr);
        case AttributeType::SCALAR: return as((phi::Scalar*)nullptr);
        case AttributeType::SCALARS: return as((std::vector<phi::Scalar>*)nullptr);
        case AttributeType::INT_ARRAY: return as((phi::IntArray*)nullptr);
        case AttributeType::DATA_TYPE: return as((DataType*)nullptr);
        case AttributeType::DATA_LAYOUT: return as((phi::DataLayout*)nullptr);
        default: return false;
    }
}

template <class Pointer>
using Pointee = std::remove_pointer_t<Pointer>;

std::optional<Parameter> parameter_of(std::type_index type) {
    if (type == typeid(Tensor) || type == typeid(Tensor*)) return Parameter::kTensor;
    if (type == typeid(paddle::optional<Tensor>)) return Parameter::kOptional;
    if (type == typeid(Inputs) || type == typeid(Outputs)) return Parameter::kList;
    if (type == typeid(paddle::optional<Inputs>)) return Parameter::kOptionalList;
    return std::nullopt;
}

uint64_t bit_length(uint64_t value) { return value ? 64 - __builtin_clzll(value) : 0; }

// A small number is an axis or a mode. A large one is a size or a position, which changes at each token.
uint64_t bucket(int64_t value) {
    if (-8 <= value && value <= 8) return value;
    return (16 + bit_length(value < 0 ? ~value : value)) * (value < 0 ? -1 : 1);
}

template <class T>
uint64_t class_of(const T& value) {
    if constexpr (std::is_floating_point_v<T>) {  // A learning rate changes at each step.
        return (value == 0) + 2 * (value == 1) + 4 * (value < 0);
    } else if constexpr (std::is_integral_v<T>) {
        return bucket(value);
    } else if constexpr (std::is_enum_v<T>) {
        return uint64_t(value);
    } else if constexpr (std::is_same_v<T, std::string>) {
        return std::hash<std::string>()(value);
    } else if constexpr (std::is_same_v<T, phi::Scalar>) {
        const bool is_integer = value.dtype() == DataType::INT32 || value.dtype() == DataType::INT64;
        return is_integer ? bucket(value.template to<int64_t>()) : class_of(value.template to<double>());
    } else if constexpr (std::is_same_v<T, phi::IntArray>) {
        return class_of(value.GetData());
    } else {
        uint64_t hash = value.size();
        for (const typename T::value_type& item : value) hash = mixed(hash, class_of(item));
        return hash;
    }
}

// Python reads NaN and Infinity too.
template <class T>
std::string json_of(const T& value) {
    if constexpr (std::is_same_v<T, bool>) {
        return value ? "true" : "false";
    } else if constexpr (std::is_integral_v<T>) {
        return std::to_string(value);
    } else if constexpr (std::is_floating_point_v<T>) {
        if (!std::isfinite(value)) return std::isnan(value) ? "NaN" : value > 0 ? "Infinity" : "-Infinity";
        char text[32];
        return std::snprintf(text, sizeof text, "%.*e", sizeof(T) == 4 ? 8 : 16, double(value)), text;
    } else if constexpr (std::is_same_v<T, std::string>) {
        return json_string(value);
    } else if constexpr (std::is_same_v<T, DataType>) {
        return value == DataType::UNDEFINED ? "null" : "{\"dtype\":" + json_string(phi::DataTypeToString(value)) + "}";
    } else if constexpr (std::is_same_v<T, phi::DataLayout>) {
        return json_string(common::DataLayoutToString(value));
    } else if constexpr (std::is_same_v<T, phi::Scalar>) {
        const bool is_integer = value.dtype() == DataType::INT32 || value.dtype() == DataType::INT64;
        return is_integer ? json_of(value.template to<int64_t>()) : json_of(value.template to<double>());
    } else if constexpr (std::is_same_v<T, phi::IntArray>) {
        return json_of(value.GetData());
    } else {
        std::string items;
        for (const typename T::value_type& item : value) items += (items.empty() ? "" : ",") + json_of(item);
        return "[" + items + "]";
    }
}

}  // namespace

std::string json_string(const std::string& text) {
    std::string result = "\"";
    for (const unsigned char it : text) {
        char escaped[8];
        std::snprintf(escaped, sizeof escaped, it < ' ' || it > '~' || it == '"' || it == '\\' ? "\\u%04x" : "%c", it);
        result += escaped;
    }
    return result + '"';
}

std::string Call::attributes_as_json() const {
    std::string items;
    for (size_t i = 0; i < attributes_.size(); ++i) {
        with_type(signature_.attributes[i], [&](auto* tag) {
            const auto* value = static_cast<const Pointee<decltype(tag)>*>(attributes_[i]);
            items += (i ? "," : "") + (value ? json_of(*value) : "null");
        });
    }
    return "[" + items + "]";
}

std::optional<Signature> Signature::of(const Kernel& kernel) {
    if (kernel.GetKernelRegisteredType() != phi::KernelRegisteredType::FUNCTION) return std::nullopt;
    Signature signature;
    const auto add = [](const auto& definitions, std::vector<Parameter>& parameters) {
        for (const auto& definition : definitions) {
            if (const auto parameter = parameter_of(definition.type_index)) parameters.push_back(*parameter);
        }
        return parameters.size() == definitions.size();
    };
    const auto& definitions = kernel.args_def();
    bool is_known =
        add(definitions.input_defs(), signature.inputs) && add(definitions.output_defs(), signature.outputs);
    for (const auto& definition : definitions.attribute_defs()) {
        signature.attributes.push_back(definition.type_index);
        is_known &= with_type(definition.type_index, [](auto*) {});
    }
    const size_t count = signature.inputs.size() + signature.attributes.size() + signature.outputs.size();
    return is_known && count < kMostStackWords ? std::optional(signature) : std::nullopt;
}

void Arguments::run(const Kernel& kernel) const {
    KernelContext call(const_cast<Context*>(context));
    for (const Tensor* input : inputs) call.EmplaceBackInputWithoutSetRange(input);
    for (Tensor* output : outputs) call.EmplaceBackOutputWithoutSetRange(output);
    for (size_t i = 0; i < input_ends.size(); ++i) call.AssignInputRange({i ? input_ends[i - 1] : 0, input_ends[i]}, i);
    for (size_t i = 0; i < output_ends.size(); ++i) {
        call.AssignOutputRange({i ? output_ends[i - 1] : 0, output_ends[i]}, i);
    }
    for (const Attribute& attribute : attributes) call.EmplaceBackAttr(attribute);
    kernel(&call);
}

Call::Call(const Signature& signature, const Registers& registers) : signature_(signature), registers_(&registers) {
    ArgumentReader reader(registers);
    context = reader.pointer<const Context>();
    for (const Parameter parameter : signature.inputs) {
        const Inputs* list = nullptr;
        if (parameter == Parameter::kTensor) {
            inputs.push_back(reader.pointer<const Tensor>());
        } else if (parameter == Parameter::kOptional) {
            inputs.push_back(reader.pointer<const paddle::optional<Tensor>>()->get_ptr());
        } else if (parameter == Parameter::kList) {
            list = reader.pointer<const Inputs>();
        } else if (list = reader.pointer<const paddle::optional<Inputs>>()->get_ptr(); !list || list->empty()) {
            inputs.push_back(nullptr);
        }
        if (list) inputs.append(list->begin(), list->end());
        input_ends.push_back(inputs.size());
    }
    for (const AttributeType type : signature.attributes) {
        with_type(type, [&](auto* tag) {
            using T = Pointee<decltype(tag)>;
            attributes_.push_back(std::is_floating_point_v<T> ? reader.real()
                                  : std::is_scalar_v<T>       ? reader.integer()
                                                              : reader.pointer<const void>());
        });
    }
    for (const Parameter parameter : signature.outputs) {
        if (parameter == Parameter::kTensor) {
            outputs.push_back(reader.pointer<Tensor>());
        } else {  // A vector that is passed by value arrives as a pointer too.
            const Outputs& list = *reader.pointer<const Outputs>();
            outputs.append(list.begin(), list.end());
        }
        output_ends.push_back(outputs.size());
    }
    stack_words_ = reader.stack_words();
}

Call::Call(const Signature& signature, KernelContext* source) : signature_(signature), source_(source) {
    context = &source->GetDeviceContext<Context>();
    for (size_t i = 0; i < source->InputsSize(); ++i) {
        inputs.push_back(static_cast<const Tensor*>(source->MutableInputAt(i)));
    }
    for (size_t i = 0; i < source->OutputsSize(); ++i) outputs.push_back(source->MutableOutputAt<Tensor>(i));
    for (size_t i = 0; i < signature.inputs.size(); ++i) input_ends.push_back(source->InputRangeAt(i).second);
    for (size_t i = 0; i < signature.outputs.size(); ++i) output_ends.push_back(source->OutputRangeAt(i).second);
    for (size_t i = 0; i < signature.attributes.size(); ++i) {
        with_type(signature.attributes[i], [&](auto* tag) {
            attributes_.push_back(paddle::get_if<Pointee<decltype(tag)>>(&source->AttrAt(i)));
        });
    }
}

void Call::run(const Kernel& kernel) const {
    source_ ? kernel(source_) : call_with(kernel.GetVariadicKernelFn<void*>(), *registers_, stack_words_);
}

Arguments Call::arguments() const {
    Arguments arguments{*this, {}};
    for (size_t i = 0; i < attributes_.size(); ++i) {
        with_type(signature_.attributes[i], [&](auto* tag) {
            const auto* value = static_cast<const Pointee<decltype(tag)>*>(attributes_[i]);
            arguments.attributes.push_back(source_ ? source_->AttrAt(i) : Attribute(*value));
        });
    }
    return arguments;
}

bool Call::read_attributes(substitute::Value* values, double (*number_of)(DataType)) const {
    bool is_read = true;
    for (size_t i = 0; i < attributes_.size() && is_read; ++i) {
        substitute::Value& value = values[i];
        const auto read_list = [&](const auto& list) {
            is_read = (value.count = list.size()) <= substitute::kMostAxes;
            if (is_read) std::copy(list.begin(), list.end(), value.list);
        };
        if (!attributes_[i]) return false;
        with_type(signature_.attributes[i], [&](auto* tag) {
            using T = Pointee<decltype(tag)>;
            const T& given = *static_cast<const T*>(attributes_[i]);
            if constexpr (std::is_arithmetic_v<T>) value.number = given;
            else if constexpr (std::is_same_v<T, DataType>) value.number = number_of(given);
            else if constexpr (std::is_same_v<T, std::string>) value.text = given.c_str();
            else if constexpr (std::is_same_v<T, phi::IntArray>) read_list(given.GetData());
            else if constexpr (std::is_same_v<T, std::vector<int>> || std::is_same_v<T, std::vector<int64_t>>)
                read_list(given);
            else if constexpr (std::is_same_v<T, phi::Scalar>) {
                is_read = given.dtype() != DataType::COMPLEX64 && given.dtype() != DataType::COMPLEX128;
                if (is_read) value.number = given.template to<double>();
            } else is_read = false;
        });
    }
    return is_read;
}

uint64_t shape_hash(const Tensor& tensor) {
    const phi::DDim& dims = tensor.meta().dims;
    const int rank = dims.size();
    uint64_t hash = 2 * rank + (rank > 0 && dims.Get()[rank - 1] % 8 == 0);
    for (int axis = 0; axis < rank; ++axis) hash = hash * 67 + bit_length(dims.Get()[axis]);
    return hash;
}

uint64_t Call::class_hash() const {
    uint64_t hash = 0;
    for (const Tensor* input : inputs)
        hash = mixed(hash, input ? 32 * shape_hash(*input) + int(input->meta().dtype) : 1);
    for (const Tensor* output : outputs) hash = mixed(hash, output ? 2 : 3);
    for (size_t i = 0; i < attributes_.size(); ++i) {
        with_type(signature_.attributes[i], [&](auto* tag) {
            const auto* value = static_cast<const Pointee<decltype(tag)>*>(attributes_[i]);
            hash = mixed(hash, value ? class_of(*value) : 0);
        });
    }
    return hash;
}

}  // namespace nd::table
