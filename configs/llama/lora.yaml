# LoRA on a laptop. The architecture comes with the weights: --checkpoint_path HuggingFaceTB/SmolLM2-135M-Instruct
trainer:
  init:
    seed: 1
    model:
      name: llama
      position_embedding_type: rotary
      dropout_rate: 0
      attention_dropout_rate: 0
      lora_params:
        r: 8
        alpha: 16
        target_modules: [q_proj, k_proj, v_proj, o_proj]
    optimizer:
      AdamW:
        weight_decay: 0
    schedulers:
      - SequentialLR:
          schedulers:
            - LinearLR: {initial_learning_rate: 0, end_learning_rate: 2e-3, total_iters: 10}
            - LinearLR: {initial_learning_rate: 2e-3, end_learning_rate: 0, total_iters: 90}
    precision:
      enabled: false
      max_gradient_norm: 1.0
    loop:
      max_steps: 100
      eval_frequency: 50
    checkpoint:
      steps: 50
    logging:
      log_steps: 10
  fit:
    train_dataloader:
      data_dir: data/chats
      batch_size: 4
      micro_batch_size: 2
    val_dataloader:
      batch_size: 2
