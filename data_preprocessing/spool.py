"""The encoded documents of one split, on disk between the two halves of a job."""

import hashlib
import json
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from modelzoo.files import sync, write_json

SECONDS_BETWEEN_COMMITS = 2.0
READ_BYTES = 1 << 22


class Encoded(NamedTuple):
    """One chunk's result. A long document may begin in an earlier chunk and end in a later one."""

    data: bytes
    ends: np.ndarray  # the offsets in `data` at which documents end
    counts: Counter[str]


class Spool:
    """Chunks are appended in order. What was committed survives a kill, and the rest is cut off on reopening."""

    def __init__(self, folder: Path, split: str) -> None:
        self._paths = [folder / f"{split}.{kind}" for kind in ("data", "ends", "json")]
        self.state: dict[str, Any] = {"chunks": 0, "bytes": 0, "documents": 0, "counts": {}}
        if self._paths[2].exists():
            self.state = json.loads(self._paths[2].read_text())
        self.counts = Counter(self.state["counts"])
        self._data, self._ends = (path.open("a+b") for path in self._paths[:2])
        self._data.truncate(self.state["bytes"])
        self._ends.truncate(8 * self.state["documents"])
        self._committed = time.monotonic()

    def append(self, encoded: Encoded) -> None:
        self._data.write(encoded.data)
        self._ends.write((encoded.ends.astype("<i8") + self.state["bytes"]).tobytes())
        self.counts.update(encoded.counts)
        for key, more in (("chunks", 1), ("bytes", len(encoded.data)), ("documents", len(encoded.ends))):
            self.state[key] += more
        if time.monotonic() - self._committed > SECONDS_BETWEEN_COMMITS:
            self.commit()

    def commit(self) -> None:
        for file in (self._data, self._ends):
            sync(file)
        write_json(self._paths[2], self.state | {"counts": self.counts})
        self._committed = time.monotonic()

    def documents(self) -> "Documents":
        self._data.flush()
        self._ends.flush()
        edges = np.concatenate([[0], np.fromfile(self._paths[1], "<i8")])
        return Documents(self._data.fileno(), edges[:-1], edges[1:])

    def close(self) -> None:
        self._data.close()
        self._ends.close()


class Documents:
    """A selection of a spool's documents, in some order. Only their offsets are in memory."""

    def __init__(self, descriptor: int, starts: np.ndarray, ends: np.ndarray) -> None:
        self._descriptor, self.starts, self.ends = descriptor, starts, ends

    def __len__(self) -> int:
        return len(self.starts)

    def select(self, chosen: np.ndarray) -> "Documents":
        return Documents(self._descriptor, self.starts[chosen], self.ends[chosen])

    def cut(self, at: int) -> tuple["Documents", "Documents"]:
        """The one document, as its first `at` bytes and the rest."""
        middle = self.starts + at
        return Documents(self._descriptor, self.starts, middle), Documents(self._descriptor, middle, self.ends)

    def read(self, start: int, end: int) -> bytes:
        return os.pread(self._descriptor, int(end - start), int(start))

    def pieces(self, start: int, end: int) -> Iterator[bytes]:
        for offset in range(start, end, READ_BYTES):
            yield self.read(offset, min(end, offset + READ_BYTES))

    def spans(self) -> Iterator[tuple[int, int]]:
        for first in range(0, len(self), 1 << 16):
            part = slice(first, first + (1 << 16))
            yield from zip(self.starts[part].tolist(), self.ends[part].tolist(), strict=True)

    def __iter__(self) -> Iterator[bytes]:
        return (b"".join(self.pieces(start, end)) for start, end in self.spans())

    def stream(self) -> Iterator[bytes]:
        """All of them end to end, in blocks of bounded size."""
        if np.array_equal(self.starts[1:], self.ends[:-1]):
            yield from self.pieces(self.starts[0], self.ends[-1])
            return
        block = bytearray()
        for piece in (piece for span in self.spans() for piece in self.pieces(*span)):
            block += piece
            if len(block) >= READ_BYTES:
                yield bytes(block)
                block.clear()
        yield bytes(block)

    def hashes(self, identity: Callable[[bytes], bytes]) -> np.ndarray:
        digests = np.empty(len(self), "S16")
        for index, span in enumerate(self.spans()):
            digest = hashlib.blake2b(digest_size=16)
            for number, piece in enumerate(self.pieces(*span)):
                digest.update(piece if number else identity(piece))
            digests[index] = digest.digest()
        return digests
