# The porting guide's network: ten narrow layers.
trainer:
  init:
    seed: 1
    model:
      name: fc_mnist
      depth: 10
      hidden_size: 50
      activation_fn: relu
    optimizer:
      AdamW:
        weight_decay: 0.01
    schedulers:
      - SequentialLR:
          schedulers:
            - LinearLR: {initial_learning_rate: 0, end_learning_rate: 2e-3, total_iters: 200}
            - CosineDecayLR: {initial_learning_rate: 2e-3, end_learning_rate: 0, total_iters: 9800}
    loop:
      max_steps: 10000
    checkpoint:
      steps: 2000
    logging:
      log_steps: 500
  fit:
    train_dataloader:
      data_dir: data/mnist
      download: true
      batch_size: 128
    val_dataloader:
      batch_size: 1000
