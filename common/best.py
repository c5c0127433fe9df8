"""A run's best checkpoint: which way a metric is better, and `keep_best.json`, which lists the evaluations so far.

It needs no torch, so comparing runs starts at once.
"""

import json
import math
import re
from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

from modelzoo.common.mdl_file import checkpoint_path, checkpoints_in
from modelzoo.console import log
from modelzoo.errors import InputError
from modelzoo.files import write_json

BEST_FILE, SWEEP_FILE = "keep_best.json", "sweep.json"
_WORDS = {
    "min": "loss perplexity ppl error err mae mse rmse wer cer",
    "max": "accuracy acc f1 iou dice auc precision recall pearson spearman match bleu mcc matthews",
}


def known_direction(metric: str) -> str | None:
    """`min` or `max`, by the words of the name. None if they say neither, or both."""
    words = set(re.split(r"[^a-z0-9]+", metric.lower().rpartition("/")[2]))
    found = [direction for direction, known in _WORDS.items() if words & set(known.split())]
    return found[0] if len(found) == 1 else None


class Goal(NamedTuple):
    """A metric, and whether its `min` or its `max` is best."""

    metric: str
    direction: str

    @classmethod
    def parse(cls, text: str) -> Self:
        """From `keep_best`, as in `accuracy` or `my_score:max`."""
        metric, _, stated = text.strip().rpartition(":")
        if metric and stated.strip().lower() in _WORDS:
            return cls(metric.strip(), stated.strip().lower())
        if direction := known_direction(text):
            return cls(text.strip(), direction)
        raise ValueError(f"say which way {text!r} is better, as in {metric or text}:max or {metric or text}:min.")

    def name_among(self, names: Collection[str]) -> str | None:
        """The reference models' `eval/` may be left out."""
        spellings = (self.metric, f"eval/{self.metric}", self.metric.replace("/", "/eval/", 1))  # the last for `set_1/`
        return next((name for name in spellings if name in names), None)

    def rank(self, value: float | None) -> float:
        """Lower is better. What is not a number comes last."""
        if value is None or not math.isfinite(value):
            return math.inf
        return value if self.direction == "min" else -value


class Evaluation(NamedTuple):
    """An evaluation made during training."""

    step: int
    value: float | None  # None if it was not finite
    is_extra: bool  # whether its checkpoint is written only for being the best


@dataclass
class Standing:
    """The content of `keep_best.json`. `basis` is the evaluation data, since values from other data cannot be compared."""

    goal: Goal
    basis: Any = None
    evaluations: list[Evaluation] = field(default_factory=list)

    @classmethod
    def read(cls, model_dir: Path) -> Self | None:
        path = model_dir / BEST_FILE
        try:
            stored = json.loads(path.read_text(encoding="utf-8"))
            return cls(Goal(*stored["goal"]), stored["basis"], [Evaluation(*one) for one in stored["evaluations"]])
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} is damaged. Restore it, or delete it to forget which step was best.") from error

    def write(self, model_dir: Path) -> None:
        write_json(model_dir / BEST_FILE, asdict(self))

    def ranked(self) -> list[Evaluation]:
        """The finite ones, best first, and of equals the earliest."""
        finite = (one for one in self.evaluations if one.value is not None)
        return sorted(finite, key=lambda one: (self.goal.rank(one.value), one.step))

    def best_checkpoint(self, model_dir: Path) -> Path | None:
        """An evaluation is listed before its checkpoint is written, so after a kill this is the best that has one."""
        return next(filter(Path.is_file, (checkpoint_path(model_dir, one.step) for one in self.ranked())), None)

    def extra_checkpoints(self, model_dir: Path) -> set[Path]:
        return {checkpoint_path(model_dir, one.step) for one in self.evaluations if one.is_extra}

    @property
    def waited(self) -> int:
        """The evaluations since the best."""
        best_step = next((one.step for one in self.ranked()), -1)
        return sum(one.step > best_step for one in self.evaluations)


def best_checkpoint(model_dir: Path) -> Path | None:
    standing = Standing.read(model_dir)
    return standing.best_checkpoint(model_dir) if standing else None


def resolve_best(name: str) -> Path:
    """The path that a user has typed, where `DIR/best` stands for the best checkpoint of that run, or of that sweep."""
    path = Path(name).expanduser()
    if path.name != "best" or path.exists():
        return path
    if not checkpoints_in(path.parent):
        return _best_of_sweep(path.parent) if (path.parent / SWEEP_FILE).is_file() else path
    if (standing := Standing.read(path.parent)) and (found := standing.best_checkpoint(path.parent)):
        if found != (first := checkpoint_path(path.parent, standing.ranked()[0].step)):
            log.warning("%s was the best, and is not there. The next best is %s.", first, found.name)
        return found
    raise InputError(
        f"The run in {path.parent} has no best checkpoint. Train with runconfig.keep_best, or leave out /best for the newest."
    )


def _best_of_sweep(folder: Path) -> Path:
    """The first point's best checkpoint, or else its newest."""
    first = json.loads((folder / SWEEP_FILE).read_text(encoding="utf-8"))["points"][0]
    point = folder / first["folder"]
    if first["score"] is None or not (paths := checkpoints_in(point)):
        raise InputError(
            f"The sweep in {folder} has no best checkpoint, as no point of it has one and a score. Run it again."
        )
    return best_checkpoint(point) or paths[-1]
