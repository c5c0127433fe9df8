# Runs offline, on the sample digits. For all of MNIST: --set train_input.data_dir=FOLDER
train_input:
  data_dir: sample://digits
  batch_size: 100
  shuffle: true
model:
  hidden_sizes: [256, 128]
  dropout: 0.1
optimizer:
  learning_rate: 0.001
runconfig:
  seed: 1
  max_steps: 3000
  log_steps: 500
  checkpoint_steps: 1000
