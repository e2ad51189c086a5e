#include "substituted_call.h"

#include <algorithm>

#include "memory.h"
#include "paddle/phi/api/include/tensor_utils.h"

namespace nd::table {
namespace {

using substitute::Array;
using substitute::Type;

// These are in the order of Type.
constexpr DataType kDtypes[] = {DataType::UNDEFINED, DataType::BOOL,    DataType::UINT8,  DataType::INT8,
                                DataType::INT16,     DataType::INT32,   DataType::INT64,  DataType::FLOAT16,
                                DataType::BFLOAT16,  DataType::FLOAT32, DataType::FLOAT64};

Type type_of(DataType dtype) {
    return Type((std::find(kDtypes, std::end(kDtypes), dtype) - kDtypes) % std::size(kDtypes));
}

char letter_of(AttributeType type) {
    switch (type) {
        case AttributeType::BOOL:
        case AttributeType::INT32:
        case AttributeType::INT64:
        case AttributeType::FLOAT32:
        case AttributeType::FLOAT64:
        case AttributeType::SCALAR:
        case AttributeType::DATA_TYPE: return 'n';
        case AttributeType::INT32S:
        case AttributeType::INT64S:
        case AttributeType::INT_ARRAY: return 'l';
        case AttributeType::STRING: return 's';
        default: return '?';
    }
}

Array array_of(const Tensor* tensor) {
    if (!tensor) return {};
    const phi::DenseTensorMeta& meta = tensor->meta();
    Array array{true,           nullptr, type_of(meta.dtype), 0, meta.dims.size(), meta.dims.size() < 0 ? -1 : 1,
                meta.dims.Get()};
    array.item_bytes = array.type == Type::other ? 0 : phi::SizeOf(meta.dtype);
    for (int axis = 0; axis < array.rank && array.size >= 0; ++axis) {
        array.size = array.dims[axis] < 0 ? -1 : array.size * array.dims[axis];
    }
    return array;
}

bool is_contiguous(const Tensor& tensor, const Array& array) {
    const phi::DDim& strides = tensor.meta().strides;
    if (array.size <= 0 || strides.size() != array.rank) return true;
    int64_t size = 1;
    for (int axis = array.rank - 1; axis >= 0; size *= array.dims[axis--]) {
        if (array.dims[axis] != 1 && strides.Get()[axis] != size) return false;
    }
    return true;
}

// Paddle's allocation only points at the memory. Its layout differs between releases, so Paddle must be what makes it.
struct PooledMemory {
    PooledMemory(const substitute::Offer& offer, int64_t bytes) : owner(offer.allocate(bytes, &data), offer.release) {
        const paddle::Tensor blob =
            paddle::from_blob(data, {bytes}, DataType::UINT8, phi::DataLayout::NCHW, phi::CPUPlace());
        allocation = static_cast<Tensor*>(blob.impl().get())->Holder();
    }

    void* data;
    const std::unique_ptr<void, void (*)(void*)> owner;
    std::shared_ptr<phi::Allocation> allocation;
};

}  // namespace

DataType dtype_of(Type type) { return kDtypes[int(type)]; }

const substitute::Substitute* substitute_for(const Entry& entry, const substitute::Offer& offer) {
    std::string letters;
    for (const Parameter it : entry.signature.inputs) letters += char(it);
    letters += ':';
    for (const AttributeType it : entry.signature.attributes) letters += letter_of(it);
    letters += ':';
    for (const Parameter it : entry.signature.outputs) letters += char(it);
    for (const substitute::Substitute* it = offer.first; it; it = it->next) {
        if (entry.name == it->name && letters == it->signature && it->types >> int(type_of(entry.dtype())) & 1)
            return it;
    }
    return nullptr;
}

SubstitutedCall::SubstitutedCall(const Entry& entry, const Call& call, int threads) : entry_(entry), call_(call) {
    max_threads = threads;
}

bool SubstitutedCall::run(const std::function<void()>& before) {
    for (const Tensor* input : call_.inputs) {
        Array& array = inputs_.emplace_back(array_of(input));
        if (!input) continue;
        if (!is_contiguous(*input, array)) return false;
        if (array.size <= 0 || !input->initialized()) continue;
        if (!is_cpu(input->place()) && input->place() != call_.context->GetPlace()) return false;
        // Such a tensor is in an order of oneDNN's, or has sequences whose lengths Paddle's kernel hands on.
        if (input->meta().layout == phi::DataLayout::ONEDNN || !input->meta().legacy_lod.empty()) return false;
        array.data = const_cast<void*>(input->data());
    }
    for (const Tensor* output : call_.outputs) {
        const bool may_overwrite = entry_.substitute->in_place >> outputs_.size() & 1;
        const Array& array = outputs_.emplace_back(array_of(output));
        if (!output) continue;
        const auto is_in_the_way = [&](const Tensor* input) {
            if (!input || !input->Holder() || input->Holder() != output->Holder()) return false;
            const bool is_same = input->numel() == array.size && input->dtype() == output->dtype();
            return !may_overwrite || !is_same || input->meta().offset != output->meta().offset;
        };
        if (!is_contiguous(*output, array) || std::any_of(call_.inputs.begin(), call_.inputs.end(), is_in_the_way))
            return false;
    }
    attributes_.resize_for_overwrite(entry_.signature.attributes.size());
    if (!call_.read_attributes(attributes_.data(), [](DataType it) { return double(type_of(it)); })) return false;
    inputs = inputs_.data(), outputs = outputs_.data(), attributes = attributes_.data(), before_ = &before;
    input_count = inputs_.size(), output_count = outputs_.size();
    return entry_.substitute->run(*this);
}

void SubstitutedCall::accept(uint32_t written) {
    (*before_)();
    for (int i = 0; i < output_count; ++i) {
        Tensor* output = call_.outputs[i];
        if (!output || !(written >> i & 1)) continue;
        if (outputs[i].size < 0) output->Resize(phi::DDim{0});
        allocate(*output);
        outputs[i] = array_of(output);
        if (outputs[i].size > 0) outputs[i].data = output->data();
    }
}

void SubstitutedCall::allocate(Tensor& output) const {
    const DataType dtype = output.dtype() == DataType::UNDEFINED ? entry_.dtype() : output.dtype();
    const int64_t bytes = output.numel() * phi::SizeOf(dtype);
    if (bytes < entry_.offer->least_pooled_bytes || output.has_allocation() || !is_cpu(call_.context->GetPlace())) {
        call_.context->Alloc(&output, dtype);
        return;
    }
    const auto memory = std::make_shared<PooledMemory>(*entry_.offer, bytes);
    meta_of(output).offset = 0;
    output.ResetHolderWithType({memory, memory->allocation.get()}, dtype);
}

}  // namespace nd::table
