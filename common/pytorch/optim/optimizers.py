"""The optimizers that `torch.optim` lacks."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from modelzoo.device.kernels.choice import kernels_for
from modelzoo.device.shards import local_shard
from modelzoo.device.torch_internals import foreach, undecorated

State = dict[str, Any]


class SGDM(torch.optim.SGD):
    """SGD with momentum on by default."""

    def __init__(self, params: ParamsT, lr: float = 1e-3, momentum: float = 0.9, *args: Any, **kwargs: Any) -> None:
        super().__init__(params, lr, momentum, *args, **kwargs)


def _step_each(optimizer: Any, closure: Callable[[], Any] | None) -> Any:
    """By the optimizer's `_update_together` for lists of weights, or else by its `_update` for one."""
    loss = None
    if closure is not None:
        with torch.enable_grad():
            loss = closure()
    with torch.no_grad():
        for group in optimizer.param_groups:
            for weights in _bunches(weight for weight in group["params"] if weight.grad is not None):
                grads: Any = [weight.grad for weight in weights]
                if any(grad.is_sparse for grad in grads):
                    raise ValueError(f"{type(optimizer).__name__}: expected dense gradients, got a sparse one")
                states = [optimizer.state[weight] for weight in weights]
                for state in states:
                    state["step"] = state.get("step", 0) + 1
                if hasattr(optimizer, "_update_together"):
                    optimizer._update_together(weights, grads, states, group)
                else:
                    for arguments in zip(weights, grads, states, strict=True):
                        optimizer._update(*arguments, group)
    return loss


def _bunches(weights: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """Of a limited size, since an update makes temporary copies."""
    bunch: list[Tensor] = []
    elements = 0
    for weight in weights:
        if bunch and (
            elements + weight.numel() > kernels_for(weight).weights_at_once or weight.device != bunch[0].device
        ):
            yield bunch
            bunch, elements = [], 0
        bunch.append(weight)
        elements += weight.numel()
    if bunch:
        yield bunch


def moment(state: State, name: str, like: Tensor) -> Tensor:
    if name not in state:
        state[name] = torch.zeros_like(like)
    return state[name]


def _moments(states: list[State], name: str, likes: list[Tensor]) -> list[Tensor]:
    return [moment(state, name, like) for state, like in zip(states, likes, strict=True)]


def adam_moments(grad: Tensor, state: State, betas: tuple[float, float]) -> tuple[Tensor, Tensor]:
    mean = moment(state, "exp_avg", grad).lerp_(grad, 1 - betas[0])
    return mean, moment(state, "exp_avg_sq", grad).mul_(betas[1]).addcmul_(grad, grad, value=1 - betas[1])


class AdamW(torch.optim.AdamW):
    """torch's AdamW. `correct_bias=False` leaves out the bias correction, as the original BERT did."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        correct_bias: bool = True,
        **kwargs: Any,
    ) -> None:
        if not correct_bias:
            kwargs["fused"] = None
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, **kwargs)
        self.defaults["correct_bias"] = correct_bias

    def step(self, closure: Any = None) -> Any:
        if not self.defaults.get("correct_bias", True):
            return _step_each(self, closure)
        # torch wraps `step` in its hooks once per class; the wrapped parent would run them a second time.
        with torch.set_grad_enabled(self.defaults["differentiable"]):
            return undecorated(torch.optim.AdamW.step)(self, closure)

    def _update(self, weight: Tensor, grad: Tensor, state: State, group: State) -> None:
        mean, square = adam_moments(-grad if group["maximize"] else grad, state, group["betas"])
        if group["amsgrad"]:
            square = moment(state, "max_exp_avg_sq", grad).clamp_(min=square)
        weight.mul_(1 - group["lr"] * group["weight_decay"])
        weight.addcdiv_(mean, square.sqrt().add_(group["eps"]), value=-group["lr"])


class PerWeight(Optimizer):
    """Checks the usual arguments, and has a subclass update each weight that has a gradient."""

    def __init__(self, params: ParamsT, **defaults: Any) -> None:
        for name, value in defaults.items():
            numbers = value if isinstance(value, tuple | list) else [value]
            if name in ("betas", "eps") and isinstance(value, tuple | list) and len(value) != 2:
                raise ValueError(f"{name}: expected two numbers, got {value!r}")
            if name.startswith("beta") and value is not None and not all(0 <= beta < 1 for beta in numbers):
                raise ValueError(f"{name}: expected at least 0 and below 1, got {value!r}")
            if name in ("lr", "eps", "weight_decay") and value is not None and min(numbers) < 0:
                raise ValueError(f"{name}: expected at least 0, got {value!r}")
        super().__init__(params, defaults)

    def step(self, closure: Any = None) -> Any:
        return _step_each(self, closure)


class Lamb(PerWeight):
    """Adam without bias correction, with each tensor's step scaled to its norm (You et al., 2019)."""

    MAX_NORM = 10.0

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        adam: bool = False,
    ) -> None:
        super().__init__(params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, adam=adam)

    def _update_together(self, weights: list[Tensor], grads: list[Tensor], states: list[State], group: State) -> None:
        means, squares = _moments(states, "exp_avg", grads), _moments(states, "exp_avg_sq", grads)
        foreach("lerp_", means, grads, 1 - group["betas"][0])
        foreach("mul_", squares, group["betas"][1])
        foreach("addcmul_", squares, grads, grads, value=1 - group["betas"][1])
        roots = foreach("sqrt", squares)
        foreach("add_", roots, group["eps"])
        updates = foreach("div", means, roots)
        foreach("add_", updates, weights, alpha=group["weight_decay"])
        if not group["adam"]:
            sizes = torch.stack(foreach("norm", weights)).clamp(max=self.MAX_NORM)
            lengths = torch.stack(foreach("norm", updates))
            foreach("mul_", updates, torch.where((sizes > 0) & (lengths > 0), sizes / lengths, 1.0).unbind())
        foreach("sub_", weights, updates, alpha=group["lr"])


class Lion(PerWeight):
    """Steps by the sign of an interpolated momentum (Chen et al., 2023)."""

    def __init__(
        self, params: ParamsT, lr: float = 1e-4, betas: tuple[float, float] = (0.9, 0.99), weight_decay: float = 0.0
    ) -> None:
        super().__init__(params, lr=lr, betas=betas, weight_decay=weight_decay)

    def _update_together(self, weights: list[Tensor], grads: list[Tensor], states: list[State], group: State) -> None:
        means = _moments(states, "exp_avg", grads)
        # Every op is element by element, and FSDP's tensors lack some of them.
        weights, grads, means = (list(map(local_shard, tensors)) for tensors in (weights, grads, means))
        directions = foreach("lerp", means, grads, 1 - group["betas"][0])
        foreach("sign_", directions)
        foreach("mul_", weights, 1 - group["lr"] * group["weight_decay"])
        foreach("sub_", weights, directions, alpha=group["lr"])
        foreach("lerp_", means, grads, 1 - group["betas"][1])


def _rms(x: Tensor) -> Tensor:
    return x.norm() / math.sqrt(x.numel())


class T5Adafactor(PerWeight):
    """Adafactor as T5 was trained with it (Shazeer and Stern, 2018). torch's class is another variant."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | None = None,
        eps: tuple[float, float] = (1e-30, 1e-3),
        clip_threshold: float = 1.0,
        decay_rate: float = -0.8,
        beta1: float | None = None,
        weight_decay: float = 0.0,
        scale_parameter: bool = True,
        relative_step: bool = False,
        warmup_init: bool = False,
    ) -> None:
        if lr is None and not relative_step:
            raise ValueError("lr: expected a number, since relative_step is off, got None")
        if warmup_init and not relative_step:
            raise ValueError("warmup_init: expected relative_step=True beside it, got False")
        super().__init__(
            params,
            lr=lr,
            eps=eps,
            clip_threshold=clip_threshold,
            decay_rate=decay_rate,
            beta1=beta1,
            weight_decay=weight_decay,
            scale_parameter=scale_parameter,
            relative_step=relative_step,
            warmup_init=warmup_init,
        )

    def _update(self, weight: Tensor, grad: Tensor, state: State, group: State) -> None:
        step = state["step"]
        fresh = step ** group["decay_rate"]
        square = grad.square().add_(group["eps"][0])
        if grad.dim() > 1:
            rows, columns = square.mean(-1, keepdim=True), square.mean(-2, keepdim=True)
            rows = moment(state, "exp_avg_sq_row", rows).lerp_(rows, fresh)
            columns = moment(state, "exp_avg_sq_col", columns).lerp_(columns, fresh)
            update = grad * (rows / rows.mean(-2, keepdim=True)).rsqrt() * columns.rsqrt()
        else:
            update = grad * moment(state, "exp_avg_sq", grad).lerp_(square, fresh).rsqrt()
        update /= (_rms(update) / group["clip_threshold"]).clamp(min=1)

        rate = group["lr"]
        if group["relative_step"]:
            rate = min(1e-6 * step if group["warmup_init"] else 1e-2, step**-0.5)
        if group["scale_parameter"]:
            rate = rate * _rms(weight).clamp(min=group["eps"][1])
        update *= rate
        if group["beta1"] is not None:
            update = moment(state, "exp_avg", grad).lerp_(update, 1 - group["beta1"])
        weight.mul_(1 - rate * group["weight_decay"]).sub_(update)
