"""Writing rows into contiguous HDF5 shards of bounded size."""

import io
import json
from collections import Counter
from pathlib import Path
from typing import IO, Any

import h5py
import numpy as np

from modelzoo.common.data.manifest import block_checksums, checksum_path
from modelzoo.files import atomic

MAX_BUFFERED_BYTES = 1 << 26
FIRST_ROWS = 96


class ShardWriter:
    """A contiguous dataset needs its size up front, so rows wait in scratch files until a shard is full."""

    def __init__(self, folder: Path, scratch: Path, shard_bytes: int) -> None:
        folder.mkdir(exist_ok=True)
        self.folder, self._scratch, self._limit = folder, scratch, shard_bytes
        self.shards: list[dict[str, Any]] = []
        self.counts: Counter[str] = Counter()
        self.first_rows: dict[str, np.ndarray] = {}  # kept to show as an example
        self._columns: dict[str, tuple[IO[bytes], tuple[int, ...], np.dtype]] = {}
        self._examples: list[dict[str, Any]] = []
        self._records: IO[str] | None = None
        self._rows = self._bytes = self.records = 0

    def add(self, **columns: np.ndarray) -> None:
        """Append rows: each array has them along its first axis."""
        rows = len(next(iter(columns.values())))
        if rows and not self.first_rows:
            self.first_rows = {name: column[:FIRST_ROWS].copy() for name, column in columns.items()}
        row_bytes = sum(column[:1].nbytes for column in columns.values())
        start, capacity = 0, max(1, self._limit // max(1, row_bytes))
        while start < rows:
            taken = min(rows - start, capacity - self._rows)
            for name, column in columns.items():
                if name not in self._columns:
                    self._columns[name] = (self._scratch / f"{name}.rows").open("w+b"), column.shape[1:], column.dtype
                self._columns[name][0].write(np.ascontiguousarray(column[start : start + taken]).data)
            start, self._rows = start + taken, self._rows + taken
            if self._rows == capacity:
                self._flush()

    def add_row(self, **columns: Any) -> None:
        self.add(**{name: np.asarray(value)[None] for name, value in columns.items()})

    def add_example(self, **items: Any) -> None:
        """Append a group of arrays and text attributes, for examples that differ in shape."""
        self._examples.append(items)
        self._rows += 1
        self._bytes += sum(getattr(item, "nbytes", 0) for item in items.values())
        if self._bytes >= min(self._limit, MAX_BUFFERED_BYTES):
            self._flush()

    def add_record(self, record: dict[str, Any]) -> int:
        """Keep the text behind some rows in `records.jsonl`, for predictions and scoring. Returns its number."""
        self._records = self._records or (self.folder / "records.jsonl").open("w", encoding="utf-8")
        self._records.write(json.dumps(record) + "\n")
        self.records += 1
        return self.records - 1

    def _flush(self) -> None:
        path = self.folder / f"shard_{len(self.shards):05d}.h5"
        # Through a Python file, so that a full disk is an ordinary OSError; without times, so that bytes repeat.
        with atomic(path) as partial, io.FileIO(partial, "w+") as raw, h5py.File(io.BufferedRandom(raw), "w") as file:
            for name, (rows, shape, dtype) in self._columns.items():
                dataset = file.create_dataset(name, (self._rows, *shape), dtype, track_times=False)
                rows.seek(0)
                row_bytes = dtype.itemsize * int(np.prod(shape))
                step = max(1, (1 << 23) // row_bytes)
                for start in range(0, self._rows, step):
                    dataset[start : start + step] = np.frombuffer(rows.read(step * row_bytes), dtype).reshape(
                        -1, *shape
                    )
                rows.close()
            for index, example in enumerate(self._examples):
                group = file.create_group(f"example_{index}")
                for name, item in example.items():
                    if isinstance(item, str):
                        group.attrs[name] = item
                    else:
                        group.create_dataset(name, data=item, track_times=False)
            if self._examples or any(shape for _, shape, _ in self._columns.values()):
                file.attrs["n_examples"] = self._rows
        with atomic(checksum_path(path)) as partial:
            partial.write_bytes(block_checksums(path).tobytes())
        self.shards.append({"name": path.name, "rows": self._rows, "bytes": path.stat().st_size})
        self._columns, self._examples, self._rows, self._bytes = {}, [], 0, 0

    def finish(self) -> None:
        if self._rows:
            self._flush()
        if self._records:
            self._records.close()
