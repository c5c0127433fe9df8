# A character-level GPT, small enough for a laptop.
trainer:
  init:
    seed: 1
    model:
      name: gpt2
      vocab_size: auto
      max_position_embeddings: 64
      hidden_size: 128
      num_hidden_layers: 4
      num_heads: 4
      filter_size: 512
      dropout_rate: 0
      attention_dropout_rate: 0
    optimizer:
      AdamW:
        weight_decay: 0.1
        betas: [0.9, 0.99]
    schedulers:
      - SequentialLR:
          schedulers:
            - LinearLR: {initial_learning_rate: 0, end_learning_rate: 3e-3, total_iters: 100}
            - CosineDecayLR: {initial_learning_rate: 3e-3, end_learning_rate: 1e-4, total_iters: 1900}
    precision:
      enabled: false
      max_gradient_norm: 1.0
    loop:
      max_steps: 2000
      eval_frequency: 1000
    checkpoint:
      steps: 1000
    logging:
      log_steps: 100
  fit:
    train_dataloader:
      data_dir: data/shakespeare
      batch_size: 12
    val_dataloader:
      batch_size: 64
