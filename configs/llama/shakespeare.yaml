# A character-level Llama, with the size and the batches of nanoGPT's recipe for a CPU.
trainer:
  init:
    seed: 1
    model:
      name: llama
      vocab_size: auto
      max_position_embeddings: 64
      hidden_size: 128
      num_hidden_layers: 4
      num_heads: 4
      filter_size: 344
      nonlinearity: swiglu
      norm_type: rmsnorm
      position_embedding_type: rotary
      rotary_dim: 32
      share_embedding_weights: false
      use_projection_bias_in_attention: false
      use_ffn_bias_in_attention: false
      use_ffn_bias: false
      dropout_rate: 0
      attention_dropout_rate: 0
      initializer_range: 0.04
    optimizer:
      AdamW:
        weight_decay: 0.1
        betas: [0.8, 0.99]
    schedulers:
      - SequentialLR:
          schedulers:
            - LinearLR: {initial_learning_rate: 0, end_learning_rate: 3e-3, total_iters: 30}
            - ConstantLR: {learning_rate: 3e-3, total_iters: 250}
            - LinearLR: {initial_learning_rate: 3e-3, end_learning_rate: 0, total_iters: 420}
    precision:
      enabled: false
      max_gradient_norm: 1.0
    loop:
      max_steps: 700
      eval_frequency: 350
    checkpoint:
      steps: 350
    logging:
      log_steps: 50
  fit:
    train_dataloader:
      data_dir: data/shakespeare
      batch_size: 12
    val_dataloader:
      batch_size: 64
