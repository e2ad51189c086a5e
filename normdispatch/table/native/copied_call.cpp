#include "copied_call.h"

#include <algorithm>

#include "memory.h"

namespace nd::table {
namespace {

// A CPU's context that draws from a device's generator, whose state `recompute` saves and restores.
struct DrawingContext : phi::CPUContext {
    explicit DrawingContext(const Context& device) {
        SetAllocator(&host().GetAllocator()), SetHostAllocator(&host().GetHostAllocator());
        SetZeroAllocator(&host().GetZeroAllocator()), SetHostZeroAllocator(&host().GetHostZeroAllocator());
        SetGenerator(device.GetGenerator()), SetHostGenerator(device.GetGenerator());
    }
};

size_t parameter_of(const Few<int>& ends, size_t index) {
    return std::upper_bound(ends.begin(), ends.end(), int(index)) - ends.begin();
}

void deliver(const Tensor& result, Tensor* output, const Context& owner, const Context& context) {
    if (!output->initialized() && result.initialized() && result.place() == owner.GetPlace()) {
        output->ShareDataWith(result);
    } else {  // An output that has memory keeps it, since a view or an executor may count on that.
        meta_of(*output).legacy_lod = result.lod(), meta_of(*output).layout = result.layout();
        owner.Alloc(&output->Resize(result.dims()), result.dtype());
        overwrite(*output, result, context);
    }
}

// The call's first input is an image, and its last attribute names the layout.
Tensor ones_for_each_channel(const Arguments& call) {
    const phi::DDim& dims = call.inputs[0]->dims();
    const bool has_channels_first = paddle::get<std::string>(call.attributes.back()).rfind("NC", 0) == 0;
    Tensor ones;
    ones.Resize(phi::DDim{dims[has_channels_first ? 1 : dims.size() - 1]});
    std::fill_n(static_cast<float*>(host().Alloc(&ones, DataType::FLOAT32)), ones.numel(), 1.0f);
    return converted(ones, call.inputs[0]->dtype(), host());
}

}  // namespace

Tensor view_written_by(const Arguments& call) {
    Tensor view(*call.outputs[0]);
    auto& meta = meta_of(view);
    meta.dims = common::make_ddim(paddle::get<std::vector<int64_t>>(call.attributes[0]));
    meta.strides = common::make_ddim(paddle::get<std::vector<int64_t>>(call.attributes[1]));
    meta.offset = paddle::get<int64_t>(call.attributes[2]);
    return view;
}

int overwritten_input(const Tensors& call, size_t output) {
    for (size_t i = 0; call.outputs[output] && i < call.inputs.size(); ++i) {
        if (call.inputs[i] == call.outputs[output] || share_values(call.inputs[i], call.outputs[output])) return i;
    }
    return -1;
}

bool needs_scratch(const Entry& entry, const Tensors& call) {
    const auto is_empty = [](const Tensor* it) { return it && it->numel() == 0; };
    return !entry.scratch.empty() && std::count(call.outputs.begin(), call.outputs.end(), nullptr) &&
           (!entry.needs_scratch_only_if_empty || std::any_of(call.inputs.begin(), call.inputs.end(), is_empty));
}

void run_with_scratch(const Entry& entry, const Kernel& kernel, Arguments call) {
    std::deque<Tensor> scratch;
    if (entry.needed_scale >= 0 && !call.inputs[entry.needed_scale] && is_cpu(call.context->GetPlace())) {
        call.inputs[entry.needed_scale] = &scratch.emplace_back(ones_for_each_channel(call));
    }
    const size_t count = needs_scratch(entry, call) ? std::min(entry.scratch.size(), call.outputs.size()) : 0;
    for (size_t i = 0; i < count; ++i) {
        const Tensor* like = size_t(entry.scratch[i]) < call.inputs.size() ? call.inputs[entry.scratch[i]] : nullptr;
        if (like && !call.outputs[i]) call.outputs[i] = &scratch.emplace_back(blank(*like, like->dtype()));
    }
    call.run(kernel);
}

CopiedCall::CopiedCall(const Entry& entry, const Arguments& call, Copying copying)
    : arguments(call), entry_(entry), real_(call), copying_(copying) {
    if (!copying.stays_on_device && !is_cpu(call.context->GetPlace())) arguments.context = &host();
    for (size_t i = 0; i < call.inputs.size(); ++i) arguments.inputs[i] = call.inputs[i] ? copied_input(i) : nullptr;
    for (size_t i = 0; i < call.outputs.size(); ++i) {
        if (copying.part && copying.part->omits(i)) arguments.outputs[i] = nullptr;
        if (arguments.outputs[i])
            arguments.outputs[i] = entry.writes_into_view ? view_to_write_into() : stand_in_for_output(i);
    }
    for (Attribute& attribute : arguments.attributes) {
        if (const auto* dtype = paddle::get_if<DataType>(&attribute)) attribute = widened(*dtype);
    }
    if (copying.precision == Precision::kAsGiven) return;
    if (entry.is_optimizer) start_from_master_weights();
    if (twins().forward.IsValid()) run_forward_again(twins().forward);
}

DataType CopiedCall::widened(DataType dtype) const {
    if (copying_.precision == Precision::kAsGiven) return dtype;
    if (copying_.precision == Precision::kPrecise && (is_real(dtype) || is_complex(dtype))) {
        return is_real(dtype) ? DataType::FLOAT64 : DataType::COMPLEX128;
    }
    return dtype == entry_.dtype() ? DataType(std::get<2>(*entry_.fallback))
           : is_half(dtype)        ? DataType::FLOAT32
                                   : dtype;
}

Tensor* CopiedCall::copied_input(size_t index) {
    const Tensor& input = *real_.inputs[index];
    const Context& context = *real_.context;
    const Part* part = copying_.part;
    if (!has_values(&input)) {
        Tensor& empty = store_.emplace_back(blank(input, widened(input.dtype())));
        if (part) empty.Resize(part->dims_of(input, part->whole_in_inputs[index]));
        // A kernel may ask even such a tensor for its place.
        if (input.has_allocation()) arguments.context->Alloc(&empty, empty.dtype(), 0, false, true);
        return &empty;
    }
    const DataType dtype = widened(input.dtype());
    const bool stays = copying_.stays_on_device || is_cpu(input.place());
    const bool may_share = stays && (!copying_.is_isolated || dtype != input.dtype());
    const Tensor source = part        ? part->gathered(input, part->whole_in_inputs[index], context)
                          : may_share ? input
                                      : copy_to_host(input, context);
    return &store_.emplace_back(converted(source, dtype, context));
}

Tensor* CopiedCall::stand_in_for_output(size_t index) {
    const Tensor& output = *real_.outputs[index];
    const int overwritten = overwritten_input(real_, index);
    auto* input = overwritten < 0 ? nullptr : const_cast<Tensor*>(arguments.inputs[overwritten]);
    if (input && real_.inputs[overwritten] == &output) return input;
    Tensor& stand_in = store_.emplace_back(blank(output, widened(output.dtype())));
    if (const Part* part = copying_.part) stand_in.Resize(part->dims_of(output, part->whole_in_outputs[index]));
    if (input && input->dtype() == stand_in.dtype() && input->numel() == stand_in.numel()) {
        const phi::DDim dims = stand_in.dims();
        stand_in.ShareDataWith(*input).Resize(dims);
    }
    return &stand_in;
}

Tensor* CopiedCall::view_to_write_into() {
    const Tensor view = view_written_by(real_);
    if (!has_values(&view)) return stand_in_for_output(0);
    Tensor& copy = store_.emplace_back(converted(copy_to_host(view, *real_.context), widened(view.dtype()), host()));
    arguments.attributes[2] = int64_t(copy.meta().offset);
    return &copy;
}

// The CPU's optimizers ignore a master weight, and would lose each step that is too small for the half type.
void CopiedCall::start_from_master_weights() {
    const size_t count = real_.input_ends[0], first = real_.outputs.size() - count;
    if (!is_half(entry_.dtype()) || real_.outputs.size() < 2 * count) return;
    for (size_t i = 0; i < count; ++i) {
        const int master = overwritten_input(real_, first + i);
        if (master < 0 || parameter_of(real_.output_ends, first + i) + 1 != real_.output_ends.size()) continue;
        if (arguments.inputs[master]->numel() != arguments.inputs[i]->numel()) continue;
        overwrite(*arguments.inputs[i], *arguments.inputs[master], *arguments.context);
        masters_.emplace_back(first + i, i);
    }
}

// A device's forward may save other values than the CPU's gradient expects, such as 1/std for a variance.
void CopiedCall::run_forward_again(const Kernel& kernel) {
    const Saved& saved = *entry_.saved;
    const auto input = [&](int place) { return place < 0 ? nullptr : arguments.inputs.at(place); };
    Arguments forward{{arguments.context, {}, {}, {}, {}}, {}};
    for (const int place : saved.inputs) {
        const bool is_needed = Signature::of(kernel)->inputs.at(forward.inputs.size()) == Parameter::kTensor;
        if (is_needed && !input(place)) throw std::runtime_error("it lacks an input of " + saved.forward);
        forward.inputs.push_back(input(place)), forward.input_ends.push_back(forward.inputs.size());
    }
    for (const int place : saved.attributes) forward.attributes.push_back(arguments.attributes.at(place));
    for (const int place : saved.output_shapes) {
        Tensor like = input(place) ? blank(*input(place), input(0)->dtype()) : Tensor();
        forward.outputs.push_back(&store_.emplace_back(like)), forward.output_ends.push_back(forward.outputs.size());
    }
    forward.run(kernel);
    for (const auto& [output, place] : saved.outputs) arguments.inputs[place] = forward.outputs.at(output);
}

void CopiedCall::run() {
    std::optional<DrawingContext> drawing;
    Arguments call = arguments;
    if (entry_.is_random && call.context != real_.context) call.context = &drawing.emplace(*real_.context);
    run_with_scratch(entry_, twins().kernel, std::move(call));
    for (const auto& [master, parameter] : masters_) {
        overwrite(*arguments.outputs[master], *arguments.outputs[parameter], *arguments.context);
    }
}

// Paddle sets most outputs' dtypes beforehand. The others are float32 until a kernel allocates them in its own.
DataType CopiedCall::dtype_of_output(size_t index) const {
    const DataType expected = real_.outputs[index]->dtype(), given = arguments.outputs[index]->dtype();
    if (widened(expected) == given && expected != DataType::FLOAT32) return expected;
    const auto is_input = [&](const Tensor* it) { return it && it->dtype() == given; };
    const auto is_attribute = [&](const Attribute& it) {
        const auto* dtype = paddle::get_if<DataType>(&it);
        return dtype && *dtype == given;
    };
    const bool is_meant = std::any_of(real_.inputs.begin(), real_.inputs.end(), is_input) ||
                          std::any_of(real_.attributes.begin(), real_.attributes.end(), is_attribute) ||
                          std::count(entry_.keeps_float32.begin(), entry_.keeps_float32.end(), int(index)) ||
                          (expected == given && (entry_.is_optimizer || !is_half(entry_.dtype())));
    return given == widened(entry_.dtype()) && !is_meant ? entry_.dtype() : given;
}

void CopiedCall::write_back() const {
    const Context& context = *real_.context;
    for (size_t i = 0; i < real_.outputs.size(); ++i) {
        Tensor* output = real_.outputs[i];
        const Tensor* result = arguments.outputs[i];
        if (!output) continue;
        if (!result->has_allocation()) {  // An output such as `xshape` is only its sizes.
            if (!output->has_allocation()) output->Resize(result->dims());
            continue;
        }
        const DataType dtype = dtype_of_output(i);
        const Tensor narrowed = has_values(result) ? converted(*result, dtype, context) : blank(*result, dtype);
        if (entry_.writes_into_view && has_values(result)) {
            overwrite(*output = view_written_by(real_), narrowed, context);
            continue;
        }
        const bool is_on_host = overwritten_input(real_, i) >= 0 && output->has_allocation()
                                    ? is_cpu(output->place())
                                    : entry_.stays_on_host[parameter_of(real_.output_ends, i)];
        deliver(narrowed, output, is_on_host ? host() : context, context);
    }
}

}  // namespace nd::table
