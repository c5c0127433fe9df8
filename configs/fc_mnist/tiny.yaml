# A small network on the 5,000 digits that ship with modelzoo.
trainer:
  init:
    seed: 1
    model:
      name: fc_mnist
      depth: 2
      hidden_size: 128
      activation_fn: relu
      dropout: 0.1
    optimizer:
      AdamW:
        weight_decay: 0.01
    schedulers:
      - SequentialLR:
          schedulers:
            - LinearLR: {initial_learning_rate: 0, end_learning_rate: 3e-3, total_iters: 20}
            - CosineDecayLR: {initial_learning_rate: 3e-3, end_learning_rate: 0, total_iters: 580}
    loop:
      max_steps: 600
    checkpoint:
      steps: 200
    logging:
      log_steps: 50
  fit:
    train_dataloader:
      data_dir: sample://digits
      batch_size: 100
      max_shift: 1
    val_dataloader:
      batch_size: 500
