"""Makers of tensors, which on the hardware are lazy, and annotations, which change no value."""

from collections.abc import Callable
from contextlib import ContextDecorator
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from modelzoo.common.cstorch import backends
from modelzoo.common.cstorch.session import current_torch_device

full_like, ones_like, zeros_like, from_numpy = torch.full_like, torch.ones_like, torch.zeros_like, torch.from_numpy


def _on_backend(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *args, **kwargs: make(*args, **{"device": current_torch_device(), **kwargs})


full = _on_backend(torch.full)
ones = _on_backend(torch.ones)
zeros = _on_backend(torch.zeros)
tensor = _on_backend(torch.tensor)


def to_numpy(value: Tensor) -> np.ndarray:
    return value.detach().cpu().numpy()


def make_constant(value: Tensor) -> Tensor:
    return value


class _Annotation(ContextDecorator):
    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        pass


def name_scope(name: str) -> _Annotation:
    return _Annotation()


def pol(level: int | None = None, bwd_level: int | None = None, **others: Any) -> _Annotation:
    """The emulator has one precision level for the whole step."""
    return _Annotation()


def current_pol() -> int:
    return backends.csx.precision.optimization_level
