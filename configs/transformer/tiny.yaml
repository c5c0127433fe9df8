# A two-layer Transformer. The sample has no translations, so it fills in spans as T5 does.
trainer:
  init:
    seed: 1
    model:
      name: transformer
      src_vocab_size: auto
      extra_ids: 32
      d_model: 64
      d_kv: 16
      d_ff: 256
      num_heads: 4
      encoder_num_hidden_layers: 2
      dropout_rate: 0.1
      mlm_loss_scaling: num_masked
      norm_type: layernorm
      position_embedding_type: fixed
      use_pre_encoder_decoder_layer_norm: false
      use_transformer_initialization: true
      use_ffn_bias: true
      use_dropout_outside_residual_path: false
      relu_dropout_rate: 0
    optimizer:
      AdamW:
        weight_decay: 0.01
    schedulers:
      - SequentialLR:
          schedulers:
            - LinearLR: {initial_learning_rate: 0, end_learning_rate: 3e-3, total_iters: 20}
            - LinearLR: {initial_learning_rate: 3e-3, end_learning_rate: 3e-4, total_iters: 180}
    precision:
      enabled: false
      max_gradient_norm: 1.0
    loop:
      max_steps: 200
      eval_frequency: 100
    checkpoint:
      steps: 100
    logging:
      log_steps: 20
  fit:
    train_dataloader:
      data_dir: sample://text
      batch_size: 16
    val_dataloader:
      batch_size: 32
