"""Hooks for a user's own code around training. docs/callbacks.md has their contract."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:  # `--help` imports this file, and must not wait for torch
    from torch import Tensor, nn
    from torch.optim import Optimizer


class Training(Protocol):
    """What a callback may use of the trainer that it is given."""

    last_step: int
    checkpoint: Path | None  # the newest
    optimizer: Optimizer  # it may be replaced

    @property
    def step(self) -> int:
        """The updates done so far."""

    @property
    def model(self) -> nn.Module: ...

    def stop(self) -> None:
        """Save and end the run after this step."""


class Callback:
    """Override the hooks that you need.

    Inside a hook, `trainer.model` and `trainer.optimizer` are up to date on every device. What the hook changes in
    them takes effect from the next step, or else the run stops and says why.
    """

    def on_train_start(self, trainer: Training) -> None:
        """Before the first step, and again on each resume, after `load_state_dict`."""

    def on_before_update(self, trainer: Training) -> None:
        """After the backward pass. Each weight's `grad` is the whole step's, unscaled and not yet clipped."""

    def on_step_end(self, trainer: Training, loss: Tensor) -> None:
        """After each update. Reading `loss` makes the host wait for a GPU."""

    def on_log(self, trainer: Training, record: dict[str, Any]) -> None:
        """With each training record of `metrics.jsonl`."""

    def on_eval_end(self, trainer: Training, metrics: dict[str, float]) -> None:
        """After each evaluation, once, however often the run is resumed."""

    def on_checkpoint(self, trainer: Training, path: Path) -> None:
        """After a checkpoint is written, which is before that step's evaluation."""

    def on_train_end(self, trainer: Training) -> None:
        """After the last checkpoint and evaluation."""

    def state_dict(self) -> dict[str, Any]:
        """State to keep in each checkpoint, and to get back on resuming."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` gave, unless that was empty."""


def callback_names(callbacks: Sequence[Callback]) -> list[str]:
    return [type(callback).__name__ for callback in callbacks]


def listeners(callbacks: Sequence[Callback], hook: str) -> list[Callable[..., None]]:
    """The callbacks' own versions of a hook. A hook that nobody overrides then costs a device nothing."""
    methods = [getattr(callback, hook, None) for callback in callbacks]
    return [method for method in methods if method and getattr(method, "__func__", None) is not getattr(Callback, hook)]
