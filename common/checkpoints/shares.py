"""One checkpoint file, written and verified by all ranks, each of which handles only its share of the bytes.

FSDP shards a tensor by rows, so a rank's shard is one run of bytes in the file. The format is the usual one.
"""

import functools
import json
import math
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from modelzoo.common.checkpoints.file import Checkpoint, Layout, bytes_of, write_order
from modelzoo.common.mdl_file import DamagedCheckpoint
from modelzoo.console import log
from modelzoo.device.ranks import Ranks
from modelzoo.device.shards import first_own_row, local_shard
from modelzoo.errors import RunError
from modelzoo.files import atomic, sync

_POLYNOMIAL = 0xEDB88320  # CRC-32's, with x^0 in the highest bit


class Piece(NamedTuple):
    """A run of bytes that one rank has written."""

    offset: int
    size: int
    crc: int


class _Abandoned(Exception):
    """Some rank could not write its share."""


def verify_together(checkpoint: Checkpoint, ranks: Ranks) -> None:
    """Each rank checks about the same number of bytes. If one finds damage, all raise."""
    sizes = {name: math.prod(shape) for name, (_, shape, _) in checkpoint.header["tensors"].items()}
    loads, damage = [0] * ranks.size, ""
    try:
        for name in sorted(sizes, key=lambda name: -sizes[name]):
            reader = loads.index(min(loads))
            loads[reader] += sizes[name]
            if reader == ranks.rank:
                checkpoint.tensor(name)
    except DamagedCheckpoint as error:
        damage = error.how
    if found := next(filter(None, ranks.gather(damage.encode())), None):
        raise DamagedCheckpoint(checkpoint.path, found.decode())
    checkpoint.is_verified = True


def write_together(
    path: Path,
    tensors: dict[str, Tensor],
    description: dict[str, Any],
    ranks: Ranks,
    check: Callable[[Tensor, Tensor], None],
) -> bool:
    """Whether the file was written. If not, nothing has changed, and the first rank can try alone and say what is wrong.

    `check` is given each tensor and the values that this rank has of it, and may raise `RunError`.
    """
    try:
        if ranks.leads:
            _lead(path, tensors, description, ranks, check)
        else:
            _write_share(ranks, None, tensors, check)
    except (_Abandoned, OSError) as error:
        log.info("The ranks cannot write %s together, so the first tries alone: %s", path, error)
        return not ranks.max(1)
    return not ranks.max(0)


def _lead(
    path: Path,
    tensors: dict[str, Tensor],
    description: dict[str, Any],
    ranks: Ranks,
    check: Callable[[Tensor, Tensor], None],
) -> None:
    layout = Layout(tensors, description)
    with atomic(path) as partial:
        pieces = _write_share(ranks, (partial, layout.offsets()), tensors, check)
        for name, own in pieces.items():
            layout.checksums[name] = f"{functools.reduce(_joined, sorted(own)).crc:08x}"
        with partial.open("r+b") as file:
            file.write(layout.header())


def _write_share(
    ranks: Ranks,
    target: tuple[Path, dict[str, int]] | None,
    tensors: dict[str, Tensor],
    check: Callable[[Tensor, Tensor], None],
) -> dict[str, list[Piece]]:
    """The first rank gives the `target`, and writes what is not sharded. Returns all ranks' pieces of each tensor."""
    sharded = [name for name in write_order(tensors) if first_own_row(tensors[name]) is not None]
    own = sharded + [name for name in tensors if name not in sharded and ranks.leads]

    def create() -> Any:
        if target:
            target[0].touch()
            return str(target[0].resolve()), [target[1][name] for name in own]

    def write() -> list[Piece]:
        pieces = []
        with open(partial, "r+b") as file:
            for name, offset in zip(own, offsets, strict=False):
                tensor = tensors[name]
                values = local_shard(tensor.detach()).cpu()
                check(tensor, values)
                data = bytes_of(values)
                offset += (first_own_row(tensor) or 0) * math.prod(tensor.shape[1:]) * tensor.element_size()
                file.seek(offset)
                file.write(data)
                pieces.append(Piece(offset, data.nbytes, zlib.crc32(data)))
            sync(file)
        return pieces

    def read_back() -> None:
        """NFS may let two machines' writes to one page overwrite each other."""
        with open(partial, "rb") as file:
            for offset, size, crc in written[ranks.rank]:
                file.seek(offset)
                if zlib.crc32(file.read(size)) != crc:
                    raise OSError("the file system has lost a write")

    partial, offsets = _on_all(ranks, create)[0]
    written = _on_all(ranks, write)
    _on_all(ranks, read_back)
    return {name: [Piece(*one[place]) for one in written if place < len(one)] for place, name in enumerate(own)}


def _on_all(ranks: Ranks, work: Callable[[], Any]) -> list[Any]:
    """Each rank's result. If one fails, all raise, so that none is left waiting."""
    try:
        outcome = {"result": work()}
    except (OSError, RunError) as error:
        outcome = {"error": str(error)}
    outcomes = [json.loads(one) for one in ranks.gather(json.dumps(outcome).encode())]
    if errors := [one["error"] for one in outcomes if "error" in one]:
        raise _Abandoned(errors[0])
    return [one["result"] for one in outcomes]


def _joined(first: Piece, second: Piece) -> Piece:
    """A CRC is a remainder of polynomials, so bytes after a message multiply its CRC by x^(8 * their number)."""
    return Piece(first.offset, first.size + second.size, _times(first.crc, _x_to_the(8 * second.size)) ^ second.crc)


@functools.lru_cache(1024)
def _x_to_the(power: int) -> int:
    if power < 32:
        return 1 << (31 - power)
    return _times(_x_to_the(power // 2), _x_to_the(power - power // 2))


def _times(first: int, second: int) -> int:
    product = 0
    for bit in reversed(range(32)):
        if first >> bit & 1:
            product ^= second
        second = second >> 1 ^ (_POLYNOMIAL if second & 1 else 0)
    return product
