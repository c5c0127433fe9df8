"""Argument errors that name the argument, what was expected and what came."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from modelzoo.errors import ArgumentError, suggest


def positive(**arguments: Any) -> None:
    for name, value in arguments.items():
        if isinstance(value, bool) or not hasattr(value, "__index__") or value <= 0:
            raise ArgumentError(name, f"expected a positive integer, got {value!r}")


def probability(**arguments: float) -> None:
    for name, value in arguments.items():
        if not isinstance(value, int | float) or not 0 <= value <= 1:
            raise ArgumentError(name, f"expected a probability between 0 and 1, got {value!r}")


def one_of(name: str, value: Any, choices: Iterable[str]) -> None:
    if value not in choices:
        raise ArgumentError(name, f"{value!r} is unknown. {suggest(str(value), choices)}")


def shape(name: str, tensor: Tensor, *allowed: tuple[int, ...]) -> None:
    if tensor.shape not in allowed:
        expected = " or ".join(str(list(option)) for option in dict.fromkeys(allowed))
        raise ArgumentError(name, f"expected shape {expected}, got {list(tensor.shape)}")


def sequence(name: str, tensor: Any, width: int) -> None:
    if not isinstance(tensor, Tensor) or tensor.dim() not in (2, 3) or tensor.shape[-1] != width:
        got = f"shape {list(tensor.shape)}" if isinstance(tensor, Tensor) else type(tensor).__name__
        raise ArgumentError(name, f"expected a tensor of 2 or 3 axes, the last of size {width}, got {got}")


def keywords(owner: object, given: Mapping[str, Any], allowed: Iterable[str]) -> None:
    for name in given:
        if name not in allowed:
            raise TypeError(f"{type(owner).__name__} has no argument {name!r}. {suggest(name, sorted(allowed))}")
