"""The sparsity masks that come with stored weights, from a checkpoint of ours or of the vendor's."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from modelzoo.common.checkpoints.conversion import Converted
from modelzoo.common.checkpoints.file import Checkpoint
from modelzoo.device.sparsity.masks import packed, unpacked
from modelzoo.device.sparsity.transform import Sparsify
from modelzoo.device.transforms import State

STATE = "sparsity"  # the checkpoint's key


class StoredMasks(NamedTuple):
    """Masks under our weights' names, read one at a time."""

    rows: Mapping[str, list[tuple[int, int]]]  # of each weight, the start and the stop of each masked part
    read: Callable[[str], Tensor]  # a weight's whole mask, which is true outside those rows
    targets: Mapping[str, list[float]] = {}  # of the same parts, where they are known


def masks_of(source: Checkpoint | Converted) -> StoredMasks:
    if isinstance(source, Converted):
        return StoredMasks(source.masked_rows, source.mask)
    parts, shapes = source.state(STATE, "parts") or {}, source.shapes
    return StoredMasks(
        {name: [(part["start"], part["stop"]) for part in own] for name, own in parts.items()},
        lambda name: unpacked(source.state(STATE, "masks", name), shapes[name]),
        {name: [part["target"] for part in own] for name, own in parts.items()},
    )


def as_stored(
    transform: Sparsify, states: Mapping[str, State], steps: int, read: Callable[[Tensor], Tensor]
) -> dict[str, Any]:
    """What a checkpoint holds under `STATE`. A mask takes a bit for each weight."""
    targets = [algorithm.target(steps) for algorithm in transform.algorithms]
    return {
        "steps": steps,
        "parts": {
            name: [{"start": part.start, "stop": part.stop, "target": targets[part.algorithm]} for part in parts]
            for name, parts in transform.parts.items()
        },
        "masks": {name: packed(read(states[name]["mask"])) for name in transform.parts},
    }
