# BERT-base fine-tuning. Start from Google's weights with --checkpoint_path google-bert/bert-base-uncased
trainer:
  init:
    seed: 1
    model:
      name: bert/token_classifier
      vocab_size: 30522
      max_position_embeddings: 512
      hidden_size: 768
      num_hidden_layers: 12
      num_heads: 12
      filter_size: 3072
      pooler_nonlinearity: tanh
      layer_norm_epsilon: 1e-12
      dropout_rate: 0.1
      num_classes: auto
      encoder_output_dropout_rate: 0.1
    optimizer:
      AdamW:
        weight_decay: 0.01
    schedulers:
      - SequentialLR:
          schedulers:
            - LinearLR: {initial_learning_rate: 0, end_learning_rate: 5e-5, total_iters: 20}
            - LinearLR: {initial_learning_rate: 5e-5, end_learning_rate: 0, total_iters: 190}
    precision:
      enabled: false
      max_gradient_norm: 1.0
    loop:
      max_steps: 210
    checkpoint:
      steps: 50
      max_checkpoints: 1
    logging:
      log_steps: 10
  fit:
    train_dataloader:
      data_dir: data/wnut17
      batch_size: 16
      group_by_length: true
    val_dataloader:
      batch_size: 32
      group_by_length: true
