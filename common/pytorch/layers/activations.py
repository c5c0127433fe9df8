"""Activation functions by name."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from modelzoo.common.pytorch.layers import checks
from modelzoo.device.kernels import gelu_tanh

Activation = Callable[[Tensor], Tensor]


def quick_gelu(x: Tensor) -> Tensor:
    return x * torch.sigmoid(1.702 * x)


def linear(x: Tensor) -> Tensor:
    return x


PLAIN: dict[str, Activation] = {
    "relu": F.relu,
    "leaky_relu": F.leaky_relu,
    "relu6": F.relu6,
    "gelu": F.gelu,
    "gelu_new": gelu_tanh,
    "gelu_fast": gelu_tanh,
    "quick_gelu": quick_gelu,
    "silu": F.silu,
    "swish": F.silu,
    "mish": F.mish,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "linear": linear,
}
# A gated layer computes f(gate(x)) * linear(x), with these as f.
GATED: dict[str, Activation] = {
    "geglu": F.gelu,
    "geglu_new": gelu_tanh,
    "reglu": F.relu,
    "swiglu": F.silu,
    "liglu": linear,
}


def is_gated(activation: str | Activation | None) -> bool:
    return isinstance(activation, str) and activation.lower() in GATED


def get_activation(activation: str | Activation | None) -> Activation:
    """The function for a name, in any case; for a gated name, the function that the gate applies."""
    if activation is None:
        return linear
    if callable(activation):
        return activation
    name = str(activation).lower()
    checks.one_of("activation", name, PLAIN | GATED)
    return (PLAIN | GATED)[name]
