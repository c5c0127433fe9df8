# GPT-2 xl. OpenAI's weights fit it: --checkpoint_path openai-community/gpt2-xl
trainer:
  init:
    seed: 1
    model:
      name: gpt2
      vocab_size: 50257
      max_position_embeddings: 1024
      hidden_size: 1600
      num_hidden_layers: 48
      num_heads: 25
      filter_size: 6400
      nonlinearity: gelu_new
      dropout_rate: 0.1
    optimizer:
      AdamW:
        weight_decay: 0.1
        betas: [0.9, 0.95]
        eps: 1e-8
    schedulers:
      - SequentialLR:
          schedulers:
            - LinearLR: {initial_learning_rate: 0, end_learning_rate: 2e-4, total_iters: 2000}
            - CosineDecayLR: {initial_learning_rate: 2e-4, end_learning_rate: 2e-5, total_iters: 98000}
    precision:
      enabled: true
      fp16_type: bfloat16
      max_gradient_norm: 1.0
    loop:
      max_steps: 100000
      eval_frequency: 1000
    checkpoint:
      steps: 1000
      max_checkpoints: 3
    logging:
      log_steps: 10
  fit:
    train_dataloader:
      data_dir: data/gpt2
      batch_size: 512
      max_sequence_length: 1024
    val_dataloader:
      batch_size: 4
      max_sequence_length: 1024
