# A small UNet finds digits among noise and bars. For your images: --set train_input.data_dir=SHARDS
trainer:
  init:
    seed: 1
    model:
      name: unet
      encoder_filters: [8, 16, 32]
      decoder_filters: [16, 8]
      norm_layer: group
      norm_kwargs:
        num_groups: 4
      loss: ssce
    optimizer:
      AdamW:
        weight_decay: 0.01
    schedulers:
      - SequentialLR:
          schedulers:
            - LinearLR: {initial_learning_rate: 0, end_learning_rate: 1e-2, total_iters: 10}
            - CosineDecayLR: {initial_learning_rate: 1e-2, end_learning_rate: 0, total_iters: 140}
    loop:
      max_steps: 150
      eval_frequency: 50
    checkpoint:
      steps: 50
    logging:
      log_steps: 25
  fit:
    train_dataloader:
      data_dir: sample://scenes
      batch_size: 8
      crop_size: [48, 48]
      normalize_data_method: zero_centered
    val_dataloader:
      batch_size: 8
