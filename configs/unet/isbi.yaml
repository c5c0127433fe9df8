# Membranes in electron micrographs, from random crops, on a laptop.
trainer:
  init:
    seed: 1
    model:
      name: unet
      encoder_filters: [16, 32, 64, 128]
      decoder_filters: [64, 32, 16]
      norm_layer: batchnorm2d
      loss: bce
    optimizer:
      AdamW:
        weight_decay: 0.01
    schedulers:
      - SequentialLR:
          schedulers:
            - LinearLR: {initial_learning_rate: 0, end_learning_rate: 3e-3, total_iters: 20}
            - CosineDecayLR: {initial_learning_rate: 3e-3, end_learning_rate: 0, total_iters: 380}
    loop:
      max_steps: 400
      eval_frequency: 200
    checkpoint:
      steps: 200
    logging:
      log_steps: 25
  fit:
    train_dataloader:
      data_dir: data/isbi
      batch_size: 8
      crop_size: [128, 128]
      normalize_data_method: zero_centered
    val_dataloader:
      batch_size: 2
