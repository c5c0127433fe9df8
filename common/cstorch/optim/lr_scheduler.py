"""`cerebras.pytorch.optim.lr_scheduler`: our schedules, which can also be stepped inside a traced function."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from modelzoo.common.cstorch.missing import explain_missing
from modelzoo.common.cstorch.session import Traced, current_trace
from modelzoo.common.pytorch.optim import lr_scheduler as ours

__all__ = list(ours.__all__)
__getattr__ = explain_missing(__name__, __all__)


class ScheduledRate(float):
    """A group's rate that a scheduler has set. The vendor's is a tensor, so scripts call `item` on it."""

    def item(self) -> float:
        return float(self)

    def __reduce__(self) -> tuple[type[float], tuple[float]]:
        return float, (float(self),)


class _Traceable(ours.LRScheduler):
    def apply(self, step: int, groups: Any) -> None:
        super().apply(step, groups)
        for group in groups:
            group["lr"] = ScheduledRate(group["lr"])

    def step(self, epoch: int | None = None) -> None:
        """It waits if the optimizer's step was skipped for an overflow."""
        if traced := current_trace():
            traced.recording.put_off(self.step)
            make_rates_live(self.optimizer, traced)
        elif not getattr(self.optimizer, "was_skipped", False):
            super().step(epoch)

    def get_last_lr(self) -> list[Any]:
        rates = [group["lr"] for group in self.optimizer.param_groups]
        return [rate if isinstance(rate, Tensor) else torch.tensor(float(rate)) for rate in rates]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also the vendor's. Only the step is taken, so a schedule that the script has changed since holds."""
        while "_scheduler" in state_dict:  # the vendor's ScalePerParamLR may lag behind the schedule inside it
            state_dict = state_dict["_scheduler"]
        self.seek(int(state_dict["last_epoch"]))

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.optimizer:
            self.optimizer.is_scheduled = True


def make_rates_live(optimizer: torch.optim.Optimizer, traced: Traced) -> None:
    """For the rest of the capture, each group's rate is a tensor that follows the schedule, as on the device."""
    for group in optimizer.param_groups:
        group["lr"] = traced.recording.live_number(partial(group.__getitem__, "lr"))


def _traceable(name: str) -> Any:
    plain = getattr(ours, name)
    bases = (_Traceable,) if plain is ours.LRScheduler else (_Traceable, plain)
    return type(name, bases, {"__module__": __name__, "__doc__": plain.__doc__})


globals().update({name: _traceable(name) for name in __all__})
ScalePerParamLR: Any
