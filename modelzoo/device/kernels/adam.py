"""Adam's update of one weight in a single pass, for a graph that applies its own gradients."""

import functools

import torch
from torch import Tensor

from modelzoo.device.kernels.registry import kernel
from modelzoo.device.torch_internals import fused_adam


@functools.cache
def _late_step(device: torch.device) -> Tensor:
    """torch corrects the bias by 1 - beta ** step, which is then 1."""
    return torch.full((), 1e30, dtype=torch.float32, device=device)


@kernel(lambda *arguments: None, writes=("weight", "mean", "mean_square"))
def adam_update_(
    weight: Tensor,
    mean: Tensor,
    mean_square: Tensor,
    grad: Tensor,
    step_size: Tensor,
    beta1: Tensor,
    beta2: Tensor,
    epsilon: Tensor,
) -> None:
    """`step_size` includes the correction of the bias, so epsilon is added before that, as in TensorFlow."""
    tensors = weight, mean, mean_square, grad.contiguous()
    # The fused kernel checks nothing, and walks through the memory of all four alike.
    is_alike = all(one.is_contiguous() and (one.shape, one.dtype) == (weight.shape, weight.dtype) for one in tensors)
    betas = beta1.item(), beta2.item()
    if is_alike and max(betas) < 1:
        fused_adam(*tensors, _late_step(weight.device), step_size.item(), *betas, epsilon.item())
    else:
        plain_adam_update_(weight, mean, mean_square, grad, step_size, beta1, beta2, epsilon)


def plain_adam_update_(
    weight: Tensor,
    mean: Tensor,
    mean_square: Tensor,
    grad: Tensor,
    step_size: Tensor,
    beta1: Tensor,
    beta2: Tensor,
    epsilon: Tensor,
    nesterov: bool = False,
) -> None:
    mean.lerp_(grad, 1 - beta1)
    mean_square.lerp_(grad * grad, 1 - beta2)
    direction = mean.lerp(grad, 1 - beta1) if nesterov else mean
    weight.addcmul_(direction / mean_square.sqrt().add_(epsilon), step_size, value=-1)
