"""The keys of the Cerebras Model Zoo, releases 1.7.1 to 2.10.0, so that one which we lack is not called a typo.

The lists include keys that some model here supports: they are consulted only for a key that has been refused.
"""

from collections.abc import Collection

_DECODER = """vocab_size max_position_embeddings hidden_size num_hidden_layers num_heads filter_size nonlinearity
    layer_norm_epsilon norm_type use_rms_norm dropout_rate attention_dropout_rate embedding_dropout_rate
    residual_dropout_rate position_embedding_type use_position_embedding num_relative_attention_buckets
    share_embedding_weights attention_type attention_softmax_fp32 use_projection_bias_in_attention
    use_ffn_bias_in_attention use_ffn_bias use_bias_in_output fixed_sparse_attention initializer_range
    embedding_initializer initializer output_layer_initializer ffn_initializer ffn_output_layer_initializer loss_scaling
    loss_weight embeddings_scale output_logits_scale scale_qk_dot_by_d mup_base_hidden_size mup_base_filter_size
    output_logits_alpha attention_logits_alpha scale_output_logits_by_d compute_eval_metrics
    rotary_dim rope_theta pos_scaling_type pos_scaling_factor pos_scaling_extra_args constant_pos_embedding
    attention_module extra_attention_params attention_inner_dim attention_sliding_window_length
    sliding_window_every_other_decoder_layer sliding_window_every_other_decoder_layer_pattern attention_sink_tokens
    use_sink_token attention_chunk_size attention_vertical_column_spacing attention_vertical_column_width
    attention_qk_norm_layer attention_logit_softcapping final_logit_softcapping embedding_layer_norm norm_first_sandwich
    use_untied_layer_norm num_extra_input_vocab_tokens moe memory_tokens rel_distance_mode cross_attention_layers
    fold_rope_consts use_experimental_flex_api
    start_token stop_sequences max_tokens loop_dim temperature top_k top_p"""
_ENCODER = """encoder_nonlinearity mlm_nonlinearity pooler_nonlinearity disable_nsp mlm_loss_weight label_smoothing
    use_ffn_bias_in_mlm use_output_bias_in_mlm pad_token_id mask_padding_in_positional_embed num_labels problem_type
    task_dropout num_classes encoder_output_dropout_rate include_padding_in_loss label_vocab_file"""
_ENCODER_DECODER = """src_vocab_size tgt_vocab_size extra_ids d_model d_kv d_ff encoder_num_hidden_layers
    decoder_num_hidden_layers decoder_nonlinearity use_t5_layer_norm use_pre_encoder_decoder_layer_norm
    relative_attention_num_buckets src_max_position_embeddings tgt_max_position_embeddings relu_dropout_rate
    use_dropout_outside_residual_path use_pre_encoder_decoder_dropout share_encoder_decoder_embedding
    use_transformer_initialization initializer_factor mlm_loss_scaling lm_loss_weight mup_base_d_model mup_base_d_ff
    mup_base_d_kv embeddings_alpha encoder_attention_logits_alpha decoder_attention_logits_alpha
    scale_encoder_qk_dot_by_d scale_decoder_qk_dot_by_d"""
_VISION = """depth hidden_sizes activation_fn dropout use_bias to_float16 disable_softmax input_size encoder_filters
    decoder_filters convs_per_block norm_layer norm_kwargs enable_bias downscale_method downscale_first_conv
    downscale_encoder_blocks downscale_bottleneck skip_connect residual_blocks initial_conv_filters input_channels
    use_conv3d bias_initializer loss ignore_background_class eval_metrics eval_ignore_classes"""
_PRECISION = "mixed_precision fp16_type use_bfloat16"

_DATA = """data_processor data_dir batch_size micro_batch_size shuffle shuffle_seed shuffle_buffer num_workers
    prefetch_factor persistent_workers drop_last drop_last_batch buckets split to_float16 use_fake_data
    max_sequence_length mixture data_subset num_samples sort_files pad_last use_vsl data_transforms repeat
    vocab_file do_lower max_predictions_per_seq masked_lm_prob mask_whole_word whole_word_masking gather_mlm_labels
    dynamic_mlm_scale input_pad_id attn_mask_pad_id segment_pad_id labels_pad_id disable_nsp is_training label_vocab_file
    src_data_dir tgt_data_dir src_vocab_file tgt_vocab_file src_max_sequence_length tgt_max_sequence_length extra_ids
    pack_sequences num_documents_to_concatenate dynamic_loss_weight oov_token sos_token eos_token pad_token
    image_shape num_classes augment_data normalize_data_method use_fast_dataloader class_id train_test_split echo_type
    aggregate_cartilage"""

_OPTIMIZER = """optimizer_type learning_rate adjust_learning_rate grad_accum_steps max_gradient_norm max_gradient_value
    loss_scaling_factor initial_loss_scale steps_per_increase min_loss_scale max_loss_scale log_summaries
    momentum dampening weight_decay nesterov maximize alpha eps centered rho lr_decay initial_accumulator_value betas
    beta1 amsgrad correct_bias momentum_decay lambd t0 etas step_sizes adam clip_threshold decay_rate scale_parameter
    relative_step warmup_init"""

_SCHEDULE = """learning_rate initial_learning_rate end_learning_rate val total_iters power cycle decay_rate staircase
    step_exponent scale warmup_steps learning_rates values milestones boundaries step_size gamma coefficient T_max t_max
    T_0 t_0 T_mult t_mult eta_min base_lr max_lr step_size_up step_size_down mode scale_mode total_steps pct_start
    final_div_factor three_phase anneal_strategy schedulers last_epoch"""

_RUNCONFIG = """model_dir seed mode target_device compile_only validate_only compile_dir cs_ip num_csx multireplica
    execution_strategy max_steps num_steps num_epochs steps_per_epoch eval_steps eval_frequency log_steps logging
    check_loss_values checkpoint_steps save_initial_checkpoint autoload_last_checkpoint disable_strict_checkpoint_loading
    checkpoint_path load_checkpoint_states max_checkpoints precision_opt_level sync_batchnorm config"""

KEYS = {
    "model": f"{_DECODER} {_ENCODER} {_ENCODER_DECODER} {_VISION} {_PRECISION}".split(),
    "train_input": _DATA.split(),
    "optimizer": _OPTIMIZER.split(),
    "schedule": _SCHEDULE.split(),
    "runconfig": _RUNCONFIG.split(),
}
_OWNERS = {
    "model": "this model",
    "train_input": "this loader",
    "optimizer": "this optimizer",
    "schedule": "this schedule",
}

# The names that different models have for one setting.
_SYNONYMS = (
    ("hidden_size", "d_model"),
    ("filter_size", "d_ff"),
    ("num_hidden_layers", "encoder_num_hidden_layers", "depth"),
    ("dropout_rate", "dropout", "residual_dropout_rate"),
    ("nonlinearity", "encoder_nonlinearity", "activation_fn"),
    ("vocab_size", "src_vocab_size"),
    ("max_position_embeddings", "src_max_position_embeddings"),
    ("num_relative_attention_buckets", "relative_attention_num_buckets"),
    ("num_labels", "num_classes"),
    ("max_sequence_length", "src_max_sequence_length"),
    ("data_dir", "src_data_dir"),
    ("drop_last", "drop_last_batch"),
)

LEAVE_OUT = "To run without its effect, leave it out."


def unsupported(key: str, section: str, supported: Collection[str]) -> str | None:
    """What to say of a key that the vendor has in this kind of section, and `supported` lacks. None for any other."""
    if key not in KEYS.get(section, ()):
        return None
    refusal = f"this Cerebras Model Zoo key is not supported by {_OWNERS.get(section, 'modelzoo')}"
    for names in _SYNONYMS:
        if key in names and (ours := next((name for name in names if name in supported), None)):
            return f"{refusal}, whose key for that is '{ours}'."
    return f"{refusal}. {LEAVE_OUT}"


def home_of(key: str) -> str | None:
    """The section that has this key, for one that was written in another."""
    return next(
        (section for section in ("runconfig", "optimizer", "model", "train_input") if key in KEYS[section]), None
    )


def unsupported_schedule(name: str) -> str | None:
    """The vendor has schedules for the weight decay, named as `LinearWD` is."""
    if not name.endswith("WD"):
        return None
    return f"{name} schedules the weight decay, which is not supported. For a constant decay, leave it out."
