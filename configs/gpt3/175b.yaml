# The shape of the largest GPT-3, with dense attention.
trainer:
  init:
    seed: 1
    model:
      name: gpt3
      vocab_size: 50257
      max_position_embeddings: 2048
      hidden_size: 12288
      num_hidden_layers: 96
      num_heads: 96
      filter_size: 49152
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
            - LinearLR: {initial_learning_rate: 0, end_learning_rate: 6e-5, total_iters: 119}
            - CosineDecayLR: {initial_learning_rate: 6e-5, end_learning_rate: 6e-6, total_iters: 94881}
    precision:
      enabled: true
      fp16_type: bfloat16
      max_gradient_norm: 1.0
    loop:
      max_steps: 95000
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
      batch_size: 1536
      max_sequence_length: 2048
    val_dataloader:
      batch_size: 8
      max_sequence_length: 2048
