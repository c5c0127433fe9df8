"""The CPU and the GPU, which run a step as ordinary PyTorch."""

import os
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from modelzoo.console import log
from modelzoo.device.base import Device, DeviceOptions, Step
from modelzoo.errors import InputError, RunError


class Eager(Device):
    options: DeviceOptions

    def start(self, optimizer: Optimizer | None) -> None:
        if self.options.torch_compile and optimizer is not None:
            self.model.compile()

    def train(self, step: Step, inputs: tuple[Any, ...], loss_scale: Tensor | None = None, last: bool = True) -> Tensor:
        with self._autocast():
            loss = self._forward(step, self.feed(inputs))
        scaled = loss if loss_scale is None else loss * loss_scale
        # torch averages the ranks' gradients, but each loss is already weighted for their sum.
        (scaled if self.ranks.size == 1 else scaled * self.ranks.size).backward()
        return loss.detach()

    def infer(self, step: Step, inputs: tuple[Any, ...]) -> Any:
        with torch.no_grad(), self._autocast():
            return self._forward(step, self.feed(inputs))

    def _forward(self, step: Step, inputs: tuple[Any, ...]) -> Any:
        return step(self.model, *inputs)

    def _autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.host.type, getattr(torch, self.half)) if self.half else nullcontext()

    def _use_half(self, wanted: str, available: tuple[str, ...]) -> None:
        self.half = wanted if wanted in available else available[0]
        if self.half != wanted:
            log.info("The %s has no %s, so mixed precision uses %s.", self.name, wanted, self.half)

    def explain(self, error: RuntimeError) -> RunError | None:
        if not isinstance(error, torch.OutOfMemoryError) and "DefaultCPUAllocator: can't allocate" not in str(error):
            return None
        return RunError(f"The {self.name} ran out of memory. Set train_input.micro_batch_size, which keeps the result.")

    def random_state(self) -> Tensor | None:
        return torch.cuda.get_rng_state(self.host) if self.host.type == "cuda" else None

    def set_random_state(self, state: Tensor) -> None:
        if self.host.type == "cuda":
            torch.cuda.set_rng_state(state, self.host)


class CPU(Eager):
    name = "CPU"

    def __init__(self, options: DeviceOptions) -> None:
        self.options = options
        if options.half and has_fast_bfloat16():
            self._use_half(options.half, ("bfloat16",))
        elif options.half:
            log.info(
                "This CPU has no fast 16-bit arithmetic, so mixed precision runs in float32. CSX emulates 16 bits."
            )

    def idle_options(self) -> tuple[str, ...]:
        return (*super().idle_options(), "allow_tf32")


def has_fast_bfloat16() -> bool:
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


class GPU(Eager):
    name = "GPU"
    asynchronous = True

    def __init__(self, options: DeviceOptions) -> None:
        if not torch.cuda.is_available():
            reason = "finds no CUDA device" if torch.backends.cuda.is_built() else "was built without CUDA"
            raise InputError(f"The run asks for a GPU, but torch {reason}. Run on CPU or CSX instead.")
        index, found = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())), torch.cuda.device_count()
        if index >= found:
            raise InputError(f"This node has {found} GPUs, and more ranks than that. Lower --nproc_per_node.")
        self.options, self.host = options, torch.device("cuda", index)
        torch.cuda.set_device(self.host)
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = options.allow_tf32
        if options.half:
            has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
            self._use_half(options.half, ("bfloat16", "float16") if has_bfloat16 else ("float16",))
