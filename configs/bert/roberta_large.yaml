# RoBERTa-large: no sentence pairs, so preprocess with --mlm_only.
trainer:
  init:
    seed: 1
    model:
      name: bert
      vocab_size: 50265
      max_position_embeddings: 512
      hidden_size: 1024
      num_hidden_layers: 24
      num_heads: 16
      filter_size: 4096
      disable_nsp: true
      pad_token_id: 1
      mask_padding_in_positional_embed: true
    optimizer:
      AdamW:
        weight_decay: 0.01
        betas: [0.9, 0.98]
    schedulers:
      - SequentialLR:
          schedulers:
            - LinearLR: {initial_learning_rate: 0, end_learning_rate: 4e-4, total_iters: 24000}
            - LinearLR: {initial_learning_rate: 4e-4, end_learning_rate: 0, total_iters: 476000}
    precision:
      enabled: true
      fp16_type: bfloat16
      max_gradient_norm: 1.0
    loop:
      max_steps: 500000
      eval_frequency: 10000
      eval_steps: 100
    checkpoint:
      steps: 10000
      max_checkpoints: 3
    logging:
      log_steps: 100
  fit:
    train_dataloader:
      data_dir: data/roberta
      batch_size: 8000
      max_sequence_length: 512
      dynamic_mlm_scale: true
      num_workers: 4
    val_dataloader:
      batch_size: 256
      max_sequence_length: 512
      dynamic_mlm_scale: true
