# Your params. The model and data sections may hold any keys that your code reads.
trainer:
  init:
    seed: 1
    model:
      hidden_size: 64
    optimizer:
      AdamW:
        lr: 0.01
    loop:
      max_steps: 200
    logging:
      log_steps: 50
  fit:
    train_dataloader:
      num_points: 4096
      batch_size: 64
    val_dataloader:
      num_points: 1024
      batch_size: 256
