"""Registering a function as an op in torch's `modelzoo` namespace, and letting the emulator round inside it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

_library = torch.library.Library("modelzoo", "DEF")

Rounder = Callable[[Tensor, str], None]  # rounds in place, given the tensor and a word for what it is
_rounder: ContextVar[Rounder | None] = ContextVar("rounder", default=None)


def kernel(
    shapes: Callable[..., Any], writes: Sequence[str] = ()
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Make the function an op of its own name. `shapes` takes the same arguments and returns empty results.

    `writes` names the arguments that it changes in place.
    `torch.library.custom_op` does the same, but imports the compiler on first use, which takes seconds.
    """

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        name = function.__name__
        _library.define(name + torch.library.infer_schema(function, mutates_args=writes))
        _library.impl(name, function, "CompositeExplicitAutograd")
        _library.impl(name, shapes, "Meta")
        return getattr(torch.ops.modelzoo, name).default

    return register


@contextmanager
def rounding_inside(rounder: Rounder) -> Iterator[None]:
    token = _rounder.set(rounder)
    try:
        yield
    finally:
        _rounder.reset(token)


def is_rounding() -> bool:
    return _rounder.get() is not None


def rounded(tensor: Tensor, what: str) -> Tensor:
    """Mark a value inside a kernel that the emulated device may hold in 16 bits."""
    if (rounder := _rounder.get()) and tensor.dtype == torch.float32:
        rounder(tensor, what)
    return tensor
