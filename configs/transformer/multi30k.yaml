# A small Transformer that learns to translate image captions on a laptop.
trainer:
  init:
    seed: 1
    model:
      name: transformer
      src_vocab_size: auto
      d_model: 128
      d_kv: 32
      d_ff: 512
      num_heads: 4
      encoder_num_hidden_layers: 3
      norm_type: layernorm
      position_embedding_type: fixed
      use_pre_encoder_decoder_layer_norm: true
      use_transformer_initialization: true
      use_ffn_bias: true
      use_dropout_outside_residual_path: false
      relu_dropout_rate: 0
      dropout_rate: 0.1
      label_smoothing: 0.1
      mlm_loss_scaling: num_masked
    optimizer:
      AdamW:
        weight_decay: 0.01
        betas: [0.9, 0.98]
    schedulers:
      - SequentialLR:
          schedulers:
            - LinearLR: {initial_learning_rate: 0, end_learning_rate: 4e-3, total_iters: 100}
            - LinearLR: {initial_learning_rate: 4e-3, end_learning_rate: 0, total_iters: 1100}
    precision:
      enabled: false
      max_gradient_norm: 1.0
    loop:
      max_steps: 1200
      eval_frequency: 400
    checkpoint:
      steps: 400
      max_checkpoints: 1
    logging:
      log_steps: 100
  fit:
    train_dataloader:
      data_dir: data/multi30k
      batch_size: 64
      group_by_length: true
    val_dataloader:
      batch_size: 128
      group_by_length: true
