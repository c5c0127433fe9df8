"""The table of lowerings, and the annotations by which each says what it takes.

A lowering is a torch function that computes one TensorFlow op. Its positional parameters are the op's inputs, and its
keyword-only ones are the op's attributes of those names. It runs once, on fake tensors, and is recorded.
"""

from collections.abc import Callable
from typing import Annotated, Any, TypeVar

from torch import Tensor

Static = Annotated[Any, "an input that must be known before the step runs, as a Python number or list"]
MaybeStatic = Annotated[Any, "as `Static` if it is known, and otherwise a tensor"]
Read = Annotated[Tensor, "a variable that the op reads"]
Written = Annotated[Tensor, "a variable that the op changes in place"]
AsGiven = Annotated[Any, "an input of any kind, which the op only passes on or looks at"]

Lowering = TypeVar("Lowering", bound=Callable[..., Any])
LOWERINGS: dict[str, Callable[..., Any]] = {}


class Unsupported(Exception):
    """This use of an op cannot be lowered. The text goes on from the op's name: "has no kernel on the device"."""


def lowers(*op_types: str) -> Callable[[Lowering], Lowering]:
    def register(function: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(op_types, function))
        return function

    return register
