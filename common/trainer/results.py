"""What a run returns, and what it has left in its folder."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

from modelzoo.common import curves
from modelzoo.common.best import best_checkpoint

if TYPE_CHECKING:  # `--help` imports this file, and must not wait for torch
    from torch import nn


def without_nan(values: dict[str, float]) -> dict[str, float | None]:
    """JSON has no NaN or infinity."""
    return {name: value if math.isfinite(value) else None for name, value in values.items()}


def read_records(model_dir: Path) -> list[dict[str, Any]]:
    """The whole lines of `metrics.jsonl`; a kill may have cut the last one short."""
    path = model_dir / "metrics.jsonl"
    records = []
    for line in path.read_text(errors="replace").splitlines() if path.exists() else ():
        try:
            records.append(json.loads(line))
        except ValueError:
            continue
    return records


def recorded_evaluation(model_dir: Path, step: int) -> dict[str, float] | None:
    """The first evaluation of the run's own weights at this step. Later ones were asked for by `--mode eval`."""
    for record in curves.own_records(read_records(model_dir), "eval"):
        if record["step"] == step:
            return {name: value for name, value in record.items() if name not in ("mode", "step")}
    return None


@dataclass
class Results:
    """What `run` returns. `model` is None if the run only compiled, or had finished already.

    A notebook shows it as the curves of the loss.
    """

    model_dir: Path
    step: int = 0
    model: nn.Module | None = None
    metrics: dict[str, float] = field(default_factory=dict)  # of the last evaluation, with its `loss`
    checkpoint: Path | None = None  # the newest
    signal: int | None = None  # the one that stopped the run early
    report: dict[str, Any] | None = None  # compile/report.json, after a compile

    @property
    def best_checkpoint(self) -> Path | None:
        """The one that `keep_best` has kept."""
        return best_checkpoint(self.model_dir)

    @property
    def history(self) -> list[dict[str, Any]]:
        """The records of `metrics.jsonl`, from the run's first step."""
        return read_records(self.model_dir)

    @property
    def losses(self) -> list[float]:
        """The logged training losses."""
        return [record["loss"] for record in self.history if record["mode"] == "train"]

    def _repr_html_(self) -> str:
        history = self.history
        lines = [
            curves.Line(label, style, curves.curve(curves.own_records(history, mode), "loss"))
            for style, (mode, label) in enumerate((("train", "training loss"), ("eval", "evaluation loss")))
        ]
        metrics = (f"{name} {value:.5g}" for name, value in self.metrics.items() if value is not None)
        summary = ", ".join([f"{self.model_dir}: step {self.step:,}", *metrics])
        legend = "".join(curves.key(line.label, line.style) for line in lines if line.points)
        return f"<div><p>{escape(summary)}</p><p>{legend}</p>{curves.chart(lines, 'step', 'loss')}</div>"
