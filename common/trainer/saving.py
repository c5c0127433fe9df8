"""Writing a run's checkpoint, from every rank's part of it."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from modelzoo.common.best import Standing
from modelzoo.common.checkpoints import file
from modelzoo.common.checkpoints.base import Base
from modelzoo.common.checkpoints.shares import write_together
from modelzoo.common.mdl_file import LORA_FORMAT_VERSION, checkpoints_in
from modelzoo.device import Device
from modelzoo.errors import RunError


def write_checkpoint(
    device: Device, state: Mapping[str, Any], base: Base | None, path: Path, check_weight: Callable[[str, Tensor], None]
) -> None:
    """Write the model with `state`. Each trained weight goes to `check_weight`, which may raise to stop the write."""
    trained: dict[Tensor, str] = {
        weight: name for name, weight in device.model.named_parameters() if weight.requires_grad
    }
    tensors, description = _content(device, state, base, path)

    def check(tensor: Tensor, values: Tensor) -> None:
        if tensor in trained:
            check_weight(trained[tensor], values)

    def read(tensor: Tensor) -> Tensor:
        check(tensor, value := device.weights.read(tensor))
        return value

    if device.weight_shards > 1 and write_together(path, tensors, description, device.ranks, check):
        return
    if device.ranks.leads:
        try:
            file.write(path, tensors, description, read)
        except OSError as error:
            raise RunError(
                f"Cannot write to {path}: {error.strerror}. Earlier checkpoints are intact; mend that, and the same "
                "command carries on from the last."
            ) from error
    else:
        _read_along(tensors, read)
    device.ranks.wait()  # a rank that left now would have torchrun end the one that is writing


def is_out_of_date(device: Device, state: Mapping[str, Any], base: Base | None, path: Path) -> bool:
    """Whether the model or `state` differs from the file. One that a callback has moved away is left alone."""
    if not device.ranks.max(int(device.ranks.leads and path.exists())):
        return False
    tensors, description = _content(device, state, base, path)
    if device.ranks.leads:
        differs = not file.Checkpoint(path).holds(tensors, description, device.weights.read)
    else:
        differs = False
        _read_along(tensors, device.weights.read)
    return bool(device.ranks.max(int(differs)))


def _content(
    device: Device, state: Mapping[str, Any], base: Base | None, path: Path
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    tensors, description = file.collect(device.model.state_dict(keep_vars=True), state)
    if "lora" in state["run"]:
        description["version"] = LORA_FORMAT_VERSION
    return base.split(tensors, description, device.weights.read, path.parent) if base else (tensors, description)


def _read_along(tensors: dict[str, Tensor], read: Callable[[Tensor], Tensor]) -> None:
    """A sharded tensor can be read by the first rank only if every rank reads it."""
    for name in file.write_order(tensors):
        read(tensors[name])


def check_replicas_agree(device: Device, path: Path) -> None:
    """DDP shares only gradients, so replicas that a callback has once changed differently stay apart."""
    if device.ranks.size == 1:
        return
    checksums = "".join(file.tensor_checksum(device.weights.read(weight)) for weight in device.model.parameters())
    if len(set(device.ranks.gather(checksums.encode()))) > 1:
        raise RunError(
            f"The ranks' weights have drifted apart, and {path} holds the first rank's. A callback must make the same "
            "change on every rank: draw its random numbers from a generator of its own, with one seed."
        )


def set_aside_damaged(path: Path) -> None:
    """Only a damaged checkpoint can be where a new one goes, or the run would have resumed from it."""
    if path.exists():
        path.replace(path.with_name(path.name + ".damaged"))


def prune(newest: Path, keep: int) -> None:
    """Delete all but the best, and the `keep` that end with `newest`. Any later ones are damaged, and stay as evidence.

    Those that were written only for being the best do not count, since `keep_best` deletes them by itself.
    """
    folder = newest.parent
    paths, standing = checkpoints_in(folder), Standing.read(folder)
    best = standing.best_checkpoint(folder) if standing else None
    extras = standing.extra_checkpoints(folder) if standing else set()
    counted = [path for path in paths[: paths.index(newest) + 1] if path not in extras]
    for path in counted[:-keep]:
        if path != best:
            delete_unless_protected(path)


def delete_unless_protected(path: Path) -> None:
    if not _keep_marker(path).exists():
        path.unlink(missing_ok=True)


def protect_from_pruning(path: Path, reason: str) -> bool:
    """Leave a note beside a checkpoint that must stay. Returns whether it is there."""
    marker = _keep_marker(path)
    line = f"{path.name} {reason}, so its run does not delete it.\n"
    with suppress(OSError), marker.open("a+", encoding="utf-8") as notes:
        notes.seek(0)
        if line not in notes.readlines():
            notes.write(line)
    return marker.exists()


def _keep_marker(path: Path) -> Path:
    return path.with_name(path.name + ".keep")
