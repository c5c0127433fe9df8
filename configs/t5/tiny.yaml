# A two-layer T5 fills in spans of Python's own documentation. For your text: --set train_input.data_dir=SHARDS
trainer:
  init:
    seed: 1
    model:
      name: t5
      src_vocab_size: auto
      extra_ids: 32
      d_model: 64
      d_kv: 16
      d_ff: 256
      num_heads: 4
      encoder_num_hidden_layers: 2
      dropout_rate: 0.1
      mlm_loss_scaling: num_masked
    optimizer:
      AdamW:
        weight_decay: 0.01
    schedulers:
      - SequentialLR:
          schedulers:
            - LinearLR: {initial_learning_rate: 0, end_learning_rate: 1e-2, total_iters: 20}
            - LinearLR: {initial_learning_rate: 1e-2, end_learning_rate: 1e-3, total_iters: 180}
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
      batch_size: 16
    val_dataloader:
      batch_size: 32
