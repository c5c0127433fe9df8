# A two-layer BERT learns to find code in sentences from Python's documentation.
# It can also start from a run of bert's tiny params: --checkpoint_path DIR --load_checkpoint_states model
trainer:
  init:
    seed: 1
    model:
      name: bert/token_classifier
      vocab_size: auto
      max_position_embeddings: auto
      hidden_size: 64
      num_hidden_layers: 2
      num_heads: 4
      filter_size: 256
      encoder_nonlinearity: gelu_new
      pooler_nonlinearity: tanh
      dropout_rate: 0.1
      num_classes: auto
    optimizer:
      AdamW:
        weight_decay: 0.01
    schedulers:
      - SequentialLR:
          schedulers:
            - LinearLR: {initial_learning_rate: 0, end_learning_rate: 2e-3, total_iters: 20}
            - LinearLR: {initial_learning_rate: 2e-3, end_learning_rate: 0, total_iters: 180}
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
    val_dataloader:
      batch_size: 64
