# The shape, batch and length of Cerebras-GPT 111M, under muP.
trainer:
  init:
    seed: 1
    model:
      name: gpt3
      vocab_size: 50257
      max_position_embeddings: 2048
      hidden_size: 768
      num_hidden_layers: 10
      num_heads: 12
      filter_size: 3072
      dropout_rate: 0
      attention_dropout_rate: 0
      mup_base_hidden_size: 256
      mup_base_filter_size: 1024
      embeddings_scale: 10
      initializer_range: 0.08
    optimizer:
      AdamW:
        weight_decay: 0.1
        betas: [0.9, 0.95]
        eps: 1e-8
    schedulers:
      - SequentialLR:
          schedulers:
            - LinearLR: {initial_learning_rate: 0, end_learning_rate: 6e-3, total_iters: 1526}
            - CosineDecayLR: {initial_learning_rate: 6e-3, end_learning_rate: 6e-4, total_iters: 7511}
    precision:
      enabled: true
      fp16_type: bfloat16
      max_gradient_norm: 1.0
    loop:
      max_steps: 9037
      eval_frequency: 1000
      eval_steps: 100
    checkpoint:
      steps: 1000
      max_checkpoints: 3
    logging:
      log_steps: 10
  fit:
    train_dataloader:
      data_dir: data/gpt3
      batch_size: 120
      max_sequence_length: 2048
    val_dataloader:
      batch_size: 8
      max_sequence_length: 2048
