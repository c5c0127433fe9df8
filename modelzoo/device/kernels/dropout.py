"""Dropout whose CPU masks come from 16-bit draws of a fast generator, seeded from torch's."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from modelzoo.device.kernels.choice import kernels_for
from modelzoo.device.kernels.registry import kernel

LEVELS = 1 << 16  # the probability is rounded to a multiple of 1/LEVELS


def dropout(x: Tensor, p: float, training: bool = True) -> Tensor:
    """`F.dropout`, with other random numbers on a CPU."""
    if not training or p == 0:
        return x
    return _Dropout.apply(x, p) if kernels_for(x).dropout else F.dropout(x, p)


def draw_seed() -> Tensor:
    # Taken from torch's generator, so that its state alone decides every mask.
    return torch.randint(1 << 62, ())


class Masks:
    """A repeatable stream of dropout masks."""

    def __init__(self, seed: Tensor, p: float) -> None:
        self._bits = np.random.SFC64(int(seed))
        self._dropped = round(p * LEVELS)
        self.scale = keep_scale(p)

    def next(self, shape: torch.Size) -> Tensor:
        """1 where an element is kept. Bytes, because torch converts them to floats faster than it does booleans."""
        size = math.prod(shape)
        draws = self._bits.random_raw(-(-size // 4)).view(np.uint16)[:size]
        return torch.from_numpy((draws >= self._dropped).view(np.uint8)).view(shape)


def keep_scale(p: float) -> float:
    kept = LEVELS - round(p * LEVELS)
    return LEVELS / kept if kept else 0.0


def _masked(x: Tensor, mask: Tensor, scale: float) -> Tensor:
    out = mask.to(x.dtype)
    return torch.addcmul(out.new_zeros(()), out, x, value=scale, out=out)


@kernel(lambda x, p: (x.new_empty(x.shape), x.new_empty(x.shape, dtype=torch.uint8)))
def dropout_forward(x: Tensor, p: float) -> tuple[Tensor, Tensor]:
    masks = Masks(draw_seed(), p)
    mask = masks.next(x.shape).to(x.device)
    return _masked(x, mask, masks.scale), mask


@kernel(lambda grad, mask, p: grad.new_empty(grad.shape))
def dropout_backward(grad: Tensor, mask: Tensor, p: float) -> Tensor:
    return _masked(grad, mask, keep_scale(p))


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, p: float) -> Tensor:
        out, mask = dropout_forward(x, p)
        ctx.save_for_backward(mask)
        ctx.p = p
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (mask,) = ctx.saved_tensors
        if torch.is_grad_enabled():  # a second derivative is wanted
            return grad * mask * keep_scale(ctx.p), None
        return dropout_backward(grad, mask, ctx.p), None
