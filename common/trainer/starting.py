"""Deciding which checkpoint a run starts from, without ever overwriting another run's."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modelzoo.common.checkpoints.file import Checkpoint, DamagedCheckpoint, is_ours
from modelzoo.common.params.problems import dotted
from modelzoo.common.params.runconfig import STATES
from modelzoo.common.trainer.settings import Settings
from modelzoo.console import log
from modelzoo.errors import InputError


def checkpoint_path(folder: Path, step: int) -> Path:
    return folder / f"checkpoint_{step}.mdl"


def checkpoints_in(folder: Path) -> list[Path]:
    """Oldest first, by the step in the name: times change when a file is copied."""
    matches = (re.fullmatch(r"checkpoint_(\d+)\.mdl", path.name) for path in folder.glob("checkpoint_*.mdl"))
    return [folder / match[0] for match in sorted(filter(None, matches), key=lambda match: int(match[1]))]


def newest_good(folder: Path) -> Checkpoint | None:
    paths, damage = checkpoints_in(folder), []
    for path in reversed(paths):
        try:
            checkpoint = Checkpoint(path)
            checkpoint.verify()
        except DamagedCheckpoint as error:
            damage.append(f"{path} is damaged: {error.how}.")
            continue
        for message in damage:
            log.warning("%s Using the last good checkpoint, %s.", message, path.name)
        return checkpoint
    if paths:
        raise InputError(
            f"{damage[0]} There is no good checkpoint before it. Restore it, or start afresh in another --model_dir. "
            "If it is a Cerebras Model Zoo checkpoint, pass it as --checkpoint_path there."
        )
    return None


@dataclass
class Start:
    """`source` is one of our checkpoints, the name or path of foreign weights, or None for new weights."""

    source: Checkpoint | str | None = None
    states: frozenset[str] = frozenset(STATES)
    origin: str | None = None  # identifies the `checkpoint_path` that the run began with

    @property
    def resumed(self) -> Checkpoint | None:
        """The checkpoint whose run this one continues."""
        return self.source if isinstance(self.source, Checkpoint) and "global_step" in self.states else None

    @property
    def step(self) -> int:
        return self.resumed.step if self.resumed else 0


def start_at(name: str, states: set[str]) -> Start:
    path = Path(name).expanduser()
    if path.is_dir() and (newest := newest_good(path)):
        path = newest.path
    if is_ours(path):
        checkpoint = Checkpoint(path)
        return Start(checkpoint, frozenset(states & {*checkpoint.header["state"], "model"}), checkpoint.fingerprint)
    return Start(name, frozenset({"model"}), path.name)


def choose_start(settings: Settings) -> Start:
    run, folder = settings.run, settings.model_dir
    given = start_at(run.checkpoint_path, run.states) if isinstance(run.checkpoint_path, str) else None
    if not settings.trains:
        if given or (run.autoload_last_checkpoint and checkpoints_in(folder)):
            return given or Start(newest_good(folder))
        log.warning("There is no checkpoint in %s and no --checkpoint_path, so the weights are untrained.", folder)
        return Start()

    own = newest_good(folder)
    if own is None:
        return given or Start()
    origin = own.state("run", "origin")
    # After a kill, the same command finds its own checkpoints here and must carry on from them.
    same_run = given is None or given.origin == origin or (given.origin == own.fingerprint and given.resumed)
    if same_run and (run.autoload_last_checkpoint or given):
        if run.load_checkpoint_states != "all" and not given:
            raise InputError(
                "--load_checkpoint_states applies to a --checkpoint_path. Give one, and a new --model_dir."
            )
        return Start(own, origin=given.origin if given else origin)
    if given and given.resumed and given.step >= own.step and _recipe(given.resumed) == _recipe(own):  # its own future
        return given
    raise InputError(
        f"{folder} already holds a run that reached step {own.step}, and this one would overwrite it. Choose another "
        "--model_dir, or carry that run on: leave out --checkpoint_path and keep autoload_last_checkpoint on."
    )


def _recipe(checkpoint: Checkpoint) -> list[Any]:
    return [
        checkpoint.params["runconfig"].get("seed"),
        *map(checkpoint.params.get, ("model", "optimizer", "train_input")),
    ]


def all_starts(settings: Settings) -> list[Start]:
    """For mode eval_all."""
    given, folder = settings.run.checkpoint_path, settings.model_dir
    named = [Path(name) for name in ([given] if isinstance(given, str) else given or ())]
    paths = [found for path in named for found in checkpoints_in(path) or [path]] or checkpoints_in(folder)
    if not paths:
        raise InputError(f"Mode eval_all finds no checkpoints in {folder}. Train first, or check --model_dir.")
    return [start_at(str(path), settings.run.states) for path in paths]


def differences(old: Any, new: Any, path: tuple[str, ...] = ()) -> dict[str, str]:
    if isinstance(old, dict) and isinstance(new, dict):
        parts = (differences(old.get(key), new.get(key), (*path, str(key))) for key in old | new)
        return {key: change for part in parts for key, change in part.items()}
    return {} if old == new else {dotted(path): " -> ".join("unset" if x is None else str(x) for x in (old, new))}
