# The classic five-level UNet, for images of 256 x 256.
trainer:
  init:
    seed: 1
    model:
      name: unet
      encoder_filters: [64, 128, 256, 512, 1024]
      decoder_filters: [512, 256, 128, 64]
      norm_layer: batchnorm2d
      loss: ssce
      input_channels: 3
      num_classes: 2
    optimizer:
      AdamW:
        weight_decay: 0.01
    schedulers:
      - SequentialLR:
          schedulers:
            - LinearLR: {initial_learning_rate: 0, end_learning_rate: 1e-3, total_iters: 500}
            - CosineDecayLR: {initial_learning_rate: 1e-3, end_learning_rate: 0, total_iters: 19500}
    precision:
      enabled: true
      fp16_type: bfloat16
      max_gradient_norm: 1.0
    loop:
      max_steps: 20000
      eval_frequency: 1000
    checkpoint:
      steps: 1000
      max_checkpoints: 3
    logging:
      log_steps: 50
  fit:
    train_dataloader:
      data_dir: data/images
      batch_size: 32
      crop_size: [256, 256]
      normalize_data_method: zero_centered
      num_workers: 4
    val_dataloader:
      batch_size: 1
