"""`--sweep`: one run for each point of a grid, each in a folder of its own, and then a ranking."""

from __future__ import annotations

import copy
import hashlib
import itertools
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from modelzoo.common import curves
from modelzoo.common.best import SWEEP_FILE, Goal, Standing
from modelzoo.common.mdl_file import checkpoints_in
from modelzoo.common.trainer import Callback, Results
from modelzoo.console import aligned, log
from modelzoo.errors import Diverged, InputError, ModelZooError, RunError, count
from modelzoo.files import as_read_back, write_json
from modelzoo.process import is_first_rank, is_only_rank

if TYPE_CHECKING:
    from modelzoo.common.trainer.run_spec import RunSpec

MOST_POINTS = 1000
LONGEST_NAME = 120  # of a point's folder
DIVERGED_FILE = "diverged.json"
_EXTREME = {"min": "lowest", "max": "highest"}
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
        if self.error is None:
            return "done"
        if isinstance(self.error, Diverged):
            return "diverged"
        return "refused" if isinstance(self.error, InputError) else "failed"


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
    ends = [end if (end := key.rpartition(".")[2]).isidentifier() else key for key in values]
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
    if checkpoints_in(folder):
        raise InputError(f"{folder} holds a single run. Give the sweep a --model_dir of its own.")
    _resolve_all(points, folder, spec_of)
    ranking = folder / _ranking_name(next(point.spec for point in points if point.spec))
    for number, point in enumerate(points, 1):
        log.info("Point %d of %d: %s", number, len(points), " ".join(point.overrides))
        if not point.error:
            _run(point, execute, callbacks)
        if point.error:
            log.warning("This point ended as %s. %s", point.status, point.error)
        elif point.results and point.results.signal:
            return point.results

    goal, title = _score(points)
    ranked = sorted(points, key=lambda point: (point.results is None, goal.rank(point.score)))
    if is_first_rank():
        _publish(points, goal, title, ranking)
    if refused := [point for point in points if point.status == "refused"]:
        raise InputError(
            f"{count(len(refused), 'point')} of the sweep had bad input, such as {refused[0].name}: {refused[0].error}"
        )
    if ranked[0].results is None:
        raise RunError("No point of the sweep finished. The warnings above say why.")
    return ranked[0].results


def _ranking_name(spec: RunSpec) -> str:
    """Only training decides which point `DIR/best` names."""
    if spec.trains and spec.needs_weights:
        return SWEEP_FILE
    return f"sweep_{'compile' if spec.compiles_only else spec.mode}.json"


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
    marker, params = point.spec.model_dir / DIVERGED_FILE, as_read_back(point.spec.saved_params(SEED))
    if marker.is_file() and (earlier := json.loads(marker.read_text(encoding="utf-8")))["params"] == params:
        point.error = Diverged(f"That was in an earlier attempt; delete {marker} to try again. {earlier['error']}")
        return
    own_callbacks = _copies(callbacks)
    try:
        point.results = replace(execute(point.spec, own_callbacks), model=None)
    except ModelZooError as error:
        # Any other error may be one rank's alone, which would then train the next point with ranks that are still at this one.
        if not (is_only_rank() or isinstance(error, Diverged)):
            raise
        point.error = error.with_traceback(None)  # whose frames would keep the model in memory
        if isinstance(error, Diverged) and is_first_rank():
            write_json(marker, {"error": str(error), "params": params})


def _copies(callbacks: Sequence[Callback]) -> list[Callback]:
    """So that no callback brings what it has seen of one point to the next."""
    try:
        return copy.deepcopy(list(callbacks))
    except TypeError as error:
        raise InputError(
            f"A sweep copies the callbacks for each point, and one cannot be copied ({error}). Have it open its files in "
            "on_train_start."
        ) from error


def _common_standings(specs: list[RunSpec]) -> list[Standing]:
    """Empty unless all have trained with the same `keep_best`, and that is the one which is asked for now."""
    if not all(spec.trains and spec.config.goal and spec.config.goal == specs[0].config.goal for spec in specs):
        return []
    standings = [Standing.read(spec.model_dir) for spec in specs]
    found = [standing for standing in standings if standing and standing.goal == specs[0].config.goal]
    if len(found) < len(specs):
        log.warning("Not every point was trained with this keep_best, so they are not ranked by it.")
        return []
    return found


def _score(points: list[Point]) -> tuple[Goal, str]:
    """Give each finished point its score, by the one measure that all of them have."""
    done = [(point, point.results) for point in points if point.results]
    standings = _common_standings([point.spec for point, _ in done if point.spec])
    scores: list[float | None]
    if any(results.report for _, results in done):
        goal, title = Goal("samples_per_sec", "max"), "estimated samples/s"
        scores = [((results.report or {}).get("estimate") or {}).get("samples_per_sec") for _, results in done]
    elif standings:
        goal, title = standings[0].goal, f"{_EXTREME[standings[0].goal.direction]} {standings[0].goal.metric}"
        scores = [next((one.value for one in standing.ranked()), None) for standing in standings]
    elif all(results.metrics for _, results in done):
        goal, title = Goal("loss", "min"), "evaluation loss"
        scores = [results.metrics["loss"] for _, results in done]
    else:
        goal, title = Goal("loss", "min"), "training loss"
        scores = [(curves.own_records(results.history, "train") or [{}])[-1].get("loss") for _, results in done]
    for (point, _), score in zip(done, scores, strict=True):
        point.score = score if score is not None and math.isfinite(score) else None
    return goal, title


def _publish(points: list[Point], goal: Goal, title: str, ranking: Path) -> None:
    """Points that an earlier command finished in this folder stay in the ranking, unless this one has trained them on."""
    earlier = json.loads(ranking.read_text(encoding="utf-8")) if ranking.is_file() else {}
    if earlier.get("ranked_by") != title and not any(point.results for point in points):
        title = earlier.get("ranked_by", title)
    kept = earlier["points"] if earlier.get("ranked_by") == title else []
    rows = {row["folder"]: row for row in kept if ranking.with_name(row["folder"]).is_dir()}
    for point in points:
        if point.results or point.name not in rows or point.status == "diverged":
            step = point.results.step if point.results else None
            rows[point.name] = {
                "values": point.values,
                "folder": point.name,
                "status": point.status,
                "step": step,
                "score": point.score,
            }
    ranked = list(rows.values())
    if any(point.results for point in points):  # or else the goal is unknown, and the earlier order holds
        ranked.sort(key=lambda row: (row["status"] != "done", goal.rank(row["score"])))
    ranked.sort(key=lambda row: row["score"] is None)
    ranking.parent.mkdir(parents=True, exist_ok=True)
    write_json(ranking, {"ranked_by": title, "points": ranked})
    print(f"\n{_table(ranked, title)}\n", flush=True)
    if ranked[0]["score"] is not None:
        log.info("The best is in %s", ranking.with_name(ranked[0]["folder"]))


def _table(ranked: list[dict[str, Any]], title: str) -> str:
    keys = list(dict.fromkeys(key for row in ranked for key in row["values"]))
    table = [["rank", *keys, title, "steps", "status"]]
    for number, row in enumerate(ranked, 1):
        rank, score = ("-", "-") if row["score"] is None else (str(number), f"{row['score']:.5g}")
        steps = "-" if row["step"] is None else f"{row['step']:,}"
        table.append([rank, *(row["values"].get(key, "-") for key in keys), score, steps, row["status"]])
    return aligned(table)
