// Paddle's batch norm kernel, with each vendor's habits.
#pragma once

#include <cstdlib>

#include "values.h"

namespace {

bool is_last(const std::string& format) { return format == "NHWC" && vendor != "gcu"; }

class Channels {
   public:
    Channels(const Dense& x, const std::string& format)
        : size(is_last(format) ? width_of(x) : x.dims()[1]),
          count(x.numel() / size),
          inner_(is_last(format) ? 1 : count / x.dims()[0]) {}

    // Calls visit(element, its channel).
    template <class Visit>
    void each(Visit visit) const {
        for (int64_t i = 0, channel = 0; i < size * count; channel = (channel + 1) % size) {
            for (const int64_t end = i + inner_; i < end; ++i) visit(i, channel);
        }
    }

    const int64_t size, count;

   private:
    const int64_t inner_;
};

bool uses_running_statistics(bool is_test, bool use_global_stats, bool trainable_statistics) {
    return vendor == "gcu" ? is_test : use_global_stats || (is_test && !trainable_statistics);
}

Values inverse_spreads(Values variance, float epsilon) {
    for (double& value : variance) value = 1 / std::sqrt(value + epsilon);
    return variance;
}

Values blend(Values old, const Values& batch, double momentum, double correction) {
    for (size_t i = 0; i < old.size(); ++i) old[i] = old[i] * momentum + batch[i] * correction * (1 - momentum);
    return old;
}

void batch_norm(const Context& context, const Dense& x, const Dense& running_mean, const Dense& running_variance,
                const Optional& scale, const Optional& shift, bool is_test, float momentum, float epsilon,
                const std::string& format, bool use_global_stats, bool trainable_statistics, Dense* y, Dense* new_mean,
                Dense* new_variance, Dense* saved_mean, Dense* saved_inverse, Dense* reserve) {
    launched += "batch_norm ";
    const DataType wide = DataType::FLOAT32;
    for (const Dense* vector : {&running_mean, &running_variance, scale.get_ptr(), shift.get_ptr()}) {
        PD_CHECK(vector && vector->dtype() == wide, "a parameter or a statistic is absent, or has another dtype");
    }
    PD_CHECK(!(vendor == "npu" && format == "NHWC" && std::getenv("FLAGS_npu_storage_format")), "NHWC is unsupported");
    PD_CHECK(vendor != "sdaa" || x.dims().size() <= 4, "x must have rank 2 to 4");
    check_aligned(x);
    const Channels channels(x, format);
    PD_CHECK(channels.size == running_mean.numel(), "the statistics do not fit the channels");
    const bool is_global = uses_running_statistics(is_test, use_global_stats, trainable_statistics);
    Values values = read(x), mean = read(running_mean), variance = read(running_variance);
    if (!is_global && channels.count == 1) return write(context, values, x.dtype(), y);
    if (!is_global) {
        mean = variance = Values(channels.size);
        channels.each([&](int64_t i, int64_t c) { mean[c] += values[i] / channels.count; });
        channels.each([&](int64_t i, int64_t c) { variance[c] += std::pow(values[i] - mean[c], 2) / channels.count; });
        const double correction = is_cuda_port ? channels.count / (channels.count - 1.0) : 1;  // as cuDNN
        write(context, blend(read(running_mean), mean, momentum, 1), wide, new_mean);
        write(context, blend(read(running_variance), variance, momentum, correction), wide, new_variance);
    }
    const Values weight = read(*scale), bias = read(*shift), inverse = inverse_spreads(variance, epsilon);
    channels.each([&](int64_t i, int64_t c) { values[i] = (values[i] - mean[c]) * inverse[c] * weight[c] + bias[c]; });
    write(context, values, x.dtype(), y);
    write(context, mean, wide, saved_mean);
    write(context, inverse, wide, saved_inverse);
    // cuDNN often asks for a reserve space of no bytes. The other vendors leave it unallocated.
    if (reserve && is_cuda_port) write(context, {}, DataType::UINT8, &reserve->Resize({0}));
}

void batch_norm_grad(const Context& context, const Dense& x, const Optional& scale, const Optional&, const Optional&,
                     const Optional&, const Dense& saved_mean, const Dense& saved_inverse, const Optional& reserve,
                     const Dense& grad, float, float epsilon, const std::string& format, bool is_test,
                     bool use_global_stats, bool trainable_statistics, Dense* dx, Dense* dscale, Dense* dshift) {
    launched += "batch_norm_grad ";
    PD_CHECK(!dscale == !dshift, "the weight and the bias must both train, or neither");
    PD_CHECK(vendor != "sdaa" || dx, "the tensor to allocate is nullptr");
    PD_CHECK(vendor != "gcu", "Unimplemented: the backward is only registered");
    PD_CHECK(vendor != "npu" || dx || format != "NHWC", "the buffer for dx has the wrong shape");
    const Channels channels(x, format);
    const bool is_global = uses_running_statistics(is_test, use_global_stats, trainable_statistics);
    PD_CHECK(!is_cuda_port || is_global || reserve, "the reserve space is read through a null pointer");
    const Values mean = read(saved_mean), weight = read(*scale);
    const bool takes_it_for_a_variance = is_cuda_port && !dx && !is_global;
    const Values saved = read(saved_inverse);
    const Values inverse = takes_it_for_a_variance ? inverse_spreads(saved, epsilon) : saved;
    Values n = read(x), g = read(grad), dweight(channels.size), dbias(channels.size);
    channels.each([&](int64_t i, int64_t c) {
        n[i] = (n[i] - mean[c]) * inverse[c];
        dweight[c] += g[i] * n[i];
        dbias[c] += g[i];
    });
    const double share = is_global ? 0 : 1.0 / channels.count;
    channels.each([&](int64_t i, int64_t c) {
        g[i] = weight[c] * inverse[c] * (g[i] - (dbias[c] + n[i] * dweight[c]) * share);
    });
    write(context, g, x.dtype(), dx);
    write(context, dweight, DataType::FLOAT32, dscale);
    write(context, dbias, DataType::FLOAT32, dshift);
}

}  // namespace
