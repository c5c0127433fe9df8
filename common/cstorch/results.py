"""What a traced function returns on CSX: tensors whose values only a closure may read."""

import sys
from typing import Any

import torch
from torch import Tensor

from modelzoo.common.cstorch.session import current_backend
from modelzoo.device.emulator.findings import Finding
from modelzoo.device.emulator.graph import Source
from modelzoo.device.emulator.tracing.frames import lines_above, source_among

_READS = (
    "item",
    "tolist",
    "numpy",
    "__array__",
    "__bool__",
    "__float__",
    "__int__",
    "__index__",
    "__format__",
    "__repr__",
)


class OnDevice(Tensor):
    """On the hardware the host has no value for it. Here it has, so a read that would fail there is made a finding."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        backend = current_backend()
        if getattr(func, "__name__", "") in _READS and backend and backend.wafer:
            message = "The loop reads a tensor that the step returned, whose value stays on the device."
            fix = "Pass it to a function that has @cstorch.step_closure, and read it there."
            backend.wafer.report(Finding.at(callers_line(), "host-read", message, fix))
            return func(*(on_host(one) if isinstance(one, Tensor) else one for one in args), **(kwargs or {}))
        return super().__torch_function__(func, types, args, kwargs)


def on_host(tensor: Tensor) -> Tensor:
    return torch.Tensor.as_subclass(tensor, Tensor) if isinstance(tensor, OnDevice) else tensor


def callers_line() -> Source:
    """The innermost line of the user's code that is running."""
    return source_among("", lines_above(sys._getframe(1)))
