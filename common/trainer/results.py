"""What a run returns."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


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


@dataclass
class Results:
    model_dir: Path
    step: int = 0
    model: Any = None
    metrics: dict[str, float] = field(default_factory=dict)  # of the last evaluation, with its `loss`
    checkpoint: Path | None = None  # the newest
    signal: int | None = None  # the one that stopped the run early
    report: dict[str, Any] | None = None  # compile/report.json, after a compile

    @property
    def history(self) -> list[dict[str, Any]]:
        """The records of `metrics.jsonl`, from the run's first step."""
        return read_records(self.model_dir)

    @property
    def losses(self) -> list[float]:
        """The logged training losses."""
        return [record["loss"] for record in self.history if record["mode"] == "train"]
