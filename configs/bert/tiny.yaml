# A two-layer BERT on Python's own documentation. For your text: --set train_input.data_dir=SHARDS
trainer:
  init:
    seed: 1
    model:
      name: bert
      vocab_size: auto
      max_position_embeddings: auto
      hidden_size: 64
      num_hidden_layers: 2
      num_heads: 4
      filter_size: 256
      encoder_nonlinearity: gelu_new
      pooler_nonlinearity: tanh
      dropout_rate: 0.1
    optimizer:
      AdamW:
        weight_decay: 0.01
    schedulers:
      - SequentialLR:
          schedulers:
            - LinearLR: {initial_learning_rate: 0, end_learning_rate: 3e-3, total_iters: 20}
            - LinearLR: {initial_learning_rate: 3e-3, end_learning_rate: 3e-4, total_iters: 180}
    precision:
      enabled: false
      max_gradient_norm: 1.0
    loop:
      max_steps: 200
      eval_frequency: 100
    checkpoint:
      steps: 100
    logging:
      log_steps: 20
  fit:
    train_dataloader:
      data_dir: sample://text
      batch_size: 32
      dynamic_mlm_scale: true
    val_dataloader:
      batch_size: 64
      dynamic_mlm_scale: true
