# T5-3b pre-training. Google's weights fit it: --checkpoint_path google-t5/t5-3b
trainer:
  init:
    seed: 1
    model:
      name: t5
      src_vocab_size: 32128
      d_model: 1024
      d_kv: 128
      d_ff: 16384
      num_heads: 32
      encoder_num_hidden_layers: 24
      layer_norm_epsilon: 1e-6
      dropout_rate: 0.1
      mlm_loss_scaling: num_masked
    optimizer:
      Adafactor: {}
    schedulers:
      - InverseSquareRootDecayLR: {warmup_steps: 10000}
    precision:
      enabled: true
      fp16_type: bfloat16
      max_gradient_norm: 1.0
    loop:
      max_steps: 524288
      eval_frequency: 10000
      eval_steps: 100
    checkpoint:
      steps: 10000
      max_checkpoints: 3
    logging:
      log_steps: 100
  fit:
    train_dataloader:
      data_dir: data/t5
      batch_size: 128
      src_max_sequence_length: 512
      tgt_max_sequence_length: 114
      num_workers: 4
    val_dataloader:
      batch_size: 32
      src_max_sequence_length: 512
      tgt_max_sequence_length: 114
