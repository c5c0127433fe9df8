"""Deciding which checkpoint a run starts from, without ever overwriting another run's."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from modelzoo.common.best import resolve_best
from modelzoo.common.checkpoints import Checkpoint, DamagedCheckpoint
from modelzoo.common.checkpoints.file import is_ours
from modelzoo.common.checkpoints.shares import verify_together
from modelzoo.common.mdl_file import checkpoint_path, checkpoints_in
from modelzoo.common.params.runconfig import STATES, RunConfig
from modelzoo.console import log
from modelzoo.device.ranks import Ranks
from modelzoo.errors import InputError

ALONE = Ranks()


def newest_good(folder: Path, ranks: Ranks = ALONE) -> Checkpoint | None:
    paths, damage = checkpoints_in(folder), []
    for path in reversed(paths):
        try:
            checkpoint = Checkpoint(path)
            verify_together(checkpoint, ranks)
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


@dataclass(frozen=True)
class Start:
    """Where a run's weights come from, and which of the states stored beside them it takes."""

    source: Checkpoint | str | None = None  # a string names foreign weights; None is new weights
    states: frozenset[str] = frozenset(STATES)
    origin: str | None = None  # identifies the `checkpoint_path` that the run began with

    @property
    def resumed(self) -> Checkpoint | None:
        """The checkpoint whose run this one continues."""
        return self.source if isinstance(self.source, Checkpoint) and "global_step" in self.states else None

    @property
    def step(self) -> int:
        return self.resumed.step if self.resumed else 0

    def is_in(self, folder: Path) -> bool:
        """Whether the weights are those of the run that this folder holds."""
        if not isinstance(self.source, Checkpoint):
            return False
        return self.source.path.resolve() == checkpoint_path(folder, self.source.step).resolve()


def start_at(name: str, states: set[str]) -> Start:
    path = resolve_best(name)
    checkpoint = newest_good(path) if path.is_dir() else None
    if is_ours(path):
        checkpoint = Checkpoint(path)
    if checkpoint:
        return Start(checkpoint, frozenset(states & {*checkpoint.header["state"], "model"}), checkpoint.fingerprint)
    return Start(name, frozenset({"model"}), path.name)


def training_start(config: RunConfig, ranks: Ranks) -> Start:
    """Where training starts.

    A folder without checkpoints starts from `checkpoint_path`, or from new weights. A folder with some holds a run,
    and only that run may go on in it. After a kill the same command is given again, `checkpoint_path` and all, so each
    checkpoint records what its run began with, and that tells the same run from a stranger.
    """
    given = _given_start(config)
    own = newest_good(config.folder, ranks)
    if own is None:
        return given or Start()

    began_with = own.state("run", "origin")
    if given is None and config.autoload_last_checkpoint:
        if config.load_checkpoint_states != "all":
            raise InputError(
                "--load_checkpoint_states applies to a --checkpoint_path. Give one, and a new --model_dir."
            )
        return Start(own, origin=began_with)
    if given is not None:
        names_the_newest = given.origin == own.fingerprint and given.resumed
        if not given.resumed and _names_the_moved_base(config, own):
            return Start(own, origin=began_with)
        if given.origin == began_with or names_the_newest:
            return Start(own, origin=given.origin)
        # A later step of this same run, so continuing from it overwrites nothing.
        if given.resumed and given.step >= own.step and _identity(given.resumed) == _identity(own):
            return given
        if own.in_base and not config.lora_base:
            raise InputError(
                f"{config.folder} holds a LoRA run on the base {own.header['base']['location']}, and "
                f"{config.checkpoint_path} is missing, or is not what that run began with. To carry it on, say where "
                "the base is with --lora_base PATH. For a new run, choose another --model_dir."
            )
    raise InputError(
        f"{config.folder} already holds a run that reached step {own.step}, and this one would overwrite it. Choose "
        "another --model_dir, or carry that run on: leave out --checkpoint_path and keep autoload_last_checkpoint on."
    )


def _names_the_moved_base(config: RunConfig, own: Checkpoint) -> bool:
    """Whether `checkpoint_path` is the old or the new place of the base that `lora_base` points to, and no other model."""
    if not (own.in_base and config.lora_base):
        return False
    named, recorded = named_paths(config)[0].resolve(), Path(own.header["base"]["location"])
    return not named.exists() or named in (recorded, recorded.parent, Path(config.lora_base).expanduser().resolve())


def evaluation_start(config: RunConfig, ranks: Ranks) -> Start:
    """The weights for mode `eval` or `predict`."""
    if given := _given_start(config):
        return given
    if config.autoload_last_checkpoint and (own := newest_good(config.folder, ranks)):
        return Start(own)
    log.warning("There is no checkpoint in %s and no --checkpoint_path, so the weights are untrained.", config.folder)
    return Start()


def all_starts(config: RunConfig) -> list[Start]:
    """The weights for mode `eval_all`."""
    named = [found for path in named_paths(config) for found in checkpoints_in(path) or [path]]
    paths = named or checkpoints_in(config.folder)
    if not paths:
        raise InputError(f"Mode eval_all finds no checkpoints in {config.folder}. Train first, or check --model_dir.")
    return [start_at(str(path), config.states) for path in paths]


def check_ranks_see_the_same(config: RunConfig, ranks: Ranks) -> None:
    """They are about to verify the folder's checkpoints together, and must then start from the same."""
    for place in (config.folder, *named_paths(config)) if ranks.size > 1 else ():
        names = [path.name for path in checkpoints_in(place)]
        newest = newest_readable(place)
        if len(set(ranks.gather(f"{names} {newest and newest.fingerprint}".encode()))) > 1:
            raise InputError(f"The ranks see different checkpoints in {place}. Use a folder that all nodes share.")


def newest_readable(place: Path) -> Checkpoint | None:
    """The checkpoint, or a folder's newest, by its header and assets alone. Damage is reported when the start is chosen."""
    for path in reversed(checkpoints_in(place) or [place]):
        with suppress(InputError):
            if is_ours(path):
                checkpoint = Checkpoint(path)
                _ = checkpoint.assets  # raises if they are damaged
                return checkpoint
    return None


def named_paths(config: RunConfig) -> list[Path]:
    given = config.checkpoint_path
    return [resolve_best(_in_full(name, config)) for name in ([given] if isinstance(given, str) else given or ())]


def _in_full(name: str, config: RunConfig) -> str:
    """A bare `best` is that of the run's own folder."""
    return str(config.folder / name) if name == "best" and not Path(name).exists() else name


def _given_start(config: RunConfig) -> Start | None:
    given = config.checkpoint_path
    return start_at(_in_full(given, config), config.states) if isinstance(given, str) else None


def _identity(checkpoint: Checkpoint) -> list[object]:
    params = checkpoint.params
    return [params["runconfig"].get("seed"), *map(params.get, ("model", "optimizer", "sparsity", "train_input"))]
