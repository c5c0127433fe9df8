"""Where a run's numbers go: the console, `metrics.jsonl` and TensorBoard."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import torch

from modelzoo.common.pytorch.summaries import Summary
from modelzoo.common.trainer.events import EventFile
from modelzoo.common.trainer.results import read_records
from modelzoo.console import log
from modelzoo.files import atomic, write_text

_FORMATS = {"loss": ".5f", "lr": ".3g", "samples_per_sec": ",.1f", "loss_scale": ".10g"}


def describe(record: dict[str, Any]) -> str:
    numbers = {name: value for name, value in record.items() if name not in ("mode", "step") and value is not None}
    shown = (f"{name.replace('_per_sec', '/s')} {value:{_FORMATS.get(name, '.5g')}}" for name, value in numbers.items())
    return f"{record['mode']:<5} step {record['step']}  " + "  ".join(shown)


class Reporter:
    """With `writes` false, as on all ranks but one, it only returns the records."""

    def __init__(self, model_dir: Path, writes: bool) -> None:
        self.model_dir, self.writes = model_dir, writes
        self._events: dict[str, EventFile] = {}

    def _events_for(self, mode: str) -> EventFile:
        if mode not in self._events:
            self._events[mode] = EventFile(self.model_dir / mode)
        return self._events[mode]

    def rewind(self, step: int) -> None:
        """Forget what was logged after `step` by an attempt that was killed; those steps are about to run again."""
        records = read_records(self.model_dir) if self.writes else []
        kept = [record for record in records if record["step"] <= step]
        if self.writes and (self.model_dir / "metrics.jsonl").exists():
            write_text(self.model_dir / "metrics.jsonl", "".join(json.dumps(record) + "\n" for record in kept))
        for mode in {record["mode"] for record in records if record["step"] > step}:
            self._events_for(mode).discard_from(step + 1)

    def record(
        self,
        mode: str,
        step: int,
        values: dict[str, float],
        summaries: Sequence[Summary] = (),
        details: dict[str, float] = {},
    ) -> dict[str, Any]:
        """`details` go to TensorBoard alone. A scalar summary made several times in the step is averaged."""
        grouped = defaultdict(list)
        for summary in summaries:
            grouped[summary.kind, summary.name].append(torch.as_tensor(summary.value).float().cpu().numpy())
        own = {name: float(np.mean(parts)) for (kind, name), parts in grouped.items() if kind == "scalar"}
        taken = {"mode", "step", *values}
        values = values | {f"summary/{name}" if name in taken else name: value for name, value in own.items()}
        record = {"mode": mode, "step": step, **values}
        if not self.writes:
            return record
        log.info("%s", describe(record))
        with (self.model_dir / "metrics.jsonl").open("a") as file:
            finite = {name: None for name, value in values.items() if not math.isfinite(value)}  # JSON has no NaN
            file.write(json.dumps(record | finite) + "\n")
        events = self._events_for(mode)
        events.scalars(step, values | details)
        for (kind, name), parts in grouped.items():
            if kind == "image":
                events.image(step, name, parts[0])
            elif kind == "tensor":
                joinable = len({part.shape[1:] for part in parts}) == 1
                whole = np.concatenate([np.atleast_1d(part) if joinable else part.ravel() for part in parts])
                events.histogram(step, name, whole.ravel())
                (folder := self.model_dir / "tensors").mkdir(exist_ok=True)
                with atomic(folder / f"{quote(name, safe='')}.{mode}.{step}.npy") as path, path.open("wb") as binary:
                    np.save(binary, whole)
        return record

    def scalars(self, mode: str, step: int, values: dict[str, float]) -> None:
        if self.writes:
            self._events_for(mode).scalars(step, values)

    def close(self) -> None:
        for events in self._events.values():
            events.close()
