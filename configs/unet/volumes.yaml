# A 3-D UNet for volumes, from crops of 128 cubed.
trainer:
  init:
    seed: 1
    model:
      name: unet
      encoder_filters: [32, 64, 128, 256]
      decoder_filters: [128, 64, 32]
      use_conv3d: true
      norm_layer: instance3d
      loss: ssce_dice
      input_channels: 1
      num_classes: 5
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
      data_dir: data/volumes
      batch_size: 2
      crop_size: [128, 128, 128]
      normalize_data_method: standard_score
      num_workers: 4
    val_dataloader:
      batch_size: 1
      crop_size: [128, 128, 128]
