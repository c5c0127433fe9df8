# A two-layer Mistral on Python's own documentation. For your text: --set train_input.data_dir=SHARDS
trainer:
  init:
    seed: 1
    model:
      name: mistral
      vocab_size: auto
      max_position_embeddings: 64
      hidden_size: 64
      num_hidden_layers: 2
      num_heads: 4
      attention_module: multiquery_attention
      extra_attention_params: {num_kv_groups: 2}
      attention_sliding_window_length: 24
      filter_size: 176
      nonlinearity: swiglu
      norm_type: rmsnorm
      position_embedding_type: rotary
      rotary_dim: 16
      share_embedding_weights: false
      use_projection_bias_in_attention: false
      use_ffn_bias_in_attention: false
      use_ffn_bias: false
      dropout_rate: 0
      attention_dropout_rate: 0
    optimizer:
      AdamW:
        weight_decay: 0.1
    schedulers:
      - SequentialLR:
          schedulers:
            - LinearLR: {initial_learning_rate: 0, end_learning_rate: 6e-3, total_iters: 20}
            - CosineDecayLR: {initial_learning_rate: 6e-3, end_learning_rate: 6e-4, total_iters: 280}
    precision:
      enabled: false
      max_gradient_norm: 1.0
    loop:
      max_steps: 300
      eval_frequency: 100
    checkpoint:
      steps: 100
    logging:
      log_steps: 25
  fit:
    train_dataloader:
      data_dir: sample://text
      batch_size: 16
    val_dataloader:
      batch_size: 32
