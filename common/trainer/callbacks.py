"""Hooks for a user's own code around training."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from modelzoo.common.trainer.loop import Trainer


class Callback:
    """Override what you need. `trainer` has `model`, `optimizer` and `step`, and `stop()` saves and ends the run."""

    def on_train_start(self, trainer: Trainer) -> None:
        pass

    def on_step_end(self, trainer: Trainer, loss: Any) -> None:
        """After each update. `loss` is a tensor; reading it makes the host wait for a GPU."""

    def on_log(self, trainer: Trainer, record: dict[str, Any]) -> None:
        """With each training record of `metrics.jsonl`."""

    def on_eval_end(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        pass

    def on_checkpoint(self, trainer: Trainer, path: Path) -> None:
        pass

    def on_train_end(self, trainer: Trainer) -> None:
        pass

    def state_dict(self) -> dict[str, Any]:
        """State to keep in each checkpoint, and to get back on resuming."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass
