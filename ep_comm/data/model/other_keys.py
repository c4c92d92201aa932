"""The keys of config.json that leave the experts' arithmetic alone. A key that isn't here stops a load."""

import re

LATENT = ("moe_latent_size", "routed_expert_hidden_size")
"""The width that the experts work at, in any family."""
ELSEWHERE_IN = {
    "bailing": ("linear_silu", "use_linear_silu", "gate_lower_bound"),
    "cohere": ("layer_switch", "order_of_interleaved_layers", "transformer_block_type", "use_parallel_block"),
    "ernie": (
        *("moe_gate_act", "moe_group", "moe_group_experts", "moe_norm_gate_logits", "multi_token_pred_lambda"),
        *("sinkhorn_2gate", "sinkhorn_temp", "weight_share_add_bias"),
    ),
    "glm5": ("gate_lower_bound",),
    "hy": ("gating_type",),
    "inkling": ("gate_activation",),
    "laguna": ("gating", "gating_types"),
}
"""By how a family's name starts: keys of its attention, router or heads, which another might use for its experts."""


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Words within a key.
_ROUTED = _words("expert experts moe routed swiglu situ")
_FEED_FORWARD = _words("mlp ffn ff feedforward forward glu geglu")
_PARTS = _words("act activation gate gated gating up down proj weight weights")
_FUNCTIONS = _words("silu swish gelu relu")
_TRAINING = _words("dropout pdrop loss initializer")
_OTHER_PARTS = _words("attention attn mla swa mamba ssm kda gdn gdp indexer vision visual vit image video audio")
_OTHER_TOPICS = _words("""
    rope rotary yarn mrope nope head heads qk kv qkv sliding window position positions positional vocab tokenizer
    embed embedding embeddings emb lm logit logits conv index mtp nextn draft dspark cache lora hc mhc ngram engram
""")
_TOOLS = _words("""
    axolotl bigdl deepspeed eagle heretic liger llamafactory mergekit modelopt nemo optimum peft speculators trl unsloth
""")

# Whole keys.
# The caller routes, and scales the sum.
_ROUTING = _words("""
    candidate_topk_blocks capacity_factor expert_capacity input_jitter_noise moe_capacity moe_jitter_eps
    moe_random_routing_dropped_token moe_renormalize moe_router_activation moe_router_activation_func
    moe_router_bias_space moe_router_dtype moe_router_enable_expert_bias moe_router_logit_softcapping
    moe_router_scaling_factor moe_router_score_func moe_router_topk moe_router_topk_scaling_factor moe_top_k
    moe_topk norm_after_topk norm_topk_prob num_shared_topk_slots renormalize route_norm route_scale router_bias
    router_dtype router_enable_expert_bias router_fp32 router_hidden_size router_in_fp32 router_jitter_noise
    router_n_groups router_scale router_scaling_factor router_score_division_eps router_score_func
    router_score_function router_score_normalization router_type score_func score_function scoring_func top_k
    top_k_experts topk topk_group topk_method use_grouped_topk use_moe_router_bias use_routing_bias
""")
# Shared experts and dense layers.
_BESIDE = _words("""
    cla_share_factor dense_intermediate_size dense_list dense_mlp_idx first_dense_intermediate_size
    first_k_dense_replace intermediate_size_shared_experts moe_dense_intermediate_size moe_num_shared_experts
    moe_shared_expert_gate moe_shared_expert_intermediate_size moe_shared_expert_overlap n_dense_layers_before_moe
    n_shared_experts num_dense_blocks num_dense_layers num_shared_expert num_shared_experts
    override_shared_hidden_dim prefix_dense_intermediate_size share_expert_dim share_expert_dims
    share_expert_swiglu_limit_list share_q_dim shared_expert_combination_strategy shared_expert_gate
    shared_expert_intermediate_size shared_expert_sink shared_experts_intermediate_size shared_experts_size
    shared_intermediate_size shared_moe_mode swiglu_limits_shared use_shared_expert use_shared_expert_sigmoid
""")
# Sizes, which the tensors confirm; which layers have experts; and what comes before or after them.
_AROUND = _words("""
    apply_routed_scaling_factor_on_output chunk_size_feed_forward dspark_n_routed_experts dspark_num_experts_per_tok
    enable_moe_block enable_moe_fp32_combine expert_dtype expert_ffn_hidden_size expert_hidden_dim
    expert_layer_offset expert_layer_period expert_selection_fn experts_implementation experts_per_token ffn_config
    ffn_hidden_size ffn_hidden_size_list ffn_out_scale first_layer_ffn_out_scale interleave_moe_layer_step
    intermediate_size intermediate_size_mlp is_moe is_moe_layer latent_moe_use_norm layernorm_mlp_alpha
    layernorm_mlp_beta load_presharded_mlp load_presharded_moe max_n_routed_experts mlp_alpha_factor mlp_beta_factor
    mlp_bias mlp_intermediate_size mlp_layer_types mlp_only_intermediate_size mlp_only_layers moe_drop_tokens
    moe_every_n_layer moe_gate moe_gate_bias moe_intermediate_size moe_k moe_layer_end_index moe_layer_freq
    moe_layer_interval moe_layer_list moe_layer_num_skipped moe_layer_offset moe_layer_start_index moe_layers
    moe_layers_enum moe_multimodal_dispatch_use_allgather moe_norm_min moe_normalize_expert_weights moe_num_experts
    moe_routed_scaling_factor moe_shortcut_post_norm moe_use_aux_free moe_use_hard_gate moe_use_norm_before_up_proj
    mova_num_experts mova_num_experts_per_tok mtp_mlp_layer_types n_routed_experts norm_expert_weight
    num_expert_group num_expert_groups num_experts num_experts_per_tok num_experts_per_token num_local_experts
    num_moe_layers original_intermediate_size pyramid_num_routed residual_moe rms_norm_eps_moe_gate
    routed_scaling_factor skip_expert_mode uniform_expert_assignment use_double_wide_mlp use_expert_bias
    use_mixed_mlp_moe use_moe zaya_mlp_expansion zaya_mlp_expansion_list zero_expert_num zero_expert_type
""")
# The rest of the model, generation and bookkeeping.
_ELSEWHERE = _words("""
    activation_func_fp8_input_store adapter_in_dim adapter_merge_size adapter_out_dim add_bias_linear
    anyres_pooling_size architectures att_impl_type auto_map bad_words_ids begin_suppress_tokens beta_fast beta_slow
    bias bias_activation_fusion block_size block_type candidate_block_size candidate_source_layer_id cca cca_time0
    cca_time1 chain_hidden_post_norm checkpoint_compress_ratios checkpoint_format chunk_size clamp_temp class_num
    compress_rate_csa compress_rate_hca compress_rates compress_ratios compression_config context_len d_model d_rel
    decoder_sparse_step dfly_num_hidden_layers dim_model_base disable_quant_module diversity_penalty do_sample
    dsa_config dtype early_stopping enable_ihc encoder_only ep_size every_n_layers_global expand
    exponential_decay_length_penalty extrapolation_factor final_norm_pre_affine finetuning_task first_layers_types
    floor_scale for_llm_compressor fp32_residual_connection freq_allocation fused_add_norm gated_delta_net
    gated_norm_rank gradient_checkpointing group_limited_greedy group_norm_size hidden_size
    hidden_size_per_layer_input hybrid_block_size hybrid_layer_pattern hybrid_layers_types_block
    hybrid_override_pattern id2label im_end_id im_end_token im_newline_id im_patch_id im_start_id im_start_token
    im_token init_method initial_context_length is_causal is_decoder is_encoder_decoder is_heterogeneous label2id
    language_model_only language_only last_layers_types layer_group_size layer_norm_eps layer_norm_epsilon
    layer_scale layer_types layernorm_epsilon layernorm_gating_weight layernorm_num_groups layernorm_type
    layers_block_type learnable_sink learnable_sink_init length_penalty lerope linear_layer_ids linear_lower_bound
    linear_num_layers linear_sigmoid_gate_scale llama_4_scaling load_balance_coeff local_layer_ids log_scaling_alpha
    log_scaling_n_floor loop_config loop_gate_rank loop_num_passes mask_init_id max_length max_model_len
    max_new_tokens max_seq_len max_sequence_length merge_gate_up min_length modality_param_id model_max_length
    model_type multi_gate mup_enabled n_group n_groups n_hash_layers n_layers name_or_path need_fp32_gate
    norm_affine norm_dtype norm_eps norm_epsilon norm_softmax norm_type norm_zero_centered_gamma normalization
    normalization_function num_beam_groups num_beams num_blocks num_channels num_hash_layers num_hidden_layers
    num_hybrid_layers_block num_labels num_layers num_limited_groups num_media_embeds num_query_groups
    num_query_groups_list num_return_sequences num_target_layers num_values num_values_per_tok o_bias o_groups
    oe_neighbor_num oe_split_num output_gate_type output_hidden_states output_multiplier output_multiplier_scale
    output_norm_gain_center_type output_scores output_soft_cap_temp pad_id param_sink_number param_sink_scalar
    param_sink_with_value params_dtype patch_size pixel_hidden_size ple_layer_ids pool_type postnorm
    pre_norm_pre_affine prefix pretraining_tp problem_type projector_bias projector_hidden_size q_bias quantization
    quantization_config query_key_norm rel_extent rel_l2_clip_threshold remove_invalid_values repetition_penalty
    rescale_prenorm_residual residual_dtype residual_gate_temperature residual_in_fp32 residual_multiplier
    return_dict return_dict_in_generate rms_norm_eps rounter_params_dtype sandwich_norm scale_depth
    scale_residual_merge scaling_factor sconv_kernel_size seed seq_aux seq_length sink skip_cls_token softmax_scale
    softmax_type sparse_config spatial_merge_size suppress_tokens target_hidden_size task_specific_params
    temperature text_config text_end_id text_start_id tidar tidar_block_size tidar_markov_rank tie_encoder_decoder
    time_step_floor time_step_limit time_step_max time_step_min tokens_per_block top_p torch_dtype torchscript
    transformers_version typical_p understand_projector_stride use_associative_scan use_bfloat16 use_bias use_cla
    use_dsa use_fp32_for_output use_gate_bias use_gemma_norm use_global_scale use_grouped_mm use_hybrid_layers
    use_interleaved_frame_timestamp use_mambapy use_over_encoding use_residual_gate use_return_dict use_rmsnorm
    use_sconv use_value_norm_no_gamma v_channels wide_residual_learned_retention wide_residual_num_streams
    wide_residual_retention_max_forget xdrope_section zaya_high_prec zaya_layer_types zaya_layers zaya_use_eda
    zaya_use_mod zero_centered
""")
# What trainers, converters and servers leave behind.
_OF_A_RUN = _words("""
    auto_mapping base_model_ep_plan base_model_name_or_path base_model_pp_plan base_model_tp_plan bf16 bos_token
    chat_template device_map distributed_config eos_token ep_plan fp16 fp32 frequency_penalty generation_config
    gradient_checkpointing_kwargs keys_to_ignore_at_inference license low_cpu_mem_usage max_seq_length max_tokens
    min_new_tokens min_p model_name moe_backend moe_grouped_gemm moe_implementation n_ctx num_lookahead_tokens
    output_attentions pad_token padding_side penalty_alpha presence_penalty processor_config seqlen tp_plan tp_size
    transformers.js_config trust_remote_code use_grouped_gemm use_kernels
""")
_KNOWN = _ROUTING | _BESIDE | _AROUND | _ELSEWHERE | _OF_A_RUN


def names_routed_experts(key: str) -> bool:
    return not _ROUTED.isdisjoint(key.lower().split("_"))


def may_name_a_part(key: str) -> bool:
    """Whether it could be about something inside an expert."""
    return not (_ROUTED | _FEED_FORWARD | _PARTS | _FUNCTIONS).isdisjoint(key.lower().split("_"))


def leaves_experts_alone(key: str) -> bool:
    """By the list, or because it names another part of the model and no feed-forward layer."""
    words = set(key.lower().split("_"))
    if key in _KNOWN or key.startswith("_") or words & _TRAINING or re.search(r"token_ids?$", key):
        return True
    if words & (_ROUTED | _FEED_FORWARD):
        return False
    return bool(words & _OTHER_PARTS or (words & (_OTHER_TOPICS | _TOOLS) and not words & _PARTS))
