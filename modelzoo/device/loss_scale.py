"""Static and dynamic loss scaling, which keeps small gradients from flushing to zero in 16 bits."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from modelzoo.console import log
from modelzoo.device.base import Device


@dataclass(frozen=True)
class LossScaling:
    """How to scale the loss. All but `factor` are for a dynamic scale, whose defaults depend on the dtype."""

    factor: float | Literal["dynamic"] = 1.0
    initial: float | None = None
    steps_per_increase: int = 2000
    minimum: float = 2.0**-14
    maximum: float | None = None


class LossScale:
    """The current scale. It is held in tensors, so that adjusting it never waits for a GPU.

    `value` is None where the loss is not scaled, as in float32 and bfloat16.
    """

    def __init__(self, scaling: LossScaling, device: Device) -> None:
        factor = scaling.factor
        if factor != 1 and device.mixed_dtype not in ("float16", "cbfloat16"):
            log.info("Loss scaling has no effect in %s, whose range is wide enough.", device.mixed_dtype or "float32")
            factor = 1.0
        usual = 2.0**31 if device.mixed_dtype == "cbfloat16" else 2.0**15
        self.scaling = scaling
        self.dynamic = factor == "dynamic"
        self.maximum = scaling.maximum or max(usual, scaling.initial or 0)
        first = min(scaling.initial or usual, self.maximum) if self.dynamic else factor
        self.value = None if factor == 1 else torch.tensor(first, dtype=torch.float32, device=device.host)
        self.good_steps = torch.zeros((), dtype=torch.int64, device=device.host)

    def adjust(self, overflowed: Tensor) -> None:
        """Halve the scale after an overflow; double it after `steps_per_increase` steps without one."""
        assert self.value is not None
        self.good_steps = torch.where(overflowed, 0, self.good_steps + 1)
        grow = self.good_steps >= self.scaling.steps_per_increase
        factor = torch.where(overflowed, 0.5, torch.where(grow, 2.0, 1.0))
        self.value = (self.value * factor).clamp(self.scaling.minimum, self.maximum)
        self.good_steps = torch.where(grow, 0, self.good_steps)

    def state_dict(self) -> dict[str, float]:
        if not self.dynamic or self.value is None:
            return {}
        return {"scale": float(self.value), "good_steps": int(self.good_steps)}

    def load_state_dict(self, state: dict[str, float]) -> None:
        if state and self.dynamic and self.value is not None:
            self.value.fill_(min(state["scale"], self.maximum))
            self.good_steps.fill_(state["good_steps"])
