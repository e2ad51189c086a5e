"""The optimising passes of the new IR in Paddle 3.0 to 3.3, which a Config cannot list as it does the old IR's."""

# These are in the order in which they run. A name that a release lacks does no harm.
FUSING = tuple(
    """delete_quant_dequant_linear_op_pass delete_weight_dequant_linear_op_pass depthwise_conv_onednn_pass
    squeeze_transpose_onednn_fuse_pass conv2d_bn_onednn_fuse_pass conv2d_bias_bn_onednn_fuse_pass conv2d_bias_fuse_pass
    conv2d_transpose_bn_fuse_pass conv2d_transpose_bias_bn_fuse_pass conv2d_transpose_bias_fuse_pass
    conv3d_bias_fuse_pass conv_elementwise_add_onednn_fuse_pass conv_activation_mkldnn_fuse_pass
    conv_concat_activation_mkldnn_fuse_pass matmul_scale_fuse_pass scale_matmul_fuse_pass
    reshape_transpose_matmul_fuse_pass matmul_transpose_reshape_fuse_pass matmul_add_act_fuse_pass
    matmul_reshape_add_fuse_pass fc_onednn_enable_pass matmul_elementwise_add_fuse_pass matmul_activation_fuse_pass
    fc_activation_fuse_pass self_attention_fuse_pass batch_norm_act_fuse_pass softplus_activation_fuse_pass
    shuffle_channel_detect_pass elementwise_act_onednn_fuse_pass operator_scale_onednn_fuse_pass
    operator_unsqueeze_onednn_fuse_pass operator_reshape_onednn_fuse_pass cpu_bfloat16_placement_pass
    cpu_bfloat16_pass cpu_bfloat16_type_placement_pass cpu_special_ops_bf16_pass
    cpu_bf16_quantize_squash_pass""".split()  # noqa: SIM905
)
# These run on every device, whatever else a Config says.
GENERAL = (
    "auto_layout_pass",
    "transfer_layout_pass",
    "common_subexpression_elimination_pass",
    "constant_folding_pass",
    "inplace_pass",
)
# These give oneDNN every op that no other pass has fused, in either IR.
PLACING = "onednn_placement_pass", "mkldnn_placement_pass"
# A predictor does not work without these.
NEEDED = (
    "add_shadow_output_after_dead_parameter_pass",
    "params_sync_among_devices_pass",
    "dead_code_elimination_pass",
    "replace_fetch_with_shadow_output_pass",
    "remove_shadow_feed_pass",
    "is_test_pass",
)

# If a fault's text has the key, these are tried first. That only saves time.
SUSPECTS = {"ConvertPirAttribute2RuntimeAttribute": ("nearest_interp", "bilinear_interp")}
