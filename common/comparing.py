"""Several runs side by side: the params that differ, the best and final metrics, and a page of their curves."""

import bisect
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from html import escape
from pathlib import Path
from typing import Any

from modelzoo import html_page
from modelzoo.common import curves
from modelzoo.common.best import SWEEP_FILE, Goal, Standing, known_direction
from modelzoo.common.curves import Line, Points, Record
from modelzoo.common.params import yaml_file
from modelzoo.common.params.problems import Problems
from modelzoo.common.params.view import plain
from modelzoo.common.trainer.results import read_records
from modelzoo.errors import InputError, count

MOST_RUNS = 1000
_NO_VALUE = "-"
_PARAMS_FILES = ("params.yaml", "params_eval.yaml", "params_eval_all.yaml")

Table = list[list[str]]  # whose first row has the heads


@dataclass
class LoggedRun:
    """What a run has left in its folder."""

    folder: Path
    name: str

    @cached_property
    def _records(self) -> list[Record]:
        return list(read_records(self.folder))

    @cached_property
    def training(self) -> list[Record]:
        return curves.own_records(self._records, "train")

    @cached_property
    def evaluations(self) -> list[Record]:
        """Those made in training, if there are any. `eval_all` adds earlier steps afterwards, maybe on other data."""
        latest, in_order = 0, []
        for record in (one for one in self._records if curves.OTHER_WEIGHTS not in one):
            if record["step"] >= latest:
                in_order.append(record)
            latest = max(latest, record["step"])
        during, every = curves.own_records(in_order, "eval"), curves.own_records(self._records, "eval")
        first = next((one for one in self._records if one["mode"] == "eval" and curves.OTHER_WEIGHTS not in one), None)
        return during if first in during else every

    @cached_property
    def params(self) -> dict[str, Any]:
        """By their dotted paths."""
        path = next(filter(Path.is_file, (self.folder / name for name in _PARAMS_FILES)), None)
        flat = dict(_flattened(plain(yaml_file.read_file(path, Problems())))) if path else {}
        return {key: value for key, value in flat.items() if key != "runconfig.model_dir"}

    @cached_property
    def _standing(self) -> Standing | None:
        return Standing.read(self.folder)

    def direction_of(self, metric: str) -> str | None:
        is_kept = self._standing and self._standing.goal.name_among([metric])
        return self._standing.goal.direction if self._standing and is_kept else known_direction(metric)

    @cached_property
    def totals(self) -> dict[str, Points]:
        """The samples, tokens and seconds of training up to each logged step, as far as they are known.

        A record has the means over the steps since the one before. The first release logged no `samples_per_step`, so
        there the params give it.
        """
        batch = self.params.get("train_input.batch_size")
        in_params = batch * self.params.get("optimizer.grad_accum_steps", 1) if isinstance(batch, int) else None
        each_step: dict[str, list[float | None]] = {"samples": [], "tokens": [], "seconds": []}
        for record in self.training:
            samples, rate = record.get("samples_per_step", in_params), record.get("samples_per_sec")
            each_step["samples"].append(samples)
            each_step["tokens"].append(record.get("tokens_per_step"))
            each_step["seconds"].append(samples / rate if samples and rate else None)
        totals = {}
        for unit, amounts in each_step.items():
            if amounts and None not in amounts:
                totals[unit] = [(0.0, 0.0)]
                for record, amount in zip(self.training, amounts, strict=True):
                    step, total = totals[unit][-1]
                    totals[unit].append((record["step"], total + (record["step"] - step) * (amount or 0)))
        return totals

    def by(self, unit: str, points: Points) -> Points:
        """A curve by step, with that total in place of the step."""
        if unit == "step":
            return points
        totals = self.totals.get(unit)
        return [(_interpolated(totals, step), value) for step, value in points] if totals else []


def _interpolated(totals: Points, step: float) -> float:
    after = min(max(1, bisect.bisect_left(totals, (step,))), len(totals) - 1)
    (first_step, first), (last_step, last) = totals[after - 1 : after + 1]
    return first + (last - first) * (step - first_step) / (last_step - first_step)


def _flattened(node: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(node, list) and any(isinstance(item, Mapping) for item in node):
        node = dict(enumerate(node))
    if isinstance(node, Mapping):
        for key, value in node.items():
            yield from _flattened(value, f"{path}.{key}" if path else str(key))
    else:
        yield path, node


def _is_run(folder: Path) -> bool:
    has_logs = any((folder / name).is_file() for name in ("metrics.jsonl", "run.log"))
    return has_logs and not (folder / SWEEP_FILE).is_file()  # a sweep's winner may have been evaluated there


def open_runs(names: Sequence[str]) -> list[LoggedRun]:
    """A folder that is no run, such as a sweep's, stands for the runs directly inside it."""
    folders: dict[Path, None] = {}
    for path in (Path(name).expanduser() for name in names):
        if not path.is_dir():
            raise InputError(f"There is no folder {path}. Name a run's model_dir, or a sweep's.")
        found = [path] if _is_run(path) else sorted(filter(_is_run, filter(Path.is_dir, path.iterdir())))
        if not found:
            raise InputError(f"{path} has no metrics.jsonl, and nor has any folder in it. Name a run's model_dir.")
        folders |= dict.fromkeys(one.resolve() for one in found)
    if len(folders) > MOST_RUNS:
        raise InputError(f"That is {len(folders):,} runs, and at most {MOST_RUNS:,} can be compared. Name fewer.")
    root = Path(os.path.commonpath([folder.parent for folder in folders]))
    return [LoggedRun(folder, str(folder.relative_to(root))) for folder in folders]


def differing_params(runs: Sequence[LoggedRun]) -> Table:
    def shown(run: LoggedRun, key: str) -> str:
        value = run.params.get(key)
        return _NO_VALUE if value is None else str(value).lower() if isinstance(value, bool) else str(value)

    keys = sorted(dict.fromkeys(key for run in runs for key in run.params), key=lambda key: key.partition(".")[0])
    rows = [
        [key, *(shown(run, key) for run in runs)]
        for key in keys
        if len({repr(run.params.get(key)) for run in runs}) > 1
    ]
    return [["param", *(run.name for run in runs)], *rows] if rows else []


def _metric_names(runs: Sequence[LoggedRun]) -> list[str]:
    names = dict.fromkeys(name for run in runs for record in run.evaluations for name in record)
    return [name for name in names if name not in ("mode", "step")]


def metrics(runs: Sequence[LoggedRun]) -> Table:
    """A metric has a best only if its name, or the run's `keep_best`, says which way is better."""

    def final(records: list[Record], name: str) -> str:
        values = [record[name] for record in records if name in record]
        return _NO_VALUE if not values else "not finite" if values[-1] is None else f"{values[-1]:.5g}"

    def best(run: LoggedRun, name: str) -> str:
        direction, points = run.direction_of(name), curves.curve(run.evaluations, name)
        if not (direction and points):
            return _NO_VALUE
        step, value = min(points, key=lambda point: Goal(name, direction).rank(point[1]))
        return f"{value:.5g} at step {step}"

    rows = [["steps", *(f"{run.training[-1]['step']:,}" if run.training else _NO_VALUE for run in runs)]]
    for unit, digits in (("tokens", 0), ("seconds", 1)):
        rows.append(
            [unit, *(f"{run.totals[unit][-1][1]:,.{digits}f}" if unit in run.totals else _NO_VALUE for run in runs)]
        )
    rows.append(["final training loss", *(final(run.training, "loss") for run in runs)])
    for name in _metric_names(runs):
        title = "evaluation loss" if name == "loss" else name
        rows.append([f"best {title}", *(best(run, name) for run in runs)])
        rows.append([f"final {title}", *(final(run.evaluations, name) for run in runs)])
    return [["metric", *(run.name for run in runs)], *(row for row in rows if set(row[1:]) != {_NO_VALUE})]


def page(runs: Sequence[LoggedRun]) -> str:
    has_tokens = all("tokens" in run.totals for run in runs if run.training)
    units = ("step", "tokens" if has_tokens else "samples", "seconds")
    legend = f"<p>{''.join(curves.key(run.name, number) for number, run in enumerate(runs))}</p>"

    def charts(name: str, by_step: list[Points]) -> str:
        pairs = list(enumerate(zip(runs, by_step, strict=True)))
        drawn = "".join(
            curves.chart([Line(run.name, number, run.by(unit, points)) for number, (run, points) in pairs], unit, name)
            for unit in units
        )
        return legend + drawn if drawn else ""

    def as_html(table: Table) -> str:
        heads = [name.replace(",", ", ") for row in table[:1] for name in row]  # so that a sweep's long names wrap
        return html_page.table(heads, [list(map(escape, row)) for row in table[1:]], "whole") if table else ""

    sections = {
        "Params that differ": as_html(differing_params(runs)),
        "Metrics": as_html(metrics(runs)),
        "Training loss": charts("loss", [curves.curve(run.training, "loss") for run in runs]),
    }
    for name in _metric_names(runs):
        sections[f"Evaluation: {name}"] = charts(name, [curves.curve(run.evaluations, name) for run in runs])
    sections["Learning rate"] = charts("lr", [curves.curve(run.training, "lr") for run in runs])
    facts = {
        "seconds": "Of training steps alone, without evaluating and saving.",
        "tokens": "With padding." if has_tokens else "",
    }
    return html_page.document(f"A comparison of {count(len(runs), 'run')}", True, facts, sections)
