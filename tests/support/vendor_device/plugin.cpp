// A stand-in for a vendor's plug-in: the test device, with that vendor's kernels and custom ops, and their faults.
#include "attention.h"
#include "batch_norm.h"
#include "elementwise.h"
#include "norms.h"
#include "paddle/phi/core/kernel_registry.h"
#include "rms_norm.h"
#include "softmax.h"

#include "../device/runtime.cpp"

namespace {

using Dtypes = std::vector<DataType>;
constexpr DataType f32 = DataType::FLOAT32, f16 = DataType::FLOAT16, bf16 = DataType::BFLOAT16;

void in_a_static_graph(phi::KernelContext*) { PD_THROW("the stand-in runs in eager mode only"); }

// What PD_REGISTER_PLUGIN_KERNEL does, for a device whose name is not known until now.
template <class Function>
void add_kernel(const char* name, Function* function, const Dtypes& dtypes) {
    for (DataType dtype : dtypes) {
        phi::KernelRegistrar(
            phi::RegType::OUTER, name, vendor.c_str(), phi::DataLayout::ALL_LAYOUT, dtype,
            phi::KernelArgsParseFunctor<Function*>::Parse, [](const phi::KernelKey&, phi::Kernel*) {},
            in_a_static_graph, reinterpret_cast<void*>(function));
    }
}

void add_elementwise_kernels() {
    const bool has_bfloat16 = vendor == "npu" || vendor == "intel_hpu" || is_cuda_port;
    const Dtypes halves = has_bfloat16 ? Dtypes{f16, bf16} : Dtypes{f16};
    for (const Dtypes& dtypes : {Dtypes{f32}, halves}) {
        add_kernel("full", full, dtypes);
        add_kernel("cast", cast, dtypes);
        add_kernel("add", binary<plus>, dtypes);
        add_kernel("subtract", binary<minus>, dtypes);
        add_kernel("multiply", binary<times>, dtypes);
        add_kernel("add_grad", add_grad<1>, dtypes);
        add_kernel("subtract_grad", add_grad<-1>, dtypes);
        add_kernel("multiply_grad", multiply_grad, dtypes);
        add_kernel("where", where, dtypes);
        add_kernel("where_grad", where_grad, dtypes);
        add_kernel("contiguous", contiguous, dtypes);
        if (is_cuda_port) add_kernel("fmax", binary<larger_number>, dtypes);
    }
    add_kernel("full", full, {DataType::BOOL});
    add_kernel("contiguous", contiguous, {DataType::BOOL});
    if (!is_cuda_port) return;
    add_kernel("exp", exponential, halves);
    add_kernel("mean", row_mean, halves);
    add_kernel("tril", tril, halves);
}

void add_fused_kernels() {
    if (vendor == "npu") add_kernel(FUSED_RMS_NORM, fused_rms_norm, {f16});
    if (vendor == "gcu" || vendor == "intel_hpu" || is_cuda_port) {
        add_kernel(FUSED_RMS_NORM, fused_rms_norm, {f32, f16, bf16});
    }
    if (is_cuda_port) add_kernel(FUSED_RMS_NORM "_grad", fused_rms_norm_grad, {f32, f16, bf16});
    if (vendor != "intel_hpu") {
        add_kernel("batch_norm", batch_norm, {f32, f16});
        add_kernel("batch_norm_grad", batch_norm_grad, {f32, f16});
        add_kernel("layer_norm", layer_norm, {f32, f16});
        add_kernel("layer_norm_grad", layer_norm_grad, {f32, f16});
    }
    if (vendor == "npu" || vendor == "sdaa") add_kernel("group_norm", group_norm_of_a_float, {f32, f16});
    if (vendor == "acme" || is_cuda_port) add_kernel("group_norm", group_norm, {f32, f16});
    if (vendor == "acme" || vendor == "npu" || is_cuda_port) add_kernel("group_norm_grad", group_norm_grad, {f32, f16});
    if (vendor == "acme") add_kernel("rsqrt", rsqrt_five_percent_off, {f32});
    if (vendor == "metax_gpu") {
        add_kernel("fused_softmax_mask", fused_softmax_mask, {f32, f16});
        add_kernel("fused_softmax_mask_grad", softmax_grad, {f32, f16});
        // Only CUDA is known to have this one, and a CPU build cannot host a device of that name.
        add_kernel("fused_softmax_mask_upper_triangle", causal_softmax, {f32, f16, bf16});
    }
}

void add_attention() {
    using Builder = paddle::OpMetaInfoBuilder;
    using paddle::Grad;
    const std::string mask = paddle::Optional("mask");
    if (is_cuda_port || vendor == "mlu" || vendor == "sdaa") {
        const Dtypes dtypes = is_cuda_port ? Dtypes{f16, bf16} : Dtypes{vendor == "mlu" ? f16 : f32};
        add_kernel("flash_attn", flash_attn, dtypes);
        add_kernel("flash_attn_grad", flash_attn_grad, dtypes);
    } else if (vendor == "intel_hpu") {
        add_kernel("fused_dot_product_attention", fused_dot_product_attention, {f32, f16, bf16});
    } else if (vendor == "gcu") {
        Builder("fused_sdp_flash_attention_gcu", 0)
            .Inputs({"query", "key", "value", mask})
            .Outputs({"y"})
            .Attrs({"dropout: float", "causal: bool", "is_test: bool"})
            .SetKernelFn(PD_KERNEL(gcu_attention));
    } else if (vendor == "npu") {
        Builder("flash_attention_npu", 0)
            .Inputs({"query", "key", "value", paddle::Optional("seed"), mask})
            .Outputs({"y"})
            .Attrs({"dropout: float", "causal: bool", "return_softmax: bool", "is_test: bool", "is_triangle: bool"})
            .SetKernelFn(PD_KERNEL(npu_attention));
        Builder("flash_attention_npu", 1)
            .Inputs({"query", "key", "value", Grad("y"), mask, "y"})
            .Outputs({Grad("query"), Grad("key"), Grad("value")})
            .Attrs({"dropout: float", "causal: bool", "is_triangle: bool"})
            .SetKernelFn(PD_KERNEL(npu_attention_grad));
    }
}

// What PD_BUILD_OP and PD_BUILD_GRAD_OP expand to. Paddle sees these only once the library is loaded for its ops.
void add_custom_ops() {
    using Builder = paddle::OpMetaInfoBuilder;
    using paddle::Grad;
    if (vendor == "gcu") {
        Builder("rms_norm_gcu", 0)
            .Inputs({"x", "weight"})
            .Outputs({"y"})
            .Attrs({"epsilon: float"})
            .SetKernelFn(PD_KERNEL(custom_norm));
        Builder("fused_add_rms_norm_op", 0)
            .Inputs({"x", "residual", "weight"})
            .Outputs({"y", "total"})
            .Attrs({"epsilon: float"})
            .SetKernelFn(PD_KERNEL(custom_add_norm));
    } else if (vendor == "npu" || vendor == "mlu" || vendor == "sdaa") {
        const std::string name = vendor == "sdaa" ? "custom_fused_rms_norm" : "rms_norm_" + vendor;
        Builder(std::string(name), 0)
            .Inputs({"x", "weight"})
            .Outputs({"y", "inverse_rms"})
            .Attrs({"epsilon: float"})
            .SetKernelFn(PD_KERNEL(custom_norm));
        Builder(std::string(name), 1)
            .Inputs({"x", "weight", "inverse_rms", Grad("y")})
            .Outputs({Grad("x"), Grad("weight")})
            .Attrs({"epsilon: float"})
            .SetKernelFn(PD_KERNEL(custom_norm_grad));
    }
}

const bool registered = (add_elementwise_kernels(), add_fused_kernels(), add_attention(), add_custom_ops(), true);

}  // namespace

extern "C" const char* launched_kernels() { return launched.c_str(); }
