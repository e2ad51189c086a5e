"""The kernels of Paddle 3.3 that we wrap or add and the sweep does not call, by the reason why not."""

UNCALLED = {
    "only programs of the old IR use it": """
        *_raw strided_slice_raw_grad *_with_xshape *_infer legacy_* flatten2* assign_value cross_entropy cross_entropy2
        cross_entropy_grad* full_batch_size_like uniform_random_batch_size_like grad_add lookup_table*
        matmul_with_flatten*
        lrn* negative range reverse seed soft_relu* shuffle_channel* topk_v1* tril_triu* randint_with_seed dropout_nd*
        """,
    "a plug-in has Paddle's own, which only shares memory": "flatten flatten_grad reshape reshape_*grad",
    "eager Paddle composes this gradient from other kernels": """
        abs_double_grad add_double_grad add_triple_grad batch_norm_double_grad leaky_relu_double_grad log_double_grad
        matmul_double_grad matmul_triple_grad multiply_double_grad multiply_triple_grad pool2d_double_grad
        relu_double_grad
        subtract_double_grad tanh_triple_grad
        """,
    "on a plug-in device, the public function takes other kernels or refuses": """
        arange range_tensor full_with_tensor eig eig_grad fft_c2c_grad linear_v2* lstsq nansum* random random_grad rint*
        sequence_mask slogdet_v2* std* stft* trunc_divide var var_grad variance
        """,
    "only the predictor's passes make it": "fc fused_elem* fused_embedding_fc_lstm fusion_* attention_lstm",
    "it needs tensors with levels of detail, or a parameter server's data": """
        add_position_encoding* beam_search chunk_eval crf_decoding ctc_align cvm* edit_distance fused_seqpool_cvm* gru
        gru_*
        hash im2sequence* lod_reset* lstm lstm_grad match_matrix_tensor* nce* partial_* pyramid_hash* row_conv*
        sequence_conv* sequence_expand* sequence_pool* sequence_softmax* shuffle_batch* tdm_* auc
        """,
    "no call has been written for this op of detection or of graphs": """
        anchor_generator bipartite_match box_clip collect_fpn_proposals correlation distribute_fpn_proposals
        generate_proposals matrix_nms multiclass_nms* yolo_* graph_* weighted_sample_neighbors random_routing warprnnt*
        """,
    "no call has been written for this op of quantisation": """
        dequantize_* fake_* quantize_linear quantize_linear_deprecated_train moving_average_abs_max_scale
        straight_through_estimator_grad
        """,
    "no call has been written for this optimizer or schedule": """
        average_accumulates decayed_adagrad dpsgd ftrl fused_adam lars_momentum pow2_decay_with_linear_warmup
        sparse_momentum
        update_loss_scaling
        """,
}
