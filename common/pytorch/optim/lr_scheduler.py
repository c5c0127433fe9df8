"""Learning-rate schedules. Each gives an absolute rate as a pure function of the number of updates done.

torch's classes of the same names multiply the optimizer's rate; these replace it. With `optimizer=None` a schedule
is only the function `lr_at`.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, fields
from itertools import accumulate, pairwise
from typing import Any, Literal

import torch

from modelzoo.common.pytorch.layers import checks
from modelzoo.errors import ArgumentError

__all__ = [
    "ChainedLR",
    "ChainedScheduler",
    "ConstantLR",
    "CosineAnnealingLR",
    "CosineAnnealingWarmRestarts",
    "CosineDecayLR",
    "CyclicLR",
    "ExponentialLR",
    "InverseExponentialTimeDecayLR",
    "InverseSquareRootDecayLR",
    "LRScheduler",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "MultiplicativeLR",
    "OneCycleLR",
    "PiecewiseConstantLR",
    "PolynomialLR",
    "ScalePerParamLR",
    "SequentialLR",
    "StepLR",
]

_POSITIVE = {"total_iters", "step_size", "T_max", "T_0", "T_mult", "step_size_up", "step_size_down", "total_steps"}
_POSITIVE |= {"warmup_steps", "final_div_factor"}


@dataclass(eq=False)
class LRScheduler(torch.optim.lr_scheduler.LRScheduler):
    """The base of schedules. A subclass defines `lr_at`; it has no state but the step, so it resumes anywhere."""

    optimizer: Any
    param_group_tags: str | Sequence[str] | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        for name in (item.name for item in fields(self) if item.name != "last_epoch"):
            value = getattr(self, name)
            if isinstance(value, int | float) and (value < 0 or (value == 0 and name in _POSITIVE)):
                raise ArgumentError(name, f"expected {'above' if name in _POSITIVE else 'at least'} 0, got {value}")
        self._check()
        self.seek(vars(self).get("last_epoch", -1) + 1)

    def _check(self) -> None:
        pass

    def lr_at(self, step: int) -> float:
        raise NotImplementedError

    def _group_rate(self, rate: float, group: dict[str, Any]) -> float:
        return rate

    def seek(self, step: int) -> None:
        """Set the rate for the update that follows `step` finished ones."""
        self.last_epoch = step
        self.apply(step, self.optimizer.param_groups if self.optimizer else ())

    def apply(self, step: int, groups: Iterable[dict[str, Any]]) -> None:
        """Set that rate in those of the groups that have one of the schedule's tags, or in all if it has none."""
        tags = self.param_group_tags
        wanted = {tags} if isinstance(tags, str) else set(tags or ())
        rate = self.lr_at(step)
        for group in groups:
            if not wanted or wanted & set(group.get("tags", ())):
                group["lr"] = self._group_rate(rate, group)

    def step(self, epoch: int | None = None) -> None:
        self.seek(self.last_epoch + 1 if epoch is None else epoch)

    def get_last_lr(self) -> list[Any]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def get_lr(self) -> list[Any]:
        return self.get_last_lr()

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.seek(state_dict["last_epoch"])


def _linear(start: float, end: float, progress: float) -> float:
    return start + (end - start) * progress


def _cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


def _check_milestones(milestones: Sequence[int], expected: int | None = None) -> None:
    if any(later < earlier for earlier, later in pairwise([0, *milestones])):
        raise ArgumentError("milestones", f"expected ascending steps, got {list(milestones)}")
    if expected is not None and len(milestones) != expected:
        raise ArgumentError("milestones", f"expected {expected}, one between each two stages, got {len(milestones)}")


@dataclass(eq=False)
class ConstantLR(LRScheduler):
    """One rate throughout."""

    learning_rate: float
    total_iters: int | None = None

    def lr_at(self, step: int) -> float:
        return self.learning_rate


@dataclass(eq=False)
class _FromInitial(LRScheduler):
    initial_learning_rate: float


@dataclass(eq=False)
class _ToEnd(_FromInitial):
    end_learning_rate: float
    total_iters: int

    def _polynomial(self, step: int, power: float, cycle: bool) -> float:
        # To cycle is to decay towards the next multiple of `total_iters`, as TensorFlow's polynomial decay does.
        horizon = self.total_iters * (max(1, math.ceil(step / self.total_iters)) if cycle else 1)
        return _linear(self.end_learning_rate, self.initial_learning_rate, max(0, 1 - step / horizon) ** power)


@dataclass(eq=False)
class PolynomialLR(_ToEnd):
    """From the initial rate to the end rate, as a power of the steps that are left."""

    power: float = 1.0
    cycle: bool = False

    def lr_at(self, step: int) -> float:
        return self._polynomial(step, self.power, self.cycle)


@dataclass(eq=False)
class LinearLR(_ToEnd):
    """A straight line from the initial rate to the end rate, where it stays."""

    cycle: bool = False

    def lr_at(self, step: int) -> float:
        return self._polynomial(step, 1, self.cycle)


@dataclass(eq=False)
class CosineDecayLR(_ToEnd):
    """Half a cosine from the initial rate to the end rate, where it stays."""

    def lr_at(self, step: int) -> float:
        return _cosine(self.initial_learning_rate, self.end_learning_rate, min(1, step / self.total_iters))


@dataclass(eq=False)
class ExponentialLR(_FromInitial):
    """Falls by the factor `decay_rate` in every `total_iters` steps."""

    total_iters: int
    decay_rate: float
    staircase: bool = False

    def lr_at(self, step: int) -> float:
        periods = step // self.total_iters if self.staircase else step / self.total_iters
        return self.initial_learning_rate * self.decay_rate**periods


@dataclass(eq=False)
class InverseExponentialTimeDecayLR(_FromInitial):
    """The initial rate over `1 + decay_rate * step ** step_exponent / total_iters`."""

    step_exponent: float
    total_iters: int
    decay_rate: float
    staircase: bool = False

    def lr_at(self, step: int) -> float:
        time = step**self.step_exponent / self.total_iters
        return self.initial_learning_rate / (1 + self.decay_rate * (math.floor(time) if self.staircase else time))


@dataclass(eq=False)
class InverseSquareRootDecayLR(_FromInitial):
    """Flat until `warmup_steps`; there is no ramp."""

    initial_learning_rate: float = 1.0
    scale: float = 1.0
    warmup_steps: float = 1.0

    def lr_at(self, step: int) -> float:
        return self.initial_learning_rate * self.scale / math.sqrt(max(step, self.warmup_steps))


@dataclass(eq=False)
class PiecewiseConstantLR(LRScheduler):
    """Moves on to the next rate at each milestone."""

    learning_rates: Sequence[float]
    milestones: Sequence[int]

    def _check(self) -> None:
        _check_milestones(self.milestones, len(self.learning_rates) - 1)

    def lr_at(self, step: int) -> float:
        return self.learning_rates[bisect_right(self.milestones, step)]


@dataclass(eq=False)
class StepLR(_FromInitial):
    """Falls by the factor `gamma` after every `step_size` steps."""

    step_size: int
    gamma: float

    def lr_at(self, step: int) -> float:
        return self.initial_learning_rate * self.gamma ** (step // self.step_size)


@dataclass(eq=False)
class MultiStepLR(_FromInitial):
    """Falls by the factor `gamma` at each milestone."""

    gamma: float
    milestones: Sequence[int]

    def _check(self) -> None:
        _check_milestones(self.milestones)

    def lr_at(self, step: int) -> float:
        return self.initial_learning_rate * self.gamma ** bisect_right(self.milestones, step)


@dataclass(eq=False)
class MultiplicativeLR(_FromInitial):
    """Falls by the factor `coefficient` at every step."""

    coefficient: float

    def lr_at(self, step: int) -> float:
        return self.initial_learning_rate * self.coefficient**step


@dataclass(eq=False)
class CosineAnnealingLR(_FromInitial):
    """A cosine that reaches `eta_min` after `T_max` steps, and then rises again."""

    T_max: int
    eta_min: float = 0.0

    def lr_at(self, step: int) -> float:
        return _cosine(self.initial_learning_rate, self.eta_min, step / self.T_max)


@dataclass(eq=False)
class CosineAnnealingWarmRestarts(_FromInitial):
    """Half cosines down to `eta_min`. The first takes `T_0` steps, and each later one `T_mult` times as many."""

    T_0: int
    T_mult: int = 1
    eta_min: float = 0.0

    def lr_at(self, step: int) -> float:
        period = self.T_0
        while self.T_mult > 1 and step >= period:
            step, period = step - period, period * self.T_mult
        return _cosine(self.initial_learning_rate, self.eta_min, step % period / period)


@dataclass(eq=False)
class CyclicLR(LRScheduler):
    """The mode decides how the peak shrinks, so `scale_mode` changes nothing, as in torch."""

    base_lr: float
    max_lr: float
    step_size_up: int = 2000
    step_size_down: int | None = None
    mode: Literal["triangular", "triangular2", "exp_range"] = "triangular"
    gamma: float = 1.0
    scale_mode: Literal["cycle", "iterations"] = "cycle"

    def _check(self) -> None:
        checks.one_of("mode", self.mode, ("triangular", "triangular2", "exp_range"))

    def lr_at(self, step: int) -> float:
        up, down = self.step_size_up, self.step_size_down or self.step_size_up
        cycles, within = divmod(step, up + down)
        height = within / up if within <= up else 1 - (within - up) / down
        shrink = 0.5**cycles if self.mode == "triangular2" else self.gamma**step if self.mode == "exp_range" else 1
        return _linear(self.base_lr, self.max_lr, height * shrink)


@dataclass(eq=False)
class OneCycleLR(_FromInitial):
    """Rises to `max_lr` over `pct_start` of the steps, and then falls far below the initial rate."""

    max_lr: float
    total_steps: int = 1000
    pct_start: float = 0.3
    final_div_factor: float = 1e4
    three_phase: bool = False
    anneal_strategy: Literal["cos", "linear"] = "cos"

    def _check(self) -> None:
        checks.probability(pct_start=self.pct_start)
        checks.one_of("anneal_strategy", self.anneal_strategy, ("cos", "linear"))

    def lr_at(self, step: int) -> float:
        first, peak = self.initial_learning_rate, self.pct_start * self.total_steps - 1
        back = [(2 * peak, first)] if self.three_phase else []
        corners = [(0, first), (peak, self.max_lr), *back, (self.total_steps - 1, first / self.final_div_factor)]
        anneal = _cosine if self.anneal_strategy == "cos" else _linear
        for (start, start_rate), (end, end_rate) in pairwise(corners):
            if start <= step < end:
                return anneal(start_rate, end_rate, (step - start) / (end - start))
        return corners[-1][1]


@dataclass(eq=False)
class LambdaLR(_FromInitial):
    """The initial rate times `lr_lambda(step)`. A subclass may return several functions from `set_lr_lambda`."""

    lr_lambda: Callable[[int], float] | None = None

    def set_lr_lambda(self) -> list[Callable[[int], float]]:
        if self.lr_lambda is None:
            raise ArgumentError(
                "lr_lambda", "expected a function of the step, got None. LambdaLR works from Python only"
            )
        return [self.lr_lambda]

    def lr_at(self, step: int) -> float:
        return self.initial_learning_rate * math.prod(float(factor(step)) for factor in self.set_lr_lambda())


@dataclass(eq=False)
class SequentialLR(LRScheduler):
    """Each stage counts from 0 at its own start. By default a stage lasts its `total_iters`."""

    schedulers: Sequence[LRScheduler]
    milestones: Sequence[int] | None = None
    last_epoch: int = -1

    def _check(self) -> None:
        if self.milestones is None:
            lengths = [getattr(stage, "total_iters", 0) or 0 for stage in self.schedulers[:-1]]
            if not all(lengths):
                raise ArgumentError(
                    "total_iters", f"expected on every stage but the last, got none on stage {lengths.index(0) + 1}"
                )
            self.milestones = list(accumulate(lengths))
        _check_milestones(self.milestones, len(self.schedulers) - 1)

    def lr_at(self, step: int) -> float:
        starts = [0, *(self.milestones or ())]
        stage = bisect_right(starts, step) - 1
        return self.schedulers[stage].lr_at(step - starts[stage])


@dataclass(eq=False, init=False)
class ChainedScheduler(LRScheduler):
    """The first schedule's rate, times how far each later one has moved from its initial rate."""

    schedulers: Sequence[LRScheduler]

    def __init__(self, schedulers: Sequence[LRScheduler], *, param_group_tags: Any = None) -> None:
        if not schedulers or not all(map(self._initial, schedulers[1:])):
            raise ArgumentError("schedulers", "expected at least one, and an initial rate above 0 in all but the first")
        self.schedulers = schedulers
        super().__init__(schedulers[0].optimizer, param_group_tags=param_group_tags)

    @staticmethod
    def _initial(schedule: LRScheduler) -> float:
        return getattr(schedule, "initial_learning_rate", schedule.lr_at(0))

    def lr_at(self, step: int) -> float:
        first, *later = self.schedulers
        return first.lr_at(step) * math.prod(other.lr_at(step) / self._initial(other) for other in later)


ChainedLR = ChainedScheduler


@dataclass(eq=False)
class ScalePerParamLR(LRScheduler):
    """Another schedule, times each parameter group's `adjust_learning_rate`."""

    scheduler: LRScheduler

    def lr_at(self, step: int) -> float:
        return self.scheduler.lr_at(step)

    def _group_rate(self, rate: float, group: dict[str, Any]) -> float:
        return rate * group.get("adjust_learning_rate", 1.0)
