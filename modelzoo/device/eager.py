"""The CPU and the GPU, which run a step as ordinary PyTorch."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from modelzoo.console import log
from modelzoo.device.base import Device, DeviceOptions, Step
from modelzoo.errors import InputError


class Eager(Device):
    def train(self, step: Step, inputs: tuple[Any, ...], loss_scale: Tensor | None = None, last: bool = True) -> Tensor:
        with self._autocast():
            loss = step(self.model, *self.feed(inputs))
        (loss if loss_scale is None else loss * loss_scale).backward()
        return loss.detach()

    def infer(self, step: Step, inputs: tuple[Any, ...]) -> Any:
        with torch.no_grad(), self._autocast():
            return step(self.model, *self.feed(inputs))

    def _autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.host.type, getattr(torch, self.half)) if self.half else nullcontext()

    def _use_half(self, wanted: str, available: tuple[str, ...]) -> None:
        self.half = wanted if wanted in available else available[0]
        if self.half != wanted:
            log.info("The %s has no %s, so mixed precision uses %s.", self.name, wanted, self.half)


class CPU(Eager):
    name = "CPU"

    def __init__(self, options: DeviceOptions) -> None:
        if options.half and has_fast_bfloat16():
            self._use_half(options.half, ("bfloat16",))
        elif options.half:
            log.info("This CPU has no fast 16-bit arithmetic, so mixed precision runs in float32.")


def has_fast_bfloat16() -> bool:
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


class GPU(Eager):
    name = "GPU"
    asynchronous = True

    def __init__(self, options: DeviceOptions) -> None:
        if not torch.cuda.is_available():
            reason = "finds no CUDA device" if torch.backends.cuda.is_built() else "was built without CUDA"
            raise InputError(f"The run asks for a GPU, but torch {reason}. Run on CPU or CSX instead.")
        self.host = torch.device("cuda", torch.cuda.current_device())
        if options.half:
            has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
            self._use_half(options.half, ("bfloat16", "float16") if has_bfloat16 else ("float16",))

    def random_state(self) -> Tensor:
        return torch.cuda.get_rng_state(self.host)

    def set_random_state(self, state: Tensor) -> None:
        torch.cuda.set_rng_state(state, self.host)
