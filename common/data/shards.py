"""Random access to a folder of HDF5 shards, ours or the Cerebras Model Zoo's."""

import mmap
import os
import resource
import zlib
from bisect import bisect_right
from collections import OrderedDict
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any
from weakref import WeakSet

import h5py
import numpy as np

from modelzoo.common.data.manifest import (
    BLOCK_BYTES,
    checksum_path,
    damaged,
    fingerprint_of,
    read_assets,
    read_manifest,
)
from modelzoo.errors import InputError, MissingData, ModelZooError
from modelzoo.os_errors import raise_if_unreadable

MAX_OPEN_FILES = 128  # for each folder
DESCRIPTORS_PER_FILE = 2  # the map's and HDF5's
READS_BETWEEN_RELEASES = 256  # mapped pages count as a process's memory until it lets them go


class _Shard:
    """One file. Contiguous datasets are memory-mapped; each block of one of ours is checked when first read."""

    def __init__(self, path: Path, size: int | None) -> None:
        self.path = path
        self._checksums: np.ndarray | None = None
        if not path.is_file() or (size is not None and not checksum_path(path).is_file()):
            raise damaged(path, "it, or its .crc file, is missing")
        if size is not None:
            self._checksums = np.fromfile(checksum_path(path), "<u4")
            if path.stat().st_size != size or len(self._checksums) != -(-size // BLOCK_BYTES):
                raise damaged(path, f"it has {path.stat().st_size:,} bytes, and was written with {size:,}")
            self._checked = bytearray(len(self._checksums))
        self._file: Any = None
        self._arrays: dict[str, tuple[Any, int | None]] = {}

    def open(self) -> Any:
        if self._file is None:
            try:
                with self.path.open("rb") as file:
                    self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                self.check(0, 1)
                try:
                    self._file = h5py.File(self.path, "r", locking=False)  # some shared file systems have no locks
                except OSError:  # HDF5 refuses that if this process has the file open already, with its lock
                    self._file = h5py.File(self.path, "r")
            except InputError:
                raise
            except (OSError, ValueError) as error:
                raise_if_unreadable(self.path, error)
                raise damaged(self.path, "it is not a whole HDF5 file") from error
        return self._file

    def close(self) -> None:
        self._file, self._arrays = None, {}
        vars(self).pop("_map", None)

    def release(self) -> None:
        if self._file is not None:
            self._map.madvise(mmap.MADV_DONTNEED)

    def check(self, start: int, end: int) -> None:
        if self._checksums is not None:
            while (block := self._checked.find(0, start // BLOCK_BYTES, (end - 1) // BLOCK_BYTES + 1)) >= 0:
                if zlib.crc32(self._map[block * BLOCK_BYTES : (block + 1) * BLOCK_BYTES]) != self._checksums[block]:
                    raise damaged(self.path, f"the bytes from {block * BLOCK_BYTES:,} do not match their checksum")
                self._checked[block] = 1
                self.release()

    def check_all(self) -> None:
        self.open()
        self.check(0, len(self._map))

    def _array(self, name: str) -> tuple[Any, int | None]:
        if name not in self._arrays:
            dataset = self.open()[name]
            offset = dataset.id.get_offset() if dataset.chunks is None and dataset.dtype.kind in "biuf" else None
            array = dataset if offset is None else np.ndarray(dataset.shape, dataset.dtype, self._map, offset)
            self._arrays[name] = array, offset
        return self._arrays[name]

    def rows(self, name: str, start: int, end: int) -> np.ndarray:
        try:
            array, offset = self._array(name)
            if offset is not None and self._checksums is not None:
                self.check(offset + start * array.strides[0], offset + end * array.strides[0])
            return array[start:end]
        except ModelZooError:
            raise
        except (OSError, KeyError, TypeError, RuntimeError) as error:
            raise_if_unreadable(self.path, error)
            raise damaged(self.path, f"its dataset {name!r} cannot be read") from error


_folders_in_use: "WeakSet[Shards]" = WeakSet()


def _most_open_files() -> int:
    """One folder's share. All together take half of `ulimit -n`, which leaves the rest for loaders and checkpoints."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if limit == resource.RLIM_INFINITY:
        return MAX_OPEN_FILES
    share = limit // 2 // DESCRIPTORS_PER_FILE // len(_folders_in_use)
    return max(1, min(share, MAX_OPEN_FILES))


class Shards:
    """The rows of all files as one table. It may be used before and after a fork, and pickles without its files."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder).expanduser()
        self.manifest = read_manifest(self.folder)
        self.is_ours = "format_version" in self.manifest
        if self.is_ours:
            listed = self.manifest["shards"]
            self._shards = [_Shard(self.folder / Path(entry["name"]).name, entry["bytes"]) for entry in listed]
        else:
            self._shards = [_Shard(path, None) for path in sorted(self.folder.glob("*.h5"), key=str)]
        if not self._shards:
            raise MissingData(f"{self.folder} holds no shards (*.h5). Make them with `modelzoo preprocess`.")
        self._open: OrderedDict[int, None] = OrderedDict()
        self._pid, self._reads = os.getpid(), 0
        _folders_in_use.add(self)

        layouts = [self._layout(shard) for shard in (self._shards[:1] if self.is_ours else self._shards)]
        self.columns: dict[str, tuple[tuple[int, ...], np.dtype]] = layouts[0][1]  # without the first axis
        for shard, (_, columns) in zip(self._shards, layouts, strict=False):
            if columns != self.columns:
                raise InputError(
                    f"{shard.path} and {self._shards[0].path} hold different shapes. Keep one kind per folder."
                )
        sizes = [entry["rows"] for entry in listed] if self.is_ours else [rows for rows, _ in layouts]
        self._starts = list(accumulate(sizes, initial=0))

    @staticmethod
    def _layout(shard: _Shard) -> tuple[int, dict[str, Any]]:
        file = shard.open()
        try:
            if "example_0" in file:
                return int(file.attrs.get("n_examples", len(file))), {}
            datasets = {name: item for name, item in file.items() if isinstance(item, h5py.Dataset) and item.ndim}
            rows = len(next(iter(datasets.values()), ()))
            return rows, {name: (item.shape[1:], item.dtype) for name, item in datasets.items()}
        finally:
            shard.close()

    def __len__(self) -> int:
        return self._starts[-1]

    def __reduce__(self) -> tuple[Any, ...]:
        return Shards, (self.folder,)

    @property
    def task(self) -> str | None:
        return self.manifest.get("task")

    @cached_property
    def fingerprint(self) -> str:
        """Changes with the content, and not with the folder's name or times. Others' shards go by their sizes."""
        if self.is_ours:
            return fingerprint_of(checksum_path(shard.path).read_bytes() for shard in self._shards)
        return fingerprint_of(f"{shard.path.name} {shard.path.stat().st_size}".encode() for shard in self._shards)

    @cached_property
    def assets(self) -> dict[str, str]:
        return read_assets(self.folder)

    def _shard(self, index: int) -> _Shard:
        if self._pid != os.getpid():  # HDF5 handles do not survive a fork
            self._pid = os.getpid()
            while self._open:
                self._shards[self._open.popitem()[0]].close()
        if index not in self._open:
            while len(self._open) >= _most_open_files():
                self._shards[self._open.popitem(last=False)[0]].close()
            self._open[index] = None
        self._open.move_to_end(index)
        self._reads += 1
        if self._reads % READS_BETWEEN_RELEASES == 0:
            for other in self._open:
                self._shards[other].release()
        return self._shards[index]

    def _locate(self, row: int) -> tuple[int, int]:
        file = bisect_right(self._starts, row) - 1
        return file, row - self._starts[file]

    def take(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        taken = {name: np.empty((len(rows), *shape), dtype) for name, (shape, dtype) in self.columns.items()}
        for position, (file, row) in enumerate(map(self._locate, np.asarray(rows).tolist())):
            shard = self._shard(file)
            for name, column in taken.items():
                column[position] = shard.rows(name, row, row + 1)[0]
        return taken

    def span(self, name: str, start: int, end: int) -> np.ndarray:
        """Consecutive rows of one column, across files; shorter than asked at the end of the data."""
        parts, end = [np.empty((0, *self.columns[name][0]), self.columns[name][1])], min(end, len(self))
        while start < end:
            file, row = self._locate(start)
            parts.append(self._shard(file).rows(name, row, row + end - start))
            start += len(parts[-1])
        return np.concatenate(parts)

    def example(self, index: int) -> dict[str, Any]:
        """The arrays and attributes of one group, in shards that keep a group for each example."""
        file, row = self._locate(index)
        shard = self._shard(file)
        shard.check_all()  # groups are spread through the file
        try:
            group = shard.open()[f"example_{row}"]
            return dict(group.attrs) | {name: item[()] for name, item in group.items()}
        except (OSError, KeyError) as error:
            raise_if_unreadable(shard.path, error)
            raise damaged(shard.path, f"its example_{row} cannot be read") from error

    def verify(self) -> None:
        """Check every byte of our shards; read every row of others."""
        for index in range(len(self._shards) if self.is_ours else 0):
            self._shard(index).check_all()
        for start in range(0, 0 if self.is_ours else len(self), 1024 if self.columns else 1):
            for name in self.columns:
                self.span(name, start, start + 1024)
            if not self.columns:
                self.example(start)
