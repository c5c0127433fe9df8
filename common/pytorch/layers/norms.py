"""Normalisation layers by name."""

from collections.abc import Callable
from typing import Any

from torch import nn

from modelzoo.common.pytorch.layers import checks

NormLayer = str | Callable[..., nn.Module]


class RMSNorm(nn.RMSNorm):
    """torch's, with the argument name and default `eps` that T5 and its descendants use."""

    def __init__(self, hidden_size: int, eps: float = 1e-6, device: Any = None, dtype: Any = None) -> None:
        super().__init__(hidden_size, eps, device=device, dtype=dtype)


BiaslessLayerNorm = RMSNorm


def create_norm(kind: NormLayer, width: int, eps: float, bias: bool = True, **factory: Any) -> nn.Module:
    """A norm by its name, `layernorm` or `rmsnorm`, or from a class of your own."""
    if isinstance(kind, str):
        checks.one_of("norm_layer", kind.lower(), ("layernorm", "rmsnorm"))
        kind = RMSNorm if kind.lower() == "rmsnorm" else nn.LayerNorm
    if kind is nn.LayerNorm:
        return nn.LayerNorm(width, eps, bias=bias, **factory)
    return kind(width, eps=eps).to(**factory)
