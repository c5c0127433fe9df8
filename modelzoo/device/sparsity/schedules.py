"""When masks are updated, and how a sparsity or a drop fraction changes with the step."""

import bisect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from modelzoo.errors import ArgumentError, suggest

Schedule = float | Sequence[float] | Mapping[str, Any]  # as a params file writes it


def _linear(step: Tensor, init: float, slope: float) -> Tensor:
    return init + slope * step


def _exp(step: Tensor, init: float, gamma: float, final: float) -> Tensor:
    return final - (final - init) * torch.exp(gamma * step)


def _power(step: Tensor, init: float, beta: float) -> Tensor:
    return init * torch.pow(beta, step)


def _cosine(step: Tensor, init: float, half_period: float, minimum: float) -> Tensor:
    return (init + minimum) / 2 + (init - minimum) / 2 * torch.cos(math.pi / half_period * step)


# Each formula, and its keys with their defaults. None marks a key that is required.
_FORMULAS: dict[str, tuple[Callable[..., Tensor], dict[str, float | None]]] = {
    "linear": (_linear, {"init": None, "slope": None}),
    "exp": (_exp, {"init": None, "gamma": None, "final": 1.0}),
    "power": (_power, {"init": None, "beta": None}),
    "cosine": (_cosine, {"init": None, "half_period": None, "minimum": 0.0}),
}
_FRACTIONS = ("init", "final", "minimum")


class ValueSchedule:
    """A fraction that follows the step: a number, a list with an item for each update, or a formula named by `type`.

    Formulas are evaluated in float32, as on the hardware, since the last bit can decide how many weights are kept.
    """

    def __init__(self, argument: str, schedule: Schedule) -> None:
        self.is_constant = not isinstance(schedule, Mapping | list | tuple)
        self._items: list[float] = []
        self._formula: dict[str, Any] = {}
        if isinstance(schedule, Mapping):
            kind = str(schedule.get("type")).lower()
            keys = {key: value for key, value in schedule.items() if key != "type"}
            if kind in _FORMULAS:
                self._formula = {"type": kind, **_formula_keys(argument, kind, keys)}
                return
            schedule = _items_of(argument, kind, keys)
        items = schedule if isinstance(schedule, list | tuple) else [schedule]
        if not items:
            raise ArgumentError(argument, "expected at least one value in the list.")
        self._items = [_fraction(argument, item) for item in items]

    def at(self, step: int, updates_before: int) -> float:
        """The value after `step` steps, clipped to between 0 and 1. A list gives the item after those already used."""
        if self._items:
            return float(torch.tensor(self._items[updates_before % len(self._items)], device="cpu"))
        keys = dict(self._formula)
        formula, _ = _FORMULAS[keys.pop("type")]
        return float(formula(torch.tensor(float(step), device="cpu"), **keys).nan_to_num(0).clamp(0, 1))

    def as_params(self) -> Schedule:
        return self._formula or (self._items[0] if self.is_constant else self._items)


def _items_of(argument: str, kind: str, keys: Mapping[str, Any]) -> Any:
    holders = {"cycling": "values", "constant": "value"}
    if kind not in holders:
        raise ArgumentError(argument, f"a schedule needs a known `type`. {suggest(kind, [*_FORMULAS, *holders])}")
    if list(keys) != [holders[kind]]:
        raise ArgumentError(argument, f"a {kind} schedule has one key beside `type`, which is `{holders[kind]}`.")
    return keys[holders[kind]]


def _formula_keys(argument: str, kind: str, given: Mapping[str, Any]) -> dict[str, float]:
    _, defaults = _FORMULAS[kind]
    if unknown := [str(key) for key in given if key not in defaults]:
        raise ArgumentError(argument, f"a {kind} schedule has no key `{unknown[0]}`. {suggest(unknown[0], defaults)}")
    keys = {}
    for key, value in (defaults | dict(given)).items():
        if value is None:
            raise ArgumentError(argument, f"a {kind} schedule needs `{key}`. Add it.")
        keys[key] = _fraction(f"{argument}.{key}", value) if key in _FRACTIONS else _number(f"{argument}.{key}", value)
    if keys.get("half_period", 1) <= 0:
        raise ArgumentError(f"{argument}.half_period", f"expected a number above 0, got {given['half_period']}.")
    return keys


def _number(argument: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 1e30:
        raise ArgumentError(argument, f"expected a number, got {value!r:.80}.")
    return float(value)


def _fraction(argument: str, value: object) -> float:
    if not 0 <= (number := _number(argument, value)) <= 1:
        raise ArgumentError(argument, f"expected a fraction from 0 to 1, such as 0.75 for 75%, got {value}.")
    return number


class UpdateSchedule:
    """The steps after which masks are updated: `{freq, start, stop}` with `stop` excluded, `{steps}`, or None for all."""

    def __init__(self, update: Mapping[str, Any] | None) -> None:
        update = {"freq": 1} if update is None else update
        if not isinstance(update, Mapping) or ("freq" in update) == ("steps" in update):
            raise ArgumentError("update", f"expected {{freq: 100}} or {{steps: [0, 100]}}, got {update!r:.80}.")
        known = ("steps",) if "steps" in update else ("freq", "start", "stop")
        if unknown := [str(key) for key in update if key not in known]:
            raise ArgumentError(
                f"update.{unknown[0]}", f"unknown key beside `{known[0]}`. {suggest(unknown[0], known)}"
            )
        self._steps: Sequence[int]
        if "steps" in update:
            listed = update["steps"] if isinstance(update["steps"], list | tuple) else [update["steps"]]
            self._steps = sorted({_step("update.steps", step) for step in listed})
        else:
            start, stop = update.get("start") or 0, update.get("stop")
            self._steps = range(
                _step("update.start", start),
                2**62 if stop is None else _step("update.stop", stop),
                _step("update.freq", update["freq"], least=1),
            )
        if not self._steps:
            raise ArgumentError("update", "no step would update the masks. List one, or put `stop` after `start`.")

    def __contains__(self, step: int) -> bool:
        return self.latest(step) == step

    def count_before(self, step: int) -> int:
        return bisect.bisect_left(self._steps, step)

    def latest(self, step: int) -> int | None:
        """The last update that is not after `step`."""
        count = self.count_before(step + 1)
        return self._steps[count - 1] if count else None

    def as_params(self) -> dict[str, Any]:
        if isinstance(self._steps, range):
            return {"freq": self._steps.step, "start": self._steps.start, "stop": self._steps.stop}
        return {"steps": list(self._steps)}


def _step(argument: str, value: object, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value <= 2**62 or value % 1:
        raise ArgumentError(argument, f"expected a whole number of steps, {least} or more, got {value!r:.80}.")
    return int(value)
