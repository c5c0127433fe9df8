"""`cerebras.pytorch.optim.lr_scheduler`: our schedules, which can also be stepped inside a traced function."""

from abc import ABCMeta
from functools import partial
from typing import Any

import torch
from torch import Tensor

from modelzoo.common.cstorch.missing import explain_missing
from modelzoo.common.cstorch.optim.optimizer import Optimizer
from modelzoo.common.cstorch.session import Traced, current_backend, current_trace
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
        for group in groups if current_backend() and isinstance(self.optimizer, Optimizer) else ():
            group["lr"] = ScheduledRate(group["lr"])

    def step(self, epoch: int | None = None) -> None:
        """It waits if the optimizer's step was skipped for an overflow."""
        if traced := current_trace():
            traced.recording.put_off(self.step, is_late=self.optimizer in traced.optimizers)
            make_rates_live(self.optimizer, traced)
        elif not getattr(self.optimizer, "was_skipped", False):
            super().step(epoch)

    def get_last_lr(self) -> list[Any]:
        rates = [group["lr"] for group in self.optimizer.param_groups]
        if current_backend() is None:  # a program of the first release
            return rates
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
        group["lr"] = traced.recording.live_number(partial(group.__getitem__, "lr"), optimizer in traced.optimizers)


class LRScheduler(_Traceable, metaclass=ABCMeta):
    """The base of a user's own, which defines the vendor's `_get_closed_form` in terms of `last_epoch`, or our `lr_at`."""

    def __init__(
        self, optimizer: Any, total_iters: int | None = None, last_epoch: int = -1, param_group_tags: Any = None
    ) -> None:
        self.total_iters, self.last_epoch = total_iters, last_epoch
        super().__init__(optimizer, param_group_tags=param_group_tags)

    def _get_closed_form(self) -> Tensor | float:
        raise NotImplementedError

    def lr_at(self, step: int) -> float:
        present = self.last_epoch
        self.last_epoch = torch.tensor(step)  # type: ignore[assignment]
        try:
            return float(self._get_closed_form())
        finally:
            self.last_epoch = present


def _traceable(name: str) -> Any:
    plain = getattr(ours, name)
    made = type(name, (_Traceable, plain), {"__module__": __name__, "__doc__": plain.__doc__})
    return LRScheduler.register(made)


globals().update({name: _traceable(name) for name in __all__ if name != "LRScheduler"})
ScalePerParamLR: Any
