"""Static and dynamic loss scaling. The state is in tensors, so adjusting it never waits for a GPU."""

from typing import Any

import torch
from torch import Tensor

from modelzoo.common.pytorch.optim.from_params import OptimizerConfig
from modelzoo.console import log
from modelzoo.device import Device


class LossScale:
    def __init__(self, config: OptimizerConfig, device: Device) -> None:
        wanted = config.loss_scaling_factor
        if wanted != 1 and device.half not in ("float16", "cbfloat16"):
            log.info("Loss scaling has no effect in %s, whose range is wide enough.", device.half or "float32")
            wanted = 1.0
        self.config, self.dynamic = config, wanted == "dynamic"
        usual = 2.0**31 if device.half == "cbfloat16" else 2.0**15
        self.ceiling = config.max_loss_scale or max(usual, config.initial_loss_scale or 0)
        first = min(config.initial_loss_scale or usual, self.ceiling) if self.dynamic else wanted
        self.value = None if wanted == 1 else torch.tensor(first, dtype=torch.float32, device=device.host)
        self.good_steps = torch.zeros((), dtype=torch.int64, device=device.host)

    def adjust(self, overflowed: Tensor) -> None:
        """Halve the scale after an overflow; double it after `steps_per_increase` steps without one."""
        assert self.value is not None
        self.good_steps = torch.where(overflowed, 0, self.good_steps + 1)
        grow = self.good_steps >= self.config.steps_per_increase
        factor = torch.where(overflowed, 0.5, torch.where(grow, 2.0, 1.0))
        self.value = (self.value * factor).clamp(self.config.min_loss_scale, self.ceiling)
        self.good_steps = torch.where(grow, 0, self.good_steps)

    def state_dict(self) -> dict[str, Any]:
        dynamic = self.dynamic and self.value is not None
        return {"scale": float(self.value), "good_steps": int(self.good_steps)} if dynamic else {}  # type: ignore[arg-type]

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state and self.dynamic and self.value is not None:
            self.value.fill_(min(state["scale"], self.ceiling))
            self.good_steps.fill_(state["good_steps"])
