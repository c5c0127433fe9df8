"""Op arguments between torch objects and the graph's plain data."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from modelzoo.device.torch_internals import tree_map_only

_NAMED = {"dtype": torch.dtype, "layout": torch.layout, "memory_format": torch.memory_format}


class NotPlainData(TypeError):
    """An op was given an argument that a graph cannot hold."""


def torch_name(constant: Any) -> str:
    return str(constant).removeprefix("torch.")


def with_tensors(
    change: Callable[[Tensor], Tensor], args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """A call's arguments with each tensor changed. Plain lists and tuples, the usual case, skip the slower pytrees."""

    def changed(argument: Any) -> Any:
        kind = type(argument)
        if kind is list or kind is tuple:
            return kind([changed(item) for item in argument])
        if isinstance(argument, Tensor):
            return change(argument)
        return tree_map_only(Tensor, change, argument) if isinstance(argument, list | tuple | dict) else argument

    return changed(args), {name: changed(argument) for name, argument in kwargs.items()}


def encode(argument: Any, value_of: Callable[[Tensor], int]) -> Any:
    if isinstance(argument, Tensor):
        return {"value": value_of(argument)}
    if isinstance(argument, list | tuple):
        return [encode(item, value_of) for item in argument]
    if isinstance(argument, float) and not math.isfinite(argument):
        return {"float": repr(argument)}
    if argument is None or isinstance(argument, bool | int | float | str):
        return argument
    if isinstance(argument, complex):
        return {"complex": repr(argument)}
    if isinstance(argument, torch.device):
        return {"device": None}  # wherever the graph runs
    for tag, kind in _NAMED.items():
        if isinstance(argument, kind):
            return {tag: torch_name(argument)}
    raise NotPlainData(type(argument).__name__)


def decode(argument: Any, tensors: list[Any], device: torch.device) -> Any:
    if isinstance(argument, list):
        return [decode(item, tensors, device) for item in argument]
    if not isinstance(argument, dict):
        return argument
    ((tag, content),) = argument.items()
    if tag == "value":
        return tensors[content]
    if tag == "device":
        return device
    if tag in ("float", "complex"):
        return float(content) if tag == "float" else complex(content)
    constant = vars(torch).get(content)
    if not isinstance(constant, _NAMED[tag]):
        raise ValueError(f"{content!r} is no {tag}")
    return constant
