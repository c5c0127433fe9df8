# The whole of MNIST. data_dir holds its four IDX files, bare or in torchvision's MNIST/raw.
trainer:
  init:
    seed: 1
    model:
      name: fc_mnist
      depth: 2
      hidden_size: 512
      activation_fn: relu
      dropout: 0.1
    optimizer:
      AdamW:
        weight_decay: 0.01
    schedulers:
      - SequentialLR:
          schedulers:
            - LinearLR: {initial_learning_rate: 0, end_learning_rate: 2e-3, total_iters: 100}
            - CosineDecayLR: {initial_learning_rate: 2e-3, end_learning_rate: 0, total_iters: 2900}
    loop:
      max_steps: 3000
      eval_frequency: 1000
    checkpoint:
      steps: 1000
    logging:
      log_steps: 250
  fit:
    train_dataloader:
      data_dir: data/mnist
      download: true
      batch_size: 200
      max_shift: 1
    val_dataloader:
      batch_size: 1000
