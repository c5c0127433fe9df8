"""Making and stepping a `torch.optim` optimizer without torch's compiler.

torch wraps both in hints for that compiler, and the wrappers import it: half of a run's start-up, and 200 MB.
"""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks


def make_optimizer(kind: Any, *args: Any, **kwargs: Any) -> Optimizer:
    optimizer = kind.__new__(kind)
    optimizer.add_param_group = partial(inspect.unwrap(kind.add_param_group), optimizer)
    optimizer.__init__(*args, **kwargs)
    del optimizer.add_param_group
    return optimizer


def lies_with_weight(optimizer: Optimizer, key: str, state: Any) -> bool:
    """Whether this part of an optimizer's state belongs on its weight's device. torch keeps some counts on the CPU."""
    on_cpu = key == "mu_product" or (key == "step" and not optimizer.defaults.get("fused"))
    return isinstance(state, Tensor) and not on_cpu


def laid_out_like(weight: Tensor, state: Tensor) -> Tensor:
    """A fused optimizer walks raw memory, so restored state must lie as its weight does, as in `channels_last`."""
    if weight.is_contiguous() or state.shape != weight.shape:
        return state
    return torch.empty_strided(weight.shape, weight.stride(), dtype=state.dtype).copy_(state)


def step_optimizer(
    optimizer: Optimizer, gradients: list[Tensor], divisor: Tensor | None, clip_value: float | None, skip: Tensor | None
) -> None:
    # A fused optimizer divides and skips inside its kernel: one pass less, and no wait for the device.
    fused = getattr(optimizer, "_step_supports_amp_scaling", False) and clip_value is None
    if skip is not None and (not fused or skip.is_cpu):
        if skip:
            return
        skip = None
    if fused:
        vars(optimizer).update(grad_scale=divisor, found_inf=None if skip is None else skip.float())
    elif gradients:
        if divisor is not None:
            torch._foreach_div_(gradients, divisor)
        if clip_value is not None:
            torch._foreach_clamp_min_(gradients, -clip_value)
            torch._foreach_clamp_max_(gradients, clip_value)
    hooks = (optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks)
    if any((*hooks, _global_optimizer_pre_hooks, _global_optimizer_post_hooks)) or "step" in vars(optimizer):
        optimizer.step()
    else:
        with torch.no_grad():
            inspect.unwrap(type(optimizer).step)(optimizer)
