"""Weight initializers, given as a name, a mapping with `name` and arguments, or a function that fills a tensor."""

import inspect
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import init

from modelzoo.common.pytorch.layers import checks
from modelzoo.device.torch_internals import fan_in_and_fan_out
from modelzoo.errors import ArgumentError, suggest

Initializer = str | Mapping[str, Any] | Callable[[Tensor], Any]

_TRUNCATED_STD = 0.87962566103423978  # of a unit normal cut at two deviations


def _constant(tensor: Tensor, val: float = 0.0) -> None:
    tensor.fill_(val)


def _uniform(tensor: Tensor, a: float = -0.05, b: float = 0.05) -> None:
    tensor.uniform_(a, b)


def _normal(tensor: Tensor, mean: float = 0.0, std: float = 0.05) -> None:
    tensor.normal_(mean, std)


def _truncated_normal(
    tensor: Tensor, mean: float = 0.0, std: float = 0.05, a: float | None = None, b: float | None = None
) -> None:
    """`a` and `b` are absolute bounds."""
    low, high = mean - 2 * std if a is None else a, mean + 2 * std if b is None else b
    if std <= 0 or low >= high:
        raise ValueError(f"truncated_normal: expected std > 0 and a < b, got std={std}, a={low}, b={high}")
    # By the inverse of the distribution function: in place, one pass of draws, and no look at the values.
    bounds = (math.erf((bound - mean) / (std * math.sqrt(2))) for bound in (low, high))
    if not tensor.is_meta:
        tensor.uniform_(*bounds).erfinv_().mul_(std * math.sqrt(2)).add_(mean).clamp_(low, high)


def _xavier(fill: Callable[..., Any], tensor: Tensor, gain: Any = 1.0) -> None:
    fill(tensor, init.calculate_gain(gain) if isinstance(gain, str) else gain)  # type: ignore[arg-type]


def _kaiming(
    fill: Callable[..., Any], tensor: Tensor, a: float = 0.0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> None:
    fill(tensor, a, mode, nonlinearity)


def _variance_scaling(
    tensor: Tensor, scale: float = 1.0, mode: str = "fan_in", distribution: str = "truncated_normal"
) -> None:
    fan_in, fan_out = fan_in_and_fan_out(tensor)
    fans = {"fan_in": fan_in, "fan_out": fan_out, "fan_avg": (fan_in + fan_out) / 2}
    checks.one_of("mode", mode, fans)
    checks.one_of("distribution", distribution, ("truncated_normal", "normal", "uniform"))
    std = math.sqrt(scale / fans[mode])
    if distribution == "uniform":
        tensor.uniform_(-math.sqrt(3) * std, math.sqrt(3) * std)
    elif distribution == "normal":
        tensor.normal_(0, std)
    else:
        _truncated_normal(tensor, std=std / _TRUNCATED_STD)


_INITIALIZERS: dict[str, Callable[..., Any]] = {
    "zeros": init.zeros_,
    "ones": init.ones_,
    "eye": init.eye_,
    "constant": _constant,
    "uniform": _uniform,
    "normal": _normal,
    "truncated_normal": _truncated_normal,
    "xavier_uniform": partial(_xavier, init.xavier_uniform_),
    "xavier_normal": partial(_xavier, init.xavier_normal_),
    "glorot_uniform": partial(_xavier, init.xavier_uniform_),
    "glorot_normal": partial(_xavier, init.xavier_normal_),
    "kaiming_uniform": partial(_kaiming, init.kaiming_uniform_),
    "kaiming_normal": partial(_kaiming, init.kaiming_normal_),
    "variance_scaling": _variance_scaling,
    "lecun_normal": lambda tensor: _variance_scaling(tensor),
    "lecun_uniform": lambda tensor: _variance_scaling(tensor, distribution="uniform"),
}


def create_initializer(initializer: Initializer) -> Callable[[Tensor], None]:
    """A function that fills a tensor in place."""
    if callable(initializer):
        fill = initializer
    else:
        arguments = dict(initializer) if isinstance(initializer, Mapping) else {"name": initializer}
        name = str(arguments.pop("name", None)).lower()
        checks.one_of("initializer", name, _INITIALIZERS)
        allowed = list(inspect.signature(_INITIALIZERS[name]).parameters)[1:]
        for key in arguments.keys() - allowed:
            hint = suggest(key, allowed) if allowed else "It takes none."
            raise ArgumentError("initializer", f"{name} has no argument {key!r}. {hint}")
        fill = partial(_INITIALIZERS[name], **arguments)

    def initialize(tensor: Tensor) -> None:
        with torch.no_grad():
            fill(tensor)

    return initialize


def initialize(tensor: Tensor | None, initializer: Initializer | None) -> None:
    if tensor is not None and initializer is not None:
        create_initializer(initializer)(tensor)
