"""Reference models on one run harness, for CPUs, GPUs and an emulated wafer-scale accelerator."""

__version__ = "0.1.0"
