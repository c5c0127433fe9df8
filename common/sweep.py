"""`--sweep`: one run for each point of a grid, each in a folder of its own, and then a ranking."""

from __future__ import annotations

import copy
import hashlib
import itertools
import json
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from modelzoo.common import curves
from modelzoo.common.best import SWEEP_FILE, Goal, Standing
from modelzoo.common.trainer import Callback, Results
from modelzoo.console import aligned, log
from modelzoo.errors import Diverged, InputError, ModelZooError, RunError, count
from modelzoo.files import write_json

if TYPE_CHECKING:
    from modelzoo.common.trainer.run_spec import RunSpec

MOST_POINTS = 1000
LONGEST_NAME = 120  # of a point's folder
DIVERGED_FILE = "diverged.json"
SEED = 0  # for params without one, so that the points differ only in what is swept

# The run with these further `--set`s and runconfig flags.
SpecOf = Callable[[Sequence[str], Mapping[str, Any]], "RunSpec"]
Execute = Callable[["RunSpec", Sequence[Callback]], Results]


@dataclass
class Point:
    """One run of the grid, and how it has ended."""

    values: dict[str, str]  # by key, as they were typed
    name: str
    spec: RunSpec | None = None
    results: Results | None = None
    error: ModelZooError | None = None
    score: float | None = None

    @property
    def overrides(self) -> list[str]:
        return [f"{key}={value}" for key, value in self.values.items()]

    @property
    def status(self) -> str:
        if self.error:
            return (
                "diverged"
                if isinstance(self.error, Diverged)
                else "refused"
                if self.error.exit_status == 2
                else "failed"
            )
        return "done"


def split_values(text: str) -> Iterator[str]:
    """At the commas that are outside brackets and quotes."""
    start, depth, quote_mark = 0, 0, None
    for place, letter in enumerate(text):
        if quote_mark:
            quote_mark = None if letter == quote_mark else quote_mark
        elif letter in "'\"" and (depth or not text[start:place].strip()):
            quote_mark = letter
        elif letter in "[{":
            depth += 1
        elif letter in "]}":
            depth -= 1
        elif letter == "," and not depth:
            yield text[start:place].strip()
            start = place + 1
    yield text[start:].strip()


def grid(axes: Sequence[str], flags: Mapping[str, Any]) -> list[Point]:
    """The last axis changes fastest."""
    values: dict[str, list[str]] = {}
    for axis in axes:
        key, equals, text = (part.strip() for part in axis.partition("="))
        own = list(split_values(text))
        if not (equals and all(own) and ("." in key or key == "sparsity")):
            raise InputError(
                f"--sweep {axis}: expected SECTION.KEY=A,B,C, such as --sweep optimizer.learning_rate=1e-3,3e-4."
            )
        if key in values or len(set(own)) < len(own):
            raise InputError(f"--sweep {axis}: a key or a value is given twice. Keep one.")
        if key.endswith(".model_dir"):
            raise InputError(f"--sweep {axis}: each point gets a folder of its own, under --model_dir.")
        if key.startswith("runconfig.") and key.removeprefix("runconfig.") in flags:
            raise InputError(f"--sweep {axis}: a flag sets that key too, and would win. Leave the flag out.")
        values[key] = own
    if (size := math.prod(map(len, values.values()))) > MOST_POINTS:
        raise InputError(f"The sweep has {size:,} points, and may have {MOST_POINTS:,}. Take fewer values.")
    points = [dict(zip(values, chosen, strict=True)) for chosen in itertools.product(*values.values())]
    return [Point(point, _folder_name(point)) for point in points]


def _folder_name(values: dict[str, str]) -> str:
    """As in `learning_rate=1e-3,batch_size=8`. It does not depend on the order of the flags."""
    short = (key.removesuffix(".*") for key in values)
    ends = [key.rpartition(".")[2] if key.rpartition(".")[2].isidentifier() else key for key in short]
    names = [end if ends.count(end) == 1 else key for end, key in zip(ends, values, strict=True)]
    pairs = sorted(zip(names, values.values(), strict=True))
    name = ",".join(f"{quote(key, safe='')}={quote(value, safe='+')}" for key, value in pairs)
    if len(name) <= LONGEST_NAME:
        return name
    return f"{name[: LONGEST_NAME - 9]}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def sweep(
    points: list[Point], folder: Path, spec_of: SpecOf, execute: Execute, callbacks: Sequence[Callback]
) -> Results:
    """Returns the results of the best point, without its model, or those of a point that a signal has stopped."""
    _resolve_all(points, folder, spec_of)
    if _leads():  # an earlier ranking may be of other points
        (folder / SWEEP_FILE).unlink(missing_ok=True)
    for number, point in enumerate(points, 1):
        log.info("Point %d of %d: %s", number, len(points), " ".join(point.overrides))
        if not point.error:
            _run(point, execute, callbacks)
        if point.error:
            log.warning("This point has %s. %s", point.status.replace("refused", "been refused"), point.error)
        elif point.results and point.results.signal:
            return point.results

    goal, title = _score(points)
    ranked = sorted(points, key=lambda point: (point.results is None, goal.rank(point.score)))
    _publish(ranked, title, folder)
    if refused := [point for point in points if point.status == "refused"]:
        raise InputError(
            f"{count(len(refused), 'point')} of the sweep had bad input, such as {refused[0].name}: {refused[0].error}"
        )
    if ranked[0].results is None:
        raise RunError("No point of the sweep finished. The warnings above say why.")
    return ranked[0].results


def _resolve_all(points: list[Point], folder: Path, spec_of: SpecOf) -> None:
    """Before any training, so that a mistake shows at once. A grid may have some combinations that make no model."""
    for point in points:
        flags: dict[str, Any] = {"model_dir": str(folder / point.name)}
        try:
            point.spec = spec_of(point.overrides, flags)
            if point.spec.config.seed is None:
                point.spec = spec_of(point.overrides, flags | {"seed": SEED})
        except InputError as error:
            point.error = error
    refused = [point for point in points if point.error]
    if len(refused) == len(points) and refused[0].error:
        raise refused[0].error
    if refused:
        log.warning(
            "%s will be left out, such as %s: %s", count(len(refused), "point"), refused[0].name, refused[0].error
        )


def _run(point: Point, execute: Execute, callbacks: Sequence[Callback]) -> None:
    """A point that has diverged would do so again, so it is tried again only with other params."""
    assert point.spec
    marker, params = point.spec.model_dir / DIVERGED_FILE, json.loads(json.dumps(point.spec.saved_params(SEED)))
    if marker.is_file() and (earlier := json.loads(marker.read_text(encoding="utf-8")))["params"] == params:
        point.error = Diverged(f"That was in an earlier attempt; delete {marker} to try again. {earlier['error']}")
        return
    try:
        # Copies, so that no callback brings what it has seen of one point to the next.
        point.results = replace(execute(point.spec, copy.deepcopy(list(callbacks))), model=None)
    except ModelZooError as error:
        point.error = error.with_traceback(None)  # whose frames would keep the model in memory
        if isinstance(error, Diverged) and _leads():
            write_json(marker, {"error": str(error), "params": params})


def _score(points: list[Point]) -> tuple[Goal, str]:
    """Give each finished point its score, by the one measure that all of them have."""
    done = [(point, point.results) for point in points if point.results]
    standings = [
        Standing.read(results.model_dir) if point.spec and point.spec.config.goal else None for point, results in done
    ]
    goals = {standing and standing.goal for standing in standings}
    scores: list[float | None]
    if any(results.report for _, results in done):
        goal, title = Goal("samples_per_sec", "max"), "estimated samples/s"
        scores = [((results.report or {}).get("estimate") or {}).get("samples_per_sec") for _, results in done]
    elif len(goals) == 1 and (kept := goals.pop()):
        goal, title = kept, f"best {kept.metric}"
        scores = [next((one.value for one in standing.ranked()), None) for standing in standings if standing]
    elif all(results.metrics for _, results in done):
        goal, title = Goal("loss", "min"), "evaluation loss"
        scores = [results.metrics["loss"] for _, results in done]
    else:
        goal, title = Goal("loss", "min"), "training loss"
        scores = [(curves.own_records(results.history, "train") or [{}])[-1].get("loss") for _, results in done]
    for (point, _), score in zip(done, scores, strict=True):
        point.score = score if score is not None and math.isfinite(score) else None
    return goal, title


def _publish(ranked: list[Point], title: str, folder: Path) -> None:
    if not _leads():
        return
    rows = [
        {
            "values": point.values,
            "folder": point.name,
            "status": point.status,
            "step": point.results.step if point.results else None,
            "score": point.score,
        }
        for point in ranked
    ]
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / SWEEP_FILE, {"ranked_by": title, "points": rows})
    table = [["rank", *ranked[0].values, title, "steps", "status"]]
    for rank, point in enumerate(ranked, 1):
        score = ["-", "-"] if point.score is None else [str(rank), f"{point.score:.5g}"]
        steps = f"{point.results.step:,}" if point.results else "-"
        table.append([score[0], *point.values.values(), score[1], steps, point.status])
    print(f"\n{aligned(table)}\n", flush=True)
    if ranked[0].score is not None:
        log.info("The best is in %s", folder / ranked[0].name)


def _leads() -> bool:
    return os.environ.get("RANK", "0") == "0"
