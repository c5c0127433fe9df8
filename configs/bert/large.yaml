# BERT-large pre-training on rows of 128 tokens.
trainer:
  init:
    seed: 1
    model:
      name: bert
      vocab_size: 30522
      max_position_embeddings: 512
      hidden_size: 1024
      num_hidden_layers: 24
      num_heads: 16
      filter_size: 4096
      pooler_nonlinearity: tanh
      layer_norm_epsilon: 1e-12
      dropout_rate: 0.1
    optimizer:
      AdamW:
        weight_decay: 0.01
    schedulers:
      - SequentialLR:
          schedulers:
            - LinearLR: {initial_learning_rate: 0, end_learning_rate: 1e-4, total_iters: 10000}
            - LinearLR: {initial_learning_rate: 1e-4, end_learning_rate: 0, total_iters: 990000}
    precision:
      enabled: true
      fp16_type: bfloat16
      max_gradient_norm: 1.0
    loop:
      max_steps: 1000000
      eval_frequency: 10000
      eval_steps: 100
    checkpoint:
      steps: 10000
      max_checkpoints: 3
    logging:
      log_steps: 100
  fit:
    train_dataloader:
      data_dir: data/bert
      batch_size: 256
      max_sequence_length: 128
      dynamic_mlm_scale: true
      num_workers: 4
    val_dataloader:
      batch_size: 256
      max_sequence_length: 128
      dynamic_mlm_scale: true
