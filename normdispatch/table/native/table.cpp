#include "table.h"

#include <sstream>

#include "memory.h"
#include "serve.h"
#include "substituted_call.h"

namespace nd::table {
namespace {

phi::KernelNameMap& table() { return phi::KernelFactory::Instance().kernels(); }

KernelKey key_of(const Key& key) {
    return {phi::Backend(std::get<0>(key)), phi::DataLayout(std::get<1>(key)), DataType(std::get<2>(key))};
}

template <class T>
std::string text_of(const T& value) {
    std::ostringstream text;
    text << value;
    return text.str();
}

std::string letters(const std::vector<Parameter>& parameters) {
    return {reinterpret_cast<const char*>(parameters.data()), parameters.size()};
}

const Kernel& stock(const std::string& name, const Key& key) { return table().at(name).at(key_of(key)); }

Twins twins_of(const Rule& rule, const std::optional<Key>& key) {
    if (!key) return {};
    const bool runs_forward = rule.saved && !rule.saved->inputs.empty();
    return {stock(rule.name, *key), runs_forward ? stock(rule.saved->forward, *key) : Kernel()};
}

// Paddle moves and casts a kernel's inputs by these, and an executor places its outputs by them.
void adapt_declaration(const Rule& rule, phi::KernelArgsDef& declaration) {
    const KernelKey own = key_of(rule.key), declared = key_of(rule.declaration);
    const auto adapt = [&](phi::TensorArgDef& it, bool keeps_dtype) {
        if (it.backend == declared.backend()) it.backend = own.backend();
        if (it.dtype == declared.dtype() && !keeps_dtype) it.dtype = own.dtype();
    };
    // Only an optimizer's parameter is sure to have the kernel's dtype, and a rate must not be rounded to it.
    auto &inputs = declaration.input_defs(), &outputs = declaration.output_defs();
    for (size_t i = 0; i < inputs.size(); ++i) adapt(inputs[i], rule.is_optimizer && i > 0);
    for (size_t i = 0; i < outputs.size(); ++i) {
        if (rule.is_optimizer && i > 0 && own.dtype() != declared.dtype()) outputs[i].dtype = DataType::UNDEFINED;
        adapt(outputs[i], false);
    }
}

}  // namespace

std::vector<Listing> list_kernels() {
    std::vector<Listing> listings;
    for (const auto& [name, kernels] : table()) {
        for (const auto& [key, kernel] : kernels) {
            const Key numbers{int(key.backend()), int(key.layout()), int(key.dtype())};
            Listing listing{name, text_of(key.backend()), text_of(key.layout()), text_of(key.dtype()), numbers, {}};
            if (const auto signature = Signature::of(kernel)) {
                std::vector<int> attributes;
                for (const AttributeType type : signature->attributes) attributes.push_back(int(type));
                listing.signature.emplace(letters(signature->inputs), attributes, letters(signature->outputs));
            }
            listings.push_back(std::move(listing));
        }
    }
    return listings;
}

std::vector<Entry*>& entries() {
    // It never grows, since other threads read it.
    static auto& all = []() -> std::vector<Entry*>& {
        auto* reserved = new std::vector<Entry*>;
        return reserved->reserve(kStubCount), *reserved;
    }();
    return all;
}

Replacement::Replacement(const std::vector<Rule>& rules, const substitute::Offer* offer) {
    if (entries().size() + rules.size() > kStubCount)
        throw std::length_error("it has more kernels than we have room for");
    host();
    for (const Rule& rule : rules) {
        add(rule);
        Entry& entry = *entries().back();
        // A device's gradient kernel might misread what a substitute has saved.
        if ((entry.offer = offer) && rule.route != Route::kWidened && rule.pair.empty())
            entry.substitute = substitute_for(entry, *offer);
    }
}

void Replacement::add(const Rule& rule) {
    phi::KernelKeyMap& ours = others_.try_emplace(rule.name, table().at(rule.name)).first->second;
    const Kernel& declared = stock(rule.name, rule.declaration);
    auto* entry = new Entry{rule, entries().size(), Signature::of(declared).value(), {}, {}, {}, {}, &is_enabled_};
    if (rule.route == Route::kChecked || rule.route == Route::kUnchecked) entry->original = stock(rule.name, rule.key);
    if (rule.route == Route::kWidened) {
        entry->working.kernel = kernel(rule.name, *rule.fallback);
    } else {
        entry->working = twins_of(rule, rule.fallback), entry->precise = twins_of(rule, rule.reference);
    }

    Kernel wrapped([entry](KernelContext* source) { serve(*entry, Call(entry->signature, source)); },
                   stub_address(entry->index));
    wrapped.get_kerneltype_forvar_fn_ = declared.get_kerneltype_forvar_fn_;
    wrapped.check_if_onednn_kernel_support_ = declared.check_if_onednn_kernel_support_;
    adapt_declaration(rule, *wrapped.mutable_args_def() = declared.args_def());
    for (const auto& it : wrapped.args_def().output_defs())
        entry->stays_on_host.push_back(it.backend == phi::Backend::CPU);
    entries().push_back(entry);
    ours[key_of(rule.key)] = std::move(wrapped);
}

const Kernel& Replacement::kernel(const std::string& name, const Key& key) const {
    return others_.at(name).at(key_of(key));
}

void Replacement::set_enabled(bool is_enabled) {
    if (is_enabled_.exchange(is_enabled) == is_enabled) return;
    for (auto& [name, other] : others_) table().at(name).swap(other);
}

// Erasing an entry would move its neighbours under another thread, so its key is changed in place.
void hide_onednn_kernels(const std::vector<std::string>& names) {
    static auto& hidden = *new std::vector<KernelKey*>;
    for (KernelKey* key : std::exchange(hidden, {})) key->set_backend(phi::Backend::ONEDNN);
    for (const std::string& name : names) {
        for (auto& [key, kernel] : table().at(name)) {
            if (key.backend() == phi::Backend::ONEDNN) hidden.push_back(const_cast<KernelKey*>(&key));
        }
    }
    for (KernelKey* key : hidden) key->set_backend(phi::Backend::UNDEFINED);
}

void self_test(const Rule& widened_scale) {
    const Kernel& kernel = (new Replacement({widened_scale}, nullptr))->kernel(widened_scale.name, widened_scale.key);
    Tensor wide = allocated_on_host(phi::DDim{2}, DataType::FLOAT32);
    std::copy_n(std::array{1.f, -2.f}.data(), 2, static_cast<float*>(wide.data()));
    const Tensor x = converted(wide, DataType::BFLOAT16, host());
    Tensor typed = blank(x, x.dtype()), untyped = typed;
    const phi::Scalar factor(3.0), bias(0.5);
    using Scale = void (*)(const Context&, const Tensor&, const phi::Scalar&, const phi::Scalar&, bool, Tensor*);
    kernel.GetVariadicKernelFn<Scale>()(host(), x, factor, bias, true, &typed);
    Arguments{{&host(), {&x}, {&untyped}, {1}, {1}}, {factor, bias, true}}.run(kernel);
    for (const Tensor* result : {&typed, &untyped}) {
        const bool is_right = has_values(result) && sampled_values(*result, host()) == std::vector{3.5, -5.5};
        if (!is_right || result->dtype() != x.dtype()) throw std::runtime_error("a trial call gave a wrong result");
    }
    for (auto& tally : entries().back()->tallies) tally = 0;
}

}  // namespace nd::table

extern "C" void nd_table_enter(size_t index, const nd::table::Registers* registers) {
    nd::table::Entry& entry = *nd::table::entries()[index];
    serve(entry, nd::table::Call(entry.signature, *registers));
}
