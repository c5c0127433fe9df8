"""The PyTorch building blocks: layers, optimizers, schedulers, metrics and summaries."""
