"""Reading and assigning variables, and the fused updates of `tf.compat.v1.train`'s optimizers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from modelzoo.device.kernels import adam_update_, plain_adam_update_
from modelzoo.estimator.ops.registry import AsGiven, Read, Unsupported, Written, lowers
from modelzoo.estimator.ops.sparse_rows import RowSums, UniqueRows, summed_by_row


@contextmanager
def only_where(condition: Tensor, variables: Sequence[Tensor]) -> Iterator[None]:
    """What the block writes to the variables is undone wherever the condition is false."""
    before = [variable.clone() for variable in variables]
    yield
    for variable, old in zip(variables, before, strict=True):
        variable.copy_(torch.where(condition, variable, old))


@lowers("ReadVariableOp")
def read(variable: Read) -> Tensor:
    """A copy, which a later write leaves alone. Those that turn out to be needless are removed afterwards."""
    return variable.clone()


@lowers("AssignVariableOp")
def assign(variable: Written, value: Tensor) -> None:
    if variable.shape != value.shape:
        raise Unsupported("changes a variable's shape")
    variable.copy_(value)


@lowers("AssignAddVariableOp")
def assign_add(variable: Written, value: Tensor) -> None:
    variable.add_(value)


@lowers("AssignSubVariableOp")
def assign_sub(variable: Written, value: Tensor) -> None:
    variable.sub_(value)


@lowers("ResourceScatterAdd")
def scatter_add(variable: Written, indices: Tensor | UniqueRows, updates: Tensor | RowSums) -> None:
    _scatter(variable, indices, updates, sign=1)


@lowers("ResourceScatterSub")
def scatter_sub(variable: Written, indices: Tensor | UniqueRows, updates: Tensor | RowSums) -> None:
    _scatter(variable, indices, updates, sign=-1)


def _scatter(variable: Tensor, indices: Tensor | UniqueRows, updates: Tensor | RowSums, sign: int) -> None:
    if isinstance(indices, Tensor) and isinstance(updates, Tensor):
        row_shape = variable.shape[1:]
        rows = updates.expand([*indices.shape, *row_shape]).reshape([indices.numel(), *row_shape])
        variable.index_add_(0, indices.reshape(-1).long(), rows, alpha=sign)
    else:
        sums, _ = summed_by_row(updates, indices, variable)
        variable.add_(sums, alpha=sign)


@lowers("ResourceApplyGradientDescent")
def gradient_descent(weight: Written, learning_rate: Tensor, grad: Tensor) -> None:
    weight.addcmul_(grad, learning_rate, value=-1)


@lowers("ResourceApplyMomentum")
def momentum(
    weight: Written, velocity: Written, learning_rate: Tensor, grad: Tensor, decay: Tensor, *, use_nesterov: bool
) -> None:
    velocity.mul_(decay).add_(grad)
    gradient_descent(weight, learning_rate, grad.addcmul(velocity, decay) if use_nesterov else velocity)


@lowers("ResourceApplyAdagrad")
def adagrad(weight: Written, squares: Written, learning_rate: Tensor, grad: Tensor, *, update_slots: bool) -> None:
    if update_slots:
        squares.addcmul_(grad, grad)
    weight.addcdiv_(grad * learning_rate, squares.sqrt(), value=-1)


@lowers("ResourceApplyRMSProp")
def rms_prop(
    weight: Written,
    mean_square: Written,
    velocity: Written,
    learning_rate: Tensor,
    rho: Tensor,
    decay: Tensor,
    epsilon: Tensor,
    grad: Tensor,
) -> None:
    mean_square.lerp_(grad * grad, 1 - rho)
    velocity.mul_(decay).addcdiv_(grad * learning_rate, (mean_square + epsilon).sqrt_())
    weight.sub_(velocity)


@lowers("ResourceApplyCenteredRMSProp")
def centered_rms_prop(
    weight: Written,
    mean: Written,
    mean_square: Written,
    velocity: Written,
    learning_rate: Tensor,
    rho: Tensor,
    decay: Tensor,
    epsilon: Tensor,
    grad: Tensor,
) -> None:
    mean.lerp_(grad, 1 - rho)
    mean_square.lerp_(grad * grad, 1 - rho)
    variance = mean_square - mean * mean
    velocity.mul_(decay).addcdiv_(grad * learning_rate, (variance + epsilon).sqrt_())
    weight.sub_(velocity)


@lowers("ResourceApplyAdam")
def adam(
    weight: Written,
    mean: Written,
    mean_square: Written,
    beta1_power: Tensor,
    beta2_power: Tensor,
    learning_rate: Tensor,
    beta1: Tensor,
    beta2: Tensor,
    epsilon: Tensor,
    grad: Tensor,
    *,
    use_nesterov: bool,
) -> None:
    step_size = learning_rate * (1 - beta2_power).sqrt() / (1 - beta1_power)
    if use_nesterov:
        plain_adam_update_(weight, mean, mean_square, grad, step_size, beta1, beta2, epsilon, nesterov=True)
    else:
        adam_update_(weight, mean, mean_square, grad, step_size, beta1, beta2, epsilon)


# The sparse updates are the dense ones, on only the rows that have a gradient.


@lowers("ResourceSparseApplyMomentum")
def sparse_momentum(
    weight: Written,
    velocity: Written,
    learning_rate: Tensor,
    rows: AsGiven,
    indices: AsGiven,
    decay: Tensor,
    *,
    use_nesterov: bool,
) -> None:
    grad, touched = summed_by_row(rows, indices, weight)
    with only_where(touched, [weight, velocity]):
        momentum(weight, velocity, learning_rate, grad, decay, use_nesterov=use_nesterov)


@lowers("ResourceSparseApplyAdagrad")
def sparse_adagrad(
    weight: Written, squares: Written, learning_rate: Tensor, rows: AsGiven, indices: AsGiven, *, update_slots: bool
) -> None:
    grad, touched = summed_by_row(rows, indices, weight)
    with only_where(touched, [weight]):
        adagrad(weight, squares, learning_rate, grad, update_slots=update_slots)


@lowers("ResourceSparseApplyRMSProp")
def sparse_rms_prop(
    weight: Written,
    mean_square: Written,
    velocity: Written,
    learning_rate: Tensor,
    rho: Tensor,
    decay: Tensor,
    epsilon: Tensor,
    rows: AsGiven,
    indices: AsGiven,
) -> None:
    grad, touched = summed_by_row(rows, indices, weight)
    with only_where(touched, [weight, mean_square, velocity]):
        rms_prop(weight, mean_square, velocity, learning_rate, rho, decay, epsilon, grad)


@lowers("ResourceSparseApplyCenteredRMSProp")
def sparse_centered_rms_prop(
    weight: Written,
    mean: Written,
    mean_square: Written,
    velocity: Written,
    learning_rate: Tensor,
    rho: Tensor,
    decay: Tensor,
    epsilon: Tensor,
    rows: AsGiven,
    indices: AsGiven,
) -> None:
    grad, touched = summed_by_row(rows, indices, weight)
    with only_where(touched, [weight, mean, mean_square, velocity]):
        centered_rms_prop(weight, mean, mean_square, velocity, learning_rate, rho, decay, epsilon, grad)
