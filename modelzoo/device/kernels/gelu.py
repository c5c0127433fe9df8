"""GELU's tanh form as `x * sigmoid(2u)`, which is the same function. torch's CPU tanh takes twice as long."""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from modelzoo.device.kernels.choice import kernels_for
from modelzoo.device.kernels.registry import kernel

LINEAR = 2 * math.sqrt(2 / math.pi)  # 2u = LINEAR * x + CUBIC * x^3
CUBIC = 0.044715 * LINEAR
AT_ONCE = 1 << 17  # elements that stay in cache between passes; below this torch's one op is quicker


def gelu_tanh(x: Tensor) -> Tensor:
    if kernels_for(x).gelu and x.dtype == torch.float32 and x.numel() >= AT_ONCE:
        return _Gelu.apply(x)
    return F.gelu(x, approximate="tanh")


def _pieces(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    return zip(*(tensor.reshape(-1).split(AT_ONCE) for tensor in tensors), strict=True)


def _odd_cubic(x: Tensor, cubic: float, out: Tensor | None = None) -> Tensor:
    return torch.addcmul(x.new_full((), LINEAR), x, x, value=cubic, out=out).mul_(x)


@kernel(lambda x: x.new_empty(x.shape))
def gelu_tanh_forward(x: Tensor) -> Tensor:
    result = x.new_empty(x.shape)
    for piece, out in _pieces(x, result):
        _odd_cubic(piece, CUBIC, out).sigmoid_().mul_(piece)
    return result


@kernel(lambda grad, x: x.new_empty(x.shape))
def gelu_tanh_backward(grad: Tensor, x: Tensor) -> Tensor:
    result = x.new_empty(x.shape)
    for upstream, piece, out in _pieces(grad, x, result):
        gate = _odd_cubic(piece, CUBIC).sigmoid_()
        torch.ops.aten.sigmoid_backward.grad_input(_odd_cubic(piece, 3 * CUBIC, out), gate, grad_input=out)
        out.add_(gate).mul_(upstream)
    return result


class _Gelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return gelu_tanh_forward(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        if torch.is_grad_enabled():  # a second derivative is wanted
            return torch.ops.aten.gelu_backward(grad, *ctx.saved_tensors, approximate="tanh")
        return gelu_tanh_backward(grad, *ctx.saved_tensors)
