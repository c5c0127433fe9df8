"""Where a run's numbers go: the console, `metrics.jsonl` and TensorBoard."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import numpy as np
import torch

from modelzoo.common.curves import OTHER_WEIGHTS
from modelzoo.common.pytorch.summaries import Summary
from modelzoo.common.trainer.batches import Batch
from modelzoo.common.trainer.results import read_records, without_nan
from modelzoo.console import log
from modelzoo.files import atomic, write_text

if TYPE_CHECKING:
    from modelzoo.common.trainer.events import EventFile

_FORMATS = {"loss": ".5f", "lr": ".3g", "samples_per_sec": ",.1f", "loss_scale": ".10g"}


def describe(record: dict[str, Any]) -> str:
    numbers = {name: value for name, value in record.items() if name not in ("mode", "step") and value is not None}
    shown = (f"{name.replace('_per_sec', '/s')} {value:{_FORMATS.get(name, '.5g')}}" for name, value in numbers.items())
    return f"{record['mode']:<5} step {record['step']}  " + "  ".join(shown)


@dataclass
class Interval:
    """This rank's training between two log lines."""

    steps: int = 0
    rows: int = 0
    tokens: int = 0  # the positions of `input_ids`, with their padding
    seconds: float = 0.0

    def add_step(self, batches: Sequence[Batch], seconds: float) -> None:
        self.steps += 1
        self.seconds += seconds
        for data, rows in batches:
            self.rows += rows
            if rows and isinstance(data, Mapping) and isinstance(ids := data.get("input_ids"), torch.Tensor):
                self.tokens += ids.numel()


class Reporter:
    """With `writes` false, as on all ranks but one, it only returns the records."""

    def __init__(self, model_dir: Path, writes: bool) -> None:
        self.model_dir, self.writes = model_dir, writes
        self._events: dict[str, EventFile] = {}

    def _events_for(self, mode: str) -> "EventFile":
        from modelzoo.common.trainer.events import EventFile  # here, so that a compile does not load TensorBoard

        if mode not in self._events:
            self._events[mode] = EventFile(self.model_dir / mode)
        return self._events[mode]

    def rewind(self, step: int) -> None:
        """Forget what was logged after `step` by an attempt that was killed; those steps are about to run again."""
        path = self.model_dir / "metrics.jsonl"
        if not self.writes or not path.exists():
            return
        kept, modes_cut = [], set()
        for record in read_records(self.model_dir):
            if record["step"] <= step or OTHER_WEIGHTS in record:
                kept.append(record)
            else:
                modes_cut.add(record["mode"])
        write_text(path, "".join(json.dumps(record) + "\n" for record in kept))
        for mode in modes_cut:
            self._events_for(mode).discard_from(step + 1)

    def record(
        self,
        mode: str,
        step: int,
        values: dict[str, float],
        summaries: Sequence[Summary] = (),
        details: dict[str, float] = {},
        other_weights: str | None = None,
        amounts: dict[str, float] = {},
    ) -> dict[str, Any]:
        """Log one step or evaluation. `details` go to TensorBoard alone, and `amounts` to `metrics.jsonl` alone.

        `other_weights` names weights that are not the folder's own, whose results stay out of its curves.
        """
        made: dict[tuple[str, str], list[np.ndarray]] = defaultdict(list)
        for summary in summaries:
            made[summary.kind, summary.name].append(torch.as_tensor(summary.value).float().cpu().numpy())
        taken = {"mode", "step", *values, *amounts, OTHER_WEIGHTS}
        for (kind, name), parts in made.items():
            if kind == "scalar":  # one that was made several times in the step is averaged
                values = values | {f"summary/{name}" if name in taken else name: float(np.mean(parts))}
        record = {"mode": mode, "step": step, **values}
        if not self.writes:
            return record

        log.info("%s", describe(record))
        line = record | without_nan(values | amounts) | ({OTHER_WEIGHTS: other_weights} if other_weights else {})
        with (self.model_dir / "metrics.jsonl").open("a") as file:
            file.write(json.dumps(line) + "\n")
        curves = f"{mode}_other" if other_weights else mode
        self._events_for(curves).scalars(step, values | details)
        for (kind, name), parts in made.items():
            if kind == "image":
                self._events_for(curves).image(step, name, parts[0])
            elif kind == "tensor":
                self._write_tensor(curves, step, name, parts)
        return record

    def _write_tensor(self, mode: str, step: int, name: str, parts: list[np.ndarray]) -> None:
        joinable = len({part.shape[1:] for part in parts}) == 1
        whole = np.concatenate([np.atleast_1d(part) if joinable else part.ravel() for part in parts])
        self._events_for(mode).histogram(step, name, whole.ravel())
        folder = self.model_dir / "tensors"
        folder.mkdir(exist_ok=True)
        with atomic(folder / f"{quote(name, safe='')}.{mode}.{step}.npy") as path, path.open("wb") as file:
            np.save(file, whole)

    def scalars(self, mode: str, step: int, values: dict[str, float]) -> None:
        if self.writes:
            self._events_for(mode).scalars(step, values)

    def close(self) -> None:
        for events in self._events.values():
            events.close()
