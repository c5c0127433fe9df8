# The original Transformer, big, for translation.
trainer:
  init:
    seed: 1
    model:
      name: transformer
      src_vocab_size: 37000
      d_model: 1024
      d_kv: 64
      d_ff: 4096
      num_heads: 16
      encoder_num_hidden_layers: 6
      norm_type: layernorm
      position_embedding_type: fixed
      use_pre_encoder_decoder_layer_norm: false
      use_transformer_initialization: true
      use_ffn_bias: true
      use_dropout_outside_residual_path: false
      relu_dropout_rate: 0
      dropout_rate: 0.3
      label_smoothing: 0.1
      mlm_loss_scaling: num_masked
    optimizer:
      Adam:
        betas: [0.9, 0.98]
        eps: 1e-9
    schedulers:
      - SequentialLR:
          schedulers:
            - LinearLR: {initial_learning_rate: 0, end_learning_rate: 5e-4, total_iters: 4000}
            - CosineDecayLR: {initial_learning_rate: 5e-4, end_learning_rate: 1e-4, total_iters: 296000}
    precision:
      enabled: true
      fp16_type: bfloat16
      max_gradient_norm: 1.0
    loop:
      max_steps: 300000
      eval_frequency: 5000
    checkpoint:
      steps: 5000
      max_checkpoints: 3
    logging:
      log_steps: 100
  fit:
    train_dataloader:
      data_dir: data/translation
      batch_size: 1024
      src_max_sequence_length: 256
      tgt_max_sequence_length: 256
      num_workers: 4
    val_dataloader:
      batch_size: 64
      src_max_sequence_length: 256
      tgt_max_sequence_length: 256
