# The shape of Llama 2 7B.
trainer:
  init:
    seed: 1
    model:
      name: llama
      vocab_size: 32000
      max_position_embeddings: 4096
      hidden_size: 4096
      num_hidden_layers: 32
      num_heads: 32
      filter_size: 11008
      nonlinearity: swiglu
      norm_type: rmsnorm
      position_embedding_type: rotary
      rotary_dim: 128
      share_embedding_weights: false
      use_projection_bias_in_attention: false
      use_ffn_bias_in_attention: false
      use_ffn_bias: false
      dropout_rate: 0
      attention_dropout_rate: 0
    optimizer:
      AdamW:
        weight_decay: 0.1
        betas: [0.9, 0.95]
        eps: 1e-8
    schedulers:
      - SequentialLR:
          schedulers:
            - LinearLR: {initial_learning_rate: 0, end_learning_rate: 3e-4, total_iters: 2000}
            - CosineDecayLR: {initial_learning_rate: 3e-4, end_learning_rate: 3e-5, total_iters: 98000}
    precision:
      enabled: true
      fp16_type: bfloat16
      max_gradient_norm: 1.0
    loop:
      max_steps: 100000
      eval_frequency: 1000
    checkpoint:
      steps: 1000
      max_checkpoints: 3
    logging:
      log_steps: 10
  fit:
    train_dataloader:
      data_dir: data/llama
      batch_size: 1024
    val_dataloader:
      batch_size: 4
