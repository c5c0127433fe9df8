"""Registering a function as an op in torch's `modelzoo` namespace."""

from collections.abc import Callable
from typing import Any

import torch

_library = torch.library.Library("modelzoo", "DEF")


def kernel(shapes: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Make the function an op of its own name. `shapes` takes the same arguments and returns empty results.

    `torch.library.custom_op` does the same, but imports the compiler on first use, which takes seconds.
    """

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        name = function.__name__
        _library.define(name + torch.library.infer_schema(function, mutates_args=()))
        _library.impl(name, function, "CompositeExplicitAutograd")
        _library.impl(name, shapes, "Meta")
        return getattr(torch.ops.modelzoo, name).default

    return register
