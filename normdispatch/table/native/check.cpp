#include "check.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <random>

#include "memory.h"

namespace nd::table {
namespace {

using Values = std::vector<double>;

// A call of more values is checked on a part, if one can stand for it.
constexpr int64_t kMostValuesRunWhole = 1 << 18;
// Inputs are nudged by this share of the guard's tolerance, so the change that it makes is allowed eight times over.
constexpr double kNudge = 1.0 / 8;
constexpr int kMostNudgedRuns = 8;

template <class... Numbers>
std::string formatted(const char* format, Numbers... numbers) {
    char text[160];
    std::snprintf(text, sizeof text, format, numbers...);
    return text;
}

bool is_float(DataType dtype) { return is_real(dtype) || is_complex(dtype); }
bool is_finite(const Values& values) {
    return std::all_of(values.begin(), values.end(), [](double it) { return std::isfinite(it); });
}

// A mask's huge values do not move it, as they would a mean.
double lower_quartile(Values sizes) {
    const auto is_ignored = [](double it) { return it == 0 || !std::isfinite(it); };
    sizes.erase(std::remove_if(sizes.begin(), sizes.end(), is_ignored), sizes.end());
    for (double& it : sizes) it = std::abs(it);
    std::nth_element(sizes.begin(), sizes.begin() + sizes.size() / 4, sizes.end());
    return sizes.empty() ? 0 : sizes[sizes.size() / 4];
}

Tolerance tolerance_of(DataType dtype) {
    const auto row = tolerances().find(dtype == DataType::COMPLEX64 ? DataType::FLOAT32 : dtype);
    return row == tolerances().end() ? tolerances().at(DataType::FLOAT64) : row->second;
}

Tolerance tolerance_of(const Entry& entry, const Tensors& call) {
    Tolerance result = tolerance_of(entry.dtype());
    const auto add = [&](DataType dtype) {
        const Tolerance other = tolerance_of(dtype);
        result.guard = std::max(result.guard, other.guard), result.floor = std::max(result.floor, other.floor);
        result.systematic = std::max(result.systematic, other.systematic);
    };
    for (const Tensor* it : call.inputs) add(it ? it->dtype() : DataType::FLOAT64);
    for (const Tensor* it : call.outputs) add(has_values(it) ? it->dtype() : DataType::FLOAT64);
    add(widened_from);
    result.floor = std::max(result.floor, entry.reliable_sizes[0]), result.largest = entry.reliable_sizes[1];
    if (entry.is_product && entry.dtype() == DataType::FLOAT32) add(DataType::FLOAT16);  // A device may use TF32.
    return result;
}

// Runs come in pairs of opposite signs, so that every tie falls the other way in one of them.
template <class T>
void nudge(T* values, int64_t count, double share, double of_zeros, std::mt19937_64& random) {
    std::uniform_real_distribution<double> step(-2 * share, 2 * share);
    for (int64_t i = 0; i < count; ++i) values[i] += step(random) * (values[i] == 0 ? of_zeros : values[i]);
}

// The CPU's results for a copy of the call. Those of an optimizer are its steps, which a parameter's size would hide.
struct Reference {
    std::vector<Values> results, starts;
    std::vector<std::pair<int64_t, DataType>> forms;

    static std::optional<Reference> of(const Entry& entry, const Arguments& call, Precision precision, int run = -1,
                                       double share = 0) {
        if (!(precision == Precision::kPrecise ? entry.precise : entry.working).kernel.IsValid()) return std::nullopt;
        Reference reference;
        try {
            CopiedCall copy(entry, call, {precision, false, true});
            std::mt19937_64 random(run / 2);
            for (const Tensor* input : copy.arguments.inputs) {
                if (run < 0 || !has_values(input) || !is_float(input->dtype()) || span_of(*input) != input->numel())
                    continue;
                const double of_zeros = entry.has_ties ? lower_quartile(sampled_values(*input, host())) + 1e-20 : 0;
                const int64_t count = input->numel() * (1 + is_complex(input->dtype()));
                const double sign = run % 2 ? -share : share;
                void* values = const_cast<void*>(input->data());
                if (phi::SizeOf(input->dtype()) * input->numel() == size_t(4 * count)) {
                    nudge(static_cast<float*>(values), count, sign, of_zeros, random);
                } else {
                    nudge(static_cast<double*>(values), count, sign, of_zeros, random);
                }
            }
            for (const Tensor* it : copy.arguments.outputs) {
                reference.starts.push_back(entry.is_optimizer && has_values(it) ? sampled_values(*it, host())
                                                                                : Values());
            }
            copy.run();
            for (size_t i = 0; i < call.outputs.size(); ++i) {
                const Tensor* output = copy.arguments.outputs[i];
                reference.results.push_back(has_values(output) ? sampled_values(*output, host()) : Values());
                reference.forms.emplace_back(output ? output->numel() : 0,
                                             output ? output->dtype() : DataType::UNDEFINED);
                reference.subtract_start(i, reference.results[i]);
            }
        } catch (const std::exception&) {  // It may refuse float64 in some argument, or a nudged value.
            return std::nullopt;
        }
        return reference;
    }

    void subtract_start(size_t output, Values& values) const {
        for (size_t i = 0; starts[output].size() == values.size() && i < values.size(); ++i)
            values[i] -= starts[output][i];
    }
};

// One output beside its reference. The terms behind each value are not known, so their size is first taken to be
// that of a typical value. Where that does not explain a difference, runs on nudged inputs show it.
class Comparison {
public:
    Comparison(size_t output, const Tensor& tensor, Values actual, const Reference& reference, Tolerance tolerance)
        : output(output),
          dtype_(tensor.dtype()),
          tolerance_(tolerance),
          actual_(std::move(actual)),
          expected_(reference.results[output]),
          starts_(reference.starts[output]),
          changes_(expected_.size()),
          typical_(lower_quartile(expected_)) {
        reference.subtract_start(output, actual_);
    }

    void add_nudged(const Values& nudged, double share) {
        // A flag that a nudge turns over is still decided by the real inputs, which the device compares exactly.
        if (nudged.size() != expected_.size() || dtype_ == DataType::BOOL) return;
        for (size_t i = 0; i < nudged.size(); ++i) {
            const double change = std::abs(nudged[i] - expected_[i]) / share;
            changes_[i] = std::isfinite(change) ? std::max(changes_[i], change) : INFINITY;
        }
    }

    std::optional<Fault> fault(bool& could_fail) const {
        const Tolerance own = tolerance_of(dtype_);
        const double typical = typical_ + lower_quartile(changes_);  // One value's change may be small by chance.
        size_t wrong = 0, first = 0;
        double drift = 0, total = 0, squares = 0;
        for (size_t i = 0; i < expected_.size(); ++i) {
            const double expected = expected_[i], actual = actual_[i];
            double allowed = tolerance_.guard * (std::abs(expected) + typical + changes_[i]) + tolerance_.floor;
            allowed += i < starts_.size() ? own.relative * std::abs(starts_[i]) : 0;
            if (!is_float(dtype_)) allowed = changes_[i] > 0 ? INFINITY : 0;
            const bool may_overflow = std::isinf(actual) && std::copysign(1, actual) * expected + allowed > own.largest;
            if (!(std::abs(expected) <= tolerance_.largest) || !std::isfinite(allowed) || may_overflow) continue;
            if (!(std::abs(actual - expected) <= allowed) && !wrong++) first = i;
            if (!wrong && std::abs(expected) > std::abs(expected_[first])) first = i;
            could_fail |= std::abs(expected) > allowed || !is_float(dtype_);
            // Rounding errors have no direction, so their weighted sum grows only as a random walk does.
            const double weight = allowed > 0 ? expected / allowed : 0;
            drift += weight ? weight * (actual - expected) / allowed : 0, total += std::abs(weight),
                squares += weight * weight;
        }
        const std::string name = formatted(starts_.empty() ? "output %zu" : "the step of output %zu", output);
        const std::pair example(expected_[first], actual_[first]);
        if (wrong && std::all_of(actual_.begin(), actual_.end(), [](double it) { return it == 0; })) {
            return Fault{"values", "returned zeros for " + name, example};
        }
        const std::string start = "returned wrong values for " + name;
        if (wrong) {
            const char* format = ": %zu of %zu sampled, such as %.6g where %.6g is right";
            return Fault{"values", start + formatted(format, wrong, expected_.size(), actual_[first], expected_[first]),
                         example};
        }
        if (std::abs(drift) > tolerance_.systematic / tolerance_.guard * total + 0.5 * std::sqrt(squares)) {
            const char* format = ": they are %.1f%% too %s on average";
            return Fault{"values",
                         start + formatted(format, 100 * std::abs(drift) / squares, drift > 0 ? "large" : "small"),
                         example};
        }
        return std::nullopt;
    }

    const size_t output;

private:
    const DataType dtype_;
    const Tolerance tolerance_;
    Values actual_;
    const Values &expected_, &starts_;
    Values changes_;
    const double typical_;
};

std::optional<Fault> compare(const Entry& entry, const Arguments& call, const Arguments& before, const Part* part,
                             const Reference* reference, bool& could_fail) {
    const Tolerance tolerance = tolerance_of(entry, call);
    std::vector<Comparison> comparisons;
    for (size_t i = 0; i < call.outputs.size(); ++i) {
        const bool is_left = std::count(entry.uncompared.begin(), entry.uncompared.end(), int(i));
        if (reference->results[i].empty() || is_left || (part && !part->is_complete[i])) continue;
        const Tensor& output = *call.outputs[i];
        if (!output.initialized())
            return Fault{"unallocated", formatted("returned an unallocated tensor for output %zu", i)};
        const Tensor actual = part ? part->gathered(output, part->whole_in_outputs[i], *call.context) : output;
        const auto [count, dtype] = reference->forms[i];
        if (actual.numel() != count) {
            return Fault{"shape", formatted("returned %ld values for output %zu, not %ld", actual.numel(), i, count)};
        }
        const DataType given = actual.dtype();
        if (given != dtype && given != before.outputs[i]->dtype() && !(is_float(given) && is_float(dtype))) {
            return Fault{"dtype", "returned " + phi::DataTypeToString(given) + formatted(" for output %zu", i)};
        }
        Values values = sampled_values(actual, *call.context);
        if (values.size() != reference->results[i].size())
            return Fault{"shape", formatted("gave output %zu strides", i)};
        comparisons.emplace_back(i, actual, std::move(values), *reference, tolerance);
    }
    for (int run = 0;; ++run) {
        std::optional<Fault> fault;
        for (const Comparison& it : comparisons) fault = fault ? fault : it.fault(could_fail);
        if (!fault || run == kMostNudgedRuns) return fault;
        const double share = kNudge * tolerance.guard;
        if (const auto nudged = Reference::of(entry, before, Precision::kWorking, run, share)) {
            for (Comparison& it : comparisons) it.add_nudged(nudged->results[it.output], share);
        }
    }
}

}  // namespace

std::map<DataType, Tolerance>& tolerances() {
    static auto& rows = *new std::map<DataType, Tolerance>;
    return rows;
}

int64_t size_of(const Tensors& call) {
    int64_t total = 0;
    for (const Tensor* it : call.inputs) total += it ? std::abs(product(it->meta().dims)) : 0;
    for (const Tensor* it : call.outputs) total += it ? std::abs(product(it->meta().dims)) : 0;
    return total;
}

Check::Check(const Entry& entry, const Arguments& call) : entry_(entry), call_(call) {
    const Context& context = *call.context;
    const bool compares_values = !entry.is_random && !entry.has_many_answers;
    int64_t size = size_of(call);
    for (const Tensor* it : call.inputs) size += has_values(it) ? std::max<int64_t>(span_of(*it) - it->numel(), 0) : 0;
    if (entry.writes_into_view && call.outputs[0]->has_allocation()) size += span_of(view_written_by(call));
    if (size > kMostValuesRunWhole && !(parts_ = parts_of(entry, call)).empty()) size = 0;
    for (const Part& part : parts_) size = std::max(size, part.size(call));
    if ((is_too_large_ = compares_values && size > entry.most_values)) return;

    for (const Tensor* it : call.outputs) outputs_.push_back(it ? *it : Tensor());
    for (const Part& part : parts_) before_.emplace_back(entry, call, Copying{Precision::kAsGiven, false, true, &part});
    if (compares_values && parts_.empty()) {
        const Arguments& copy = before_.emplace_back(entry, call, Copying{Precision::kAsGiven, false, true}).arguments;
        for (size_t i = 0; i < call.inputs.size(); ++i) {
            if (has_values(call.inputs[i])) backups_.emplace_back(*call.inputs[i], *copy.inputs[i]);
        }
        if (entry.writes_into_view && has_values(copy.outputs[0])) {
            // A faulty kernel may write anywhere in the tensor that the view is of.
            const Tensor whole = whole_holder(*call.outputs[0]);
            const Tensor kept = whole.numel() <= entry.most_values ? whole : view_written_by(call);
            backups_.emplace_back(kept, copy_to_host(kept, context));
        }
        return;
    }
    for (size_t i = 0; i < call.outputs.size(); ++i) {
        const int place = overwritten_input(call, i);
        const Tensor* input = place < 0 ? nullptr : call.inputs[place];
        if (has_values(input)) backups_.emplace_back(*input, copy_to_host(*input, context));
    }
    for (const Tensor* it : call.inputs) {
        if (!compares_values && has_values(it) && is_float(it->dtype()))
            had_finite_inputs_ &= is_finite(sampled_values(*it, context));
    }
}

std::optional<Fault> Check::judge() {
    if (is_too_large_) return std::nullopt;
    if (before_.empty()) {
        const Tensor* first = call_.outputs[0];
        const bool is_sound =
            !had_finite_inputs_ || !has_values(first) || is_finite(sampled_values(*first, *call_.context));
        return is_sound ? std::nullopt : std::optional(Fault{"values", "returned NaN or infinity for output 0"});
    }
    // A kernel without inputs, such as `full`, has shown all that it can.
    is_conclusive_ = std::none_of(call_.inputs.begin(), call_.inputs.end(), has_values);
    for (size_t i = 0; i < before_.size(); ++i) {
        const Part* part = parts_.empty() ? nullptr : &parts_[i];
        const Arguments& before = before_[i].arguments;
        std::optional<Reference> reference = Reference::of(entry_, before, Precision::kPrecise);
        if (!reference && !(reference = Reference::of(entry_, before, Precision::kWorking))) {
            has_reference_ = false, is_conclusive_ = true;  // Trying again soon would not help.
        } else if (auto fault = compare(entry_, call_, before, part, &*reference, is_conclusive_)) {
            return fault;
        }
    }
    return std::nullopt;
}

void Check::restore() const {
    for (const auto& [memory, copy] : backups_) overwrite(memory, copy, *call_.context);
    for (size_t i = 0; i < outputs_.size(); ++i) {
        if (call_.outputs[i]) *call_.outputs[i] = outputs_[i];
    }
}

}  // namespace nd::table
