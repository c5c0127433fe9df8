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
from modelzoo.device.shards import first_own_row, is_whole, local_shard
from modelzoo.errors import RunError
from modelzoo.files import atomic, sync

_POLYNOMIAL = 0xEDB88320  # CRC-32's, with x^0 in the highest bit

Check = Callable[[Tensor, Tensor], None]  # is given a tensor and this rank's values of it, and may raise `RunError`


class Piece(NamedTuple):
    """A run of bytes that one rank has written."""

    offset: int
    size: int
    crc: int


class _Abandoned(Exception):
    """Some rank could not write its share."""


def verify_together(checkpoint: Checkpoint, ranks: Ranks) -> None:
    """Each rank checks about the same number of bytes. If one finds damage, all raise.

    The file must be one that all ranks share, and not a copy on each node.
    """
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
    path: Path, tensors: dict[str, Tensor], description: dict[str, Any], ranks: Ranks, check: Check
) -> bool:
    """Whether the file was written. If not, nothing has changed, and the first rank can try alone and say what is wrong."""
    if ranks.max(int(not all(first_own_row(tensor) is not None or is_whole(tensor) for tensor in tensors.values()))):
        return False  # such as a callback's sum over a sharded weight, of which each rank has a part
    failed = False
    try:
        if ranks.leads:
            layout = Layout(tensors, description)
            with atomic(path) as partial:
                _write_header(partial, layout, _write_shares(ranks, (partial, layout), tensors, check))
        else:
            _write_shares(ranks, None, tensors, check)
    except (_Abandoned, OSError) as error:
        log.info("The ranks cannot write %s together, so the first tries alone: %s", path, error)
        failed = True
    return not ranks.max(int(failed))


def _write_shares(
    ranks: Ranks, target: tuple[Path, Layout] | None, tensors: dict[str, Tensor], check: Check
) -> list[list[Piece]]:
    """Only the first rank has the `target`, and it also writes what is not sharded. Returns each rank's pieces."""
    sharded = [name for name in write_order(tensors) if first_own_row(tensors[name]) is not None]
    offsets = target[1].offsets() if target else {}
    partial, sharded_offsets = _on_all(
        ranks, lambda: target and [_created(target[0]), [offsets[name] for name in sharded]]
    )[0]
    offsets |= zip(sharded, sharded_offsets, strict=True)

    own = [(tensors[name], offset) for name, offset in offsets.items()]
    written = [[Piece(*one) for one in pieces] for pieces in _on_all(ranks, lambda: _write(partial, own, check))]
    _on_all(ranks, lambda: _read_back(partial, written[ranks.rank]))
    return written


def _created(path: Path) -> str:
    path.touch()
    return str(path.resolve())


def _write(path: str, placed: list[tuple[Tensor, int]], check: Check) -> list[Piece]:
    """This rank's rows of each tensor, given where the whole of it starts."""
    pieces = []
    with open(path, "r+b") as file:
        for tensor, start in placed:
            values = local_shard(tensor.detach()).cpu()
            check(tensor, values)
            data = bytes_of(values)
            offset = start + (first_own_row(tensor) or 0) * math.prod(tensor.shape[1:]) * tensor.element_size()
            file.seek(offset)
            file.write(data)
            pieces.append(Piece(offset, data.nbytes, zlib.crc32(data)))
        sync(file)
    return pieces


def _read_back(path: str, pieces: list[Piece]) -> None:
    """NFS may let two machines' writes to one page overwrite each other."""
    with open(path, "rb") as file:
        for offset, size, crc in pieces:
            file.seek(offset)
            if zlib.crc32(file.read(size)) != crc:
                raise OSError("the file system has lost a write")


def _write_header(path: Path, layout: Layout, written: list[list[Piece]]) -> None:
    """Each tensor's checksum is joined from those of the pieces, which must cover it exactly."""
    by_offset = {piece.offset: piece for pieces in written for piece in pieces if piece.size}
    for name, start in layout.offsets().items():
        first, end = layout.entries[name]["data_offsets"]
        whole = Piece(start, 0, zlib.crc32(b""))
        while whole.size < end - first and (piece := by_offset.get(start + whole.size)):
            whole = _joined(whole, piece)
        if whole.size != end - first:
            raise _Abandoned(f"their shards do not make up {name}")
        layout.checksums[name] = f"{whole.crc:08x}"
    with path.open("r+b") as file:
        file.write(layout.header())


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
