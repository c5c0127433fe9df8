"""Making and stepping a `torch.optim` optimizer, and placing its state.

torch wraps an optimizer's constructor and `step` in hints for its compiler, and the wrappers import that compiler,
which takes 2 s and 140 MB: nearly as long as the rest of the start-up. So torch's optimizers and ours go round
them. Any other optimizer, and any with hooks, is stepped as torch publishes it.
"""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from modelzoo.device.torch_internals import has_step_hooks, undecorated
from modelzoo.errors import RunError

_STOCK_PACKAGES = ("torch.optim.", "modelzoo.common.pytorch.optim.")


def make_optimizer(kind: type[Optimizer], *args: Any, **kwargs: Any) -> Optimizer:
    """`kind(*args, **kwargs)`, without importing torch's compiler."""
    optimizer = kind.__new__(kind)
    vars(optimizer)["add_param_group"] = partial(undecorated(kind.add_param_group), optimizer)
    kind.__init__(optimizer, *args, **kwargs)
    del vars(optimizer)["add_param_group"]
    return optimizer


def is_stock(optimizer: Optimizer) -> bool:
    """Whether `step` runs only torch's code or ours, which updates each weight without regard to the others."""
    return type(optimizer).__module__.startswith(_STOCK_PACKAGES) and not has_step_hooks(optimizer)


def step_optimizer(optimizer: Optimizer) -> None:
    if is_stock(optimizer):
        with torch.no_grad():
            undecorated(type(optimizer).step)(optimizer)
    else:
        optimizer.step()


def with_plain_rates(optimizer: Optimizer, state: dict[str, Any]) -> dict[str, Any]:
    """A hook for `state_dict`. We mark scheduled rates with subclasses of float, which `torch.load` would refuse."""
    for group in state["param_groups"]:
        if isinstance(group.get("lr"), float):
            group["lr"] = float(group["lr"])
    return state


def check_steppable(optimizer: Optimizer) -> None:
    name = type(optimizer).__name__
    if not isinstance(optimizer, Optimizer):
        raise RunError(f"The optimizer must be a torch.optim.Optimizer, not {name}.")
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if closure is not None and closure.default is inspect.Parameter.empty:
        raise RunError(
            f"{name} needs a closure that computes the loss again, and is given none. Use another optimizer."
        )


def lies_with_weight(optimizer: Optimizer, key: str, state: object) -> bool:
    """Whether this part of an optimizer's state belongs on its weight's device. torch keeps some counts on the CPU."""
    on_cpu = key == "mu_product" or (key == "step" and not optimizer.defaults.get("fused"))
    return isinstance(state, Tensor) and not on_cpu


def laid_out_like(weight: Tensor, state: Tensor) -> Tensor:
    """A fused optimizer walks raw memory, so restored state must lie as its weight does, as in `channels_last`."""
    if weight.is_contiguous() or state.shape != weight.shape:
        return state
    return torch.empty_strided(weight.shape, weight.stride(), dtype=state.dtype).copy_(state)
