"""What is known of Paddle's kernels, by name. It is only data, and needs no Paddle.

A name that ends in `*` covers all that begin so.
"""

from typing import NamedTuple


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _with_gradients(text: str) -> frozenset[str]:
    return frozenset(name + suffix for name in text.split() for suffix in ("", "_grad"))


# These are neither checked nor supplied, for the reason that is their key.
LEFT_ALONE = {
    "it moves or shares memory, and computes nothing": _names(
        """memcpy* share_* shadow_* set coalesce_tensor check_memory_continue data feed fetch* depend nop npu_identity
        transfer_layout trans_layout_grad onednn_to_paddle_layout index_elementwise_* view_* as_strided* tensor_unfold*
        sync_calc_stream"""
    ),
    "its values are undefined": _names("empty empty_like"),
    "it talks to other ranks": _names(
        """all_gather all_reduce all_to_all barrier broadcast reduce reduce_scatter c_* global_gather* global_scatter*
        mp_allreduce_sum p_recv* p_send* partial_allgather partial_recv partial_send distributed_* dgc* sync_batch_norm
        margin_cross_entropy* class_center_sample"""
    ),
    "it reads or writes outside its tensors": _names(
        "assert check_numerics check_model_nan_inf accuracy_check print_kernel load* save* read_file decode_jpeg"
    ),
    "it packs its values in the device's own way": _names("weight_quantize weight_dequantize"),
    # They end the process on a processor without AVX-512.
    "the CPU's kernel is not safe to run": _names(
        "rms_norm fused_rms_norm_quant fused_bias_residual_layernorm self_dp_attention"
    ),
    "the CPU's kernel only raises": _names("cudnn_lstm* fused_softmax_mask_upper_triangle* batch_fc* rank_attention*"),
}

# These are supplied where they are missing, but are not worth a check.
READ_ONLY_SIZES = _names("shape shape64 numel is_empty full_int_array shape_broadcast")

# Their values cannot be compared. On the CPU for a device, they draw from the device's generator.
RANDOM = _names(
    """bernoulli binomial class_center_sample dirichlet dpsgd dropout dropout_nd exponential fused_dropout_add gaussian
    gaussian_inplace graph_khop_sampler graph_sample_neighbors gumbel_softmax multinomial nce poisson pyramid_hash
    randint
    randint_with_seed random randperm rnn rrelu seed shuffle_batch standard_gamma tdm_sampler top_p_sampling
    truncated_gaussian_random uniform uniform_inplace uniform_random_batch_size_like uniform_raw
    weighted_sample_neighbors"""
)
# Signs, pivots, an order, or the values after an overflow are free. As for random kernels, only a NaN is a fault.
MANY_ANSWERS = _names(
    """check_finite_and_unscale eig eigh eigvals svd qr lu lstsq fractional_max_pool2d fractional_max_pool3d
    graph_reindex assign_pos prune_gate_by_capacity random_routing limit_by_capacity"""
)
# Equal values, zeros among them, may be taken in any order.
TIES = _names(
    """argmax argmin argsort topk topk_v1 kthvalue mode median nanmedian cummax cummin max_pool2d_with_index
    max_pool3d_with_index roi_pool viterbi_decode"""
)
# A step is judged beside its own size, and starts from the master weight if that is the last output.
OPTIMIZERS = _names(
    """adadelta adagrad adam adamax adamw asgd decayed_adagrad fused_adam lamb lars_momentum merged_adam merged_momentum
    momentum nadam radam rmsprop rprop sgd"""
)
# A device may round their float32 operands to float16's bits, and the CPU needs long for a large one.
PRODUCTS = _with_gradients(
    """addmm baddbmm bilinear bmm conv2d conv2d_transpose conv3d conv3d_transpose deformable_conv depthwise_conv2d
    depthwise_conv2d_transpose einsum einsum_infer fc legacy_matmul linear_v2 matmul matmul_with_flatten matrix_power
    multi_dot mv cholesky cholesky_solve determinant inverse slogdet slogdet_v2 solve triangular_solve lu_solve
    svdvals eigvalsh matrix_rank matrix_rank_tol matrix_rank_atol_rtol"""
) | _names("matmul_double_grad matmul_triple_grad conv2d_double_grad conv3d_double_grad")

# These outputs differ on sound devices. cuDNN's running variance, for one, is unbiased and the CPU's is not.
UNCOMPARED = {
    "layer_norm": (1, 2),
    "group_norm": (1, 2),
    "instance_norm": (1, 2),
    "batch_norm": (2, 3, 4, 5),
    "batch_norm_infer": (2,),
    "einsum": tuple(range(1, 6)),
}
# The CPU cuts a score off at 64 below its row's best, so its results are right only between these sizes.
RELIABLE_SIZES = dict.fromkeys(
    _names("softmax log_softmax cross_entropy_with_softmax fused_softmax_mask"), (1e-26, 63.0)
)


class Saved(NamedTuple):
    """What a gradient kernel gets from its forward. The numbers index its inputs."""

    outputs: dict[int, int]  # These outputs of the forward are those inputs.
    like_x: int = 0  # This input has the shape of the forward's first.
    # With the rest, the CPU runs the forward again before its gradient, and so needs nothing that a device has saved.
    inputs: tuple[int | None, ...] = ()
    attributes: tuple[int, ...] = ()
    output_shapes: tuple[int | None, ...] = ()


# Each of these falls back together with its gradient.
SAVED = {
    "layer_norm": Saved({1: 3, 2: 4}, 0, (0, None, None), (0, 1), (0, 3, 4)),
    "group_norm": Saved({0: 3, 1: 4, 2: 5}, 0, (0, 1, 2), (0, 1, 2), (0, 4, 5)),
    "instance_norm": Saved({1: -3, 2: -2}, 0, (0, None, None), (0,), (0, -3, -2)),
    "batch_norm": Saved({3: 5, 4: 6}, 0, (0, 3, 4, None, None), (3, 0, 1, 2, 4, 5), (0, 3, 4, 3, 4, None)),
    "dropout": Saved({1: 0}, 1),
    "dropout_nd": Saved({1: 0}, 1),
    "rnn": Saved({3: 6}),
}

# If an output is not wanted, these gradient kernels crash, raise, or get another output wrong. So each output gets a
# scratch tensor like the input at this place, which is mostly its own.
_OWN_PLACES = tuple(range(64))
SCRATCH = {
    **dict.fromkeys(
        _names(
            """affine_channel_grad baddbmm_grad broadcast_tensors_grad cholesky_solve_grad cross_grad group_norm_grad
            layer_norm_grad multi_dot_grad prelu_grad rnn_grad send_ue_recv_grad send_uv_grad solve_grad
            triangular_solve_grad"""
        ),
        _OWN_PLACES,
    ),
    "batch_norm_grad": (0, 1, 1),
    "hsigmoid_loss_grad": (0, 1, 5),
}
# Without a scale at this place, the CPU's kernel gets the input's gradient wrong. So it is given ones.
NEEDED_SCALE = {"group_norm_grad": 1}
SCRATCH_FOR_EMPTY_INPUTS = {"matmul_grad": (0, 1), "atan2_grad": (0, 1)}
SCRATCH_ON_DEVICES = {
    "rms_norm_grad": (0, 3, 4),
    "fused_rms_norm_quant_grad": (0, 3, 4),
    "fused_rms_norm_ext_grad": (0, 1),
    "sync_batch_norm_grad": (0, 1, 1),
    "instance_norm_grad": (0, 1, 1),
    "grid_sample_grad": (0, 1),
    "deformable_conv_grad": (0, 1, 2, 3),
    "fused_gemm_epilogue_grad": (0, 1),
    "flash_attn_grad": (0, 1, 2),
}
# Paddle 3.3 gave the name to another kernel, whose inputs are x and the weight.
SCRATCH_BY_INPUT_COUNT = {("rms_norm_grad", 4): (0, 1)}

# Each says how a small part of a large call can stand for it.
CUTS = {
    "EVERY_AXIS": _with_gradients(
        """abs add add_raw cast clip cos divide divide_raw elementwise_pow elu erf exp gelu hardsigmoid hardswish
        leaky_relu log masked_fill maximum minimum mish multiply multiply_raw pow reciprocal relu relu6 rsqrt scale
        sigmoid silu sin softplus sqrt square subtract subtract_raw swish tanh transpose where"""
    )
    | _names(
        """assign grad_add equal not_equal greater_than greater_equal less_than less_equal logical_and logical_or
        logical_not isfinite isinf isnan full_like fill adam adamw momentum sgd"""
    ),
    "OTHER_AXES": _with_gradients("softmax log_softmax"),
    "BATCH": _with_gradients(
        """conv2d conv3d conv2d_transpose depthwise_conv2d pool2d pool3d pad3d nearest_interp bilinear_interp"""
    ),
    "PRODUCT": _names("matmul bmm"),
    "PRODUCT_GRADIENT": _names("matmul_grad bmm_grad"),
}
# A call, or its part, of more values in its inputs and outputs is too large to check.
MOST_VALUES, MOST_VALUES_OF_A_PRODUCT = 1 << 24, 1 << 22
# The doctor checks every call of up to this many values, and larger ones at growing intervals.
MOST_VALUES_ALWAYS_WATCHED = 1 << 18

# float32 would give these another meaning, or Paddle has no complex type to go with a half one.
NEVER_WIDENED = _names("nextafter cast contiguous strided_copy fft_* stft* eig eig_grad eigvals complex* as_complex")
# These outputs are float32 for an input of a half type too.
KEEPS_FLOAT32 = UNCOMPARED | {"accuracy": (0,), "histogram": (0,), "bincount": (0,), "einsum": ()}
# The CPU has these in a half type, but sums in that type, or ignores a master weight.
POOR_IN_HALF = _names(
    """sgd rprop sum sum_raw nansum mean mean_raw mean_all reduce_as add_grad subtract_grad multiply_grad maximum_grad
    minimum_grad expand_grad embedding_grad gather_grad index_select_grad"""
)

# For bool and the narrow integers, a wider integer gives exactly their result. Sums wrap alike once narrowed.
EXACT_FOR_BOOL = _names(
    """argmax argmin argsort broadcast_tensors channel_shuffle concat crop cummax cummin diag diag_embed diagonal expand
    expand_as eye fill_diagonal fill_diagonal_tensor flip gather gather_nd index_sample index_select kthvalue max
    max_raw
    maximum meshgrid min min_raw minimum amax amin mode nonzero pad pad3d repeat_interleave
    repeat_interleave_with_tensor_index roll split split_with_num stack take_along_axis tile topk transpose tril triu
    unbind unique unique_consecutive unstack add multiply"""
)
EXACT_FOR_INTEGERS = EXACT_FOR_BOOL | _names(
    """abs cumprod cumsum dot floor_divide fmax fmin kron masked_fill masked_select matmul prod remainder
    scatter scatter_nd_add searchsorted sign square subtract trace where"""
)

# Views need these on every device, and Paddle never sends them to the CPU.
FOR_VIEWS = "contiguous", "strided_copy", "fill"
# These differ from Paddle's declaration in a way that does no harm.
HARMLESS_SIGNATURES = {("npu", "fill")}
# These write outside their tensors, which no check can undo.
UNSAFE = {("custom_cpu", "strided_copy"): "is known to write outside its output"}
# Under these variables, a device keeps tensors in an order that a copy of their bytes would not tell.
PRIVATE_LAYOUTS = {"gcu": "PADDLE_ENABLE_TRANSPOSE_OPT", "sdaa": "HIGH_PERFORMANCE_CONV"}
