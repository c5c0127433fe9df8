"""Elementwise ops, reductions and matrix products."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from modelzoo.estimator.ops.registry import LOWERINGS, Static, Unsupported, lowers

aten = torch.ops.aten
SELU_ALPHA = 1.6732632423543772
SELU_SCALE = 1.0507009873554805


def _zero_stays(grad: Tensor, result: Tensor) -> Tensor:
    """A gradient of zero, such as a masked row's, stays zero even where the derivative is infinite."""
    return torch.where(grad == 0, 0, result)


LOWERINGS.update(
    Abs=lambda x: x.abs(),
    Ceil=lambda x: x.ceil(),
    Cos=lambda x: x.cos(),
    Erf=lambda x: x.erf(),
    Erfc=lambda x: x.erfc(),
    Exp=lambda x: x.exp(),
    Floor=lambda x: x.floor(),
    Log=lambda x: x.log(),
    Log1p=lambda x: x.log1p(),
    Neg=lambda x: -x,
    Reciprocal=lambda x: x.reciprocal(),
    ReciprocalGrad=lambda y, grad: _zero_stays(grad, -grad * y * y),
    Round=lambda x: x.round(),
    Rsqrt=lambda x: x.rsqrt(),
    RsqrtGrad=lambda y, grad: _zero_stays(grad, -0.5 * grad * y**3),
    Sign=lambda x: torch.where(x.isnan(), x, x.sign()),
    Sin=lambda x: x.sin(),
    Sqrt=lambda x: x.sqrt(),
    SqrtGrad=lambda y, grad: _zero_stays(grad, 0.5 * grad / y),
    Square=lambda x: x**2,
    # Of two operands
    Add=lambda x, y: x + y,
    AddV2=lambda x, y: x + y,
    DivNoNan=lambda x, y: torch.where(y == 0, 0, x / y),
    FloorMod=lambda x, y: x.remainder(y),
    Maximum=lambda x, y: x.maximum(y),
    Minimum=lambda x, y: x.minimum(y),
    Mul=lambda x, y: x * y,
    MulNoNan=lambda x, y: torch.where(y == 0, 0, x * y),
    Pow=lambda x, y: x**y,
    SquaredDifference=lambda x, y: (x - y) ** 2,
    Sub=lambda x, y: x - y,
    # Tests and logic
    BitwiseAnd=lambda x, y: x & y,
    BitwiseOr=lambda x, y: x | y,
    BitwiseXor=lambda x, y: x ^ y,
    Equal=lambda x, y: x == y,
    Greater=lambda x, y: x > y,
    GreaterEqual=lambda x, y: x >= y,
    IsFinite=lambda x: x.isfinite(),
    IsInf=lambda x: x.isinf(),
    IsNan=lambda x: x.isnan(),
    Less=lambda x, y: x < y,
    LessEqual=lambda x, y: x <= y,
    LogicalAnd=lambda x, y: x & y,
    LogicalNot=lambda x: ~x,
    LogicalOr=lambda x, y: x | y,
    NotEqual=lambda x, y: x != y,
    SelectV2=lambda condition, x, y: torch.where(condition, x, y),
    # Activations. Some gradients are given the activation's result, y, and others its input, x.
    Elu=lambda x: F.elu(x),
    EluGrad=lambda grad, y: aten.elu_backward(grad, 1, 1, 1, True, y),
    LeakyRelu=lambda x, *, alpha: F.leaky_relu(x, alpha),
    LeakyReluGrad=lambda grad, x, *, alpha: aten.leaky_relu_backward(grad, x, alpha, False),
    Relu=lambda x: x.relu(),
    ReluGrad=lambda grad, x: aten.threshold_backward(grad, x, 0),
    Relu6=lambda x: F.hardtanh(x, 0, 6),
    Relu6Grad=lambda grad, x: aten.hardtanh_backward(grad, x, 0, 6),
    Selu=lambda x: aten.elu(x, SELU_ALPHA, SELU_SCALE),
    SeluGrad=lambda grad, y: aten.elu_backward(grad, SELU_ALPHA, SELU_SCALE, 1, True, y),
    Sigmoid=lambda x: x.sigmoid(),
    SigmoidGrad=lambda y, grad: aten.sigmoid_backward(grad, y),
    Softplus=lambda x: F.softplus(x),
    SoftplusGrad=lambda grad, x: grad * x.sigmoid(),
    Tanh=lambda x: x.tanh(),
    TanhGrad=lambda y, grad: aten.tanh_backward(grad, y),
)


@lowers("AddN")
def add_all(terms: list[Tensor]) -> Tensor:
    return sum(terms[1:], start=terms[0])


@lowers("Div", "RealDiv")
def divide(x: Tensor, y: Tensor) -> Tensor:
    return x / y if x.is_floating_point() else x.div(y, rounding_mode="trunc")


@lowers("FloorDiv")
def floor_divide(x: Tensor, y: Tensor) -> Tensor:
    # TensorFlow floors the rounded quotient, so that 1 // 0.1 is 10, where torch has 9.
    return (x / y).floor() if x.is_floating_point() else x // y


@lowers("Select")
def select(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """A vector chooses whole rows."""
    missing_axes = [1] * (x.dim() - condition.dim())
    return torch.where(condition.reshape([*condition.shape, *missing_axes]), x, y)


@lowers("Cast")
def cast(x: Tensor, *, DstT: torch.dtype, Truncate: bool) -> Tensor:
    if Truncate:
        raise Unsupported("truncates, and the device only rounds")
    return x.to(DstT)


@lowers("Bitcast")
def bitcast(x: Tensor, *, type: torch.dtype) -> Tensor:
    if x.dtype.itemsize != type.itemsize:
        raise Unsupported("changes the size of an element")
    return x.view(type)


@lowers("BiasAdd")
def add_bias(x: Tensor, bias: Tensor, *, data_format: str) -> Tensor:
    trailing_axes = [1] * (x.dim() - 2) if data_format == "NCHW" else []
    return x + (bias.reshape([-1, *trailing_axes]) if trailing_axes else bias)


@lowers("BiasAddGrad")
def bias_gradient(grad: Tensor, *, data_format: str) -> Tensor:
    channels = 1 if data_format == "NCHW" else grad.dim() - 1
    return grad.sum([axis for axis in range(grad.dim()) if axis != channels])


def _reduction(reduce: Callable[[Tensor, list[int], bool], Tensor]) -> Callable[..., Tensor]:
    """`reduce` is never given an empty list of axes: to torch, that would mean all."""

    def lowering(x: Tensor, axis: Static, *, keep_dims: bool) -> Tensor:
        listed = axis if isinstance(axis, list) else [axis]
        axes = sorted({one % x.dim() for one in listed})
        if not axes:
            return x
        return reduce(x, axes, keep_dims)

    return lowering


def _mean(x: Tensor, axes: list[int], keepdim: bool) -> Tensor:
    if x.is_floating_point():
        return x.mean(axes, keepdim)
    return x.sum(axes, keepdim).div(math.prod(x.shape[axis] for axis in axes), rounding_mode="trunc")


def _product(x: Tensor, axes: list[int], keepdim: bool) -> Tensor:
    for axis in reversed(axes):
        x = x.prod(axis, keepdim)
    return x


LOWERINGS.update(
    All=_reduction(torch.all),
    Any=_reduction(torch.any),
    Max=_reduction(torch.amax),
    Mean=_reduction(_mean),
    Min=_reduction(torch.amin),
    Prod=_reduction(_product),
    Sum=_reduction(torch.sum),
)


@lowers("ArgMax")
def argmax(x: Tensor, axis: Static) -> Tensor:
    return _ordered(x).argmax(axis)


@lowers("ArgMin")
def argmin(x: Tensor, axis: Static) -> Tensor:
    return _ordered(x).argmin(axis)


def _ordered(x: Tensor) -> Tensor:
    return x.to(torch.uint8) if x.dtype == torch.bool else x


@lowers("Cumsum")
def cumulative_sum(x: Tensor, axis: Static, *, exclusive: bool, reverse: bool) -> Tensor:
    x = x.flip(axis) if reverse else x
    if exclusive:
        zeros = torch.zeros_like(x.narrow(axis, 0, 1))
        x = torch.cat([zeros, x.narrow(axis, 0, x.shape[axis] - 1)], axis)
    sums = x.cumsum(axis)
    return sums.flip(axis) if reverse else sums


@lowers("MatMul")
def matmul(a: Tensor, b: Tensor, *, transpose_a: bool, transpose_b: bool) -> Tensor:
    return (a.mT if transpose_a else a) @ (b.mT if transpose_b else b)


@lowers("BatchMatMul", "BatchMatMulV2")
def batch_matmul(a: Tensor, b: Tensor, *, adj_x: bool, adj_y: bool) -> Tensor:
    return matmul(a, b, transpose_a=adj_x, transpose_b=adj_y)


@lowers("BatchMatMulV3")
def widening_batch_matmul(a: Tensor, b: Tensor, *, adj_x: bool, adj_y: bool, Tout: torch.dtype) -> Tensor:
    return matmul(a.to(Tout), b.to(Tout), transpose_a=adj_x, transpose_b=adj_y)


@lowers("Einsum")
def einsum(operands: list[Tensor], *, equation: str) -> Tensor:
    return torch.einsum(equation, *operands)
