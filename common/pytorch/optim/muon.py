"""Muon for a model's hidden matrices, and AdamW for the rest (Jordan et al., 2024; Liu et al., 2025)."""

import math

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from modelzoo.common.pytorch.optim.optimizers import PerWeight, State, adam_moments, moment
from modelzoo.device.shards import gathered, sharded_like

NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315  # a quintic that drives every singular value to roughly 1 in a few steps
ADAMW_RMS = 0.2  # the usual size of AdamW's update


def orthogonalized(matrix: Tensor, steps: int) -> Tensor:
    """Nearly the orthogonal matrix that is closest to this one. A GPU computes it in bfloat16, which is enough."""
    is_tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.T if is_tall else matrix
    x = (x / x.norm().clamp(min=1e-7)).to(torch.bfloat16 if matrix.is_cuda else matrix.dtype)
    linear, cubic, quintic = NEWTON_SCHULZ
    for _ in range(steps):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return (x.T if is_tall else x).to(matrix.dtype)


class MuonAdamW(PerWeight):
    """Steps each matrix by its orthogonalized momentum, scaled to the size of AdamW's step so that both take one rate.

    Other weights get AdamW, with `betas` and `eps`. So does a group with `is_table`, for embeddings and output layers.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_steps: int = 5,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        if not 0 <= momentum < 1:
            raise ValueError(f"momentum: expected at least 0 and below 1, got {momentum!r}")
        if ns_steps not in range(1, 100):
            raise ValueError(f"ns_steps: expected a whole number from 1 to 99, got {ns_steps!r}")
        options = {"momentum": momentum, "nesterov": nesterov, "ns_steps": int(ns_steps), "is_table": False}
        super().__init__(params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, **options)

    def _update(self, weight: Tensor, grad: Tensor, state: State, group: State) -> None:
        weight.mul_(1 - group["lr"] * group["weight_decay"])
        if weight.dim() == 2 and not group["is_table"]:
            mean = moment(state, "momentum_buffer", grad).lerp_(grad, 1 - group["momentum"])
            direction = grad.lerp(mean, group["momentum"]) if group["nesterov"] else mean
            update = sharded_like(weight, orthogonalized(gathered(direction), group["ns_steps"]))
            weight.sub_(update, alpha=group["lr"] * ADAMW_RMS * math.sqrt(max(weight.shape)))
        else:
            mean, square = adam_moments(grad, state, group["betas"])
            first, second = (1 - beta ** state["step"] for beta in group["betas"])
            weight.addcdiv_(mean, (square / second).sqrt_().add_(group["eps"]), value=-group["lr"] / first)
