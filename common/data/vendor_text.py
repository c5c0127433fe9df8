"""The Cerebras Model Zoo's BERT CSV and T5 text folders, read line by line at random."""

import ast
import csv
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from modelzoo.common.data.manifest import read_manifest
from modelzoo.common.text_files import TextFile
from modelzoo.errors import InputError, MissingData

MAX_CELL_CHARS = 1 << 20
MAX_LIST_CHARS = 200_000_000  # of meta.dat or a vocabulary


def read_meta(folder: Path, columns: int) -> list[list[str]]:
    """The lines of the vendor's `meta.dat`, each of which ends in a count of samples."""
    read_manifest(folder)
    if not (folder / "meta.dat").is_file():
        raise MissingData(
            f"{folder} holds neither shards (*.h5) nor a meta.dat. Make shards with `modelzoo preprocess`."
        )
    entries = [line.split() for line in TextFile(folder / "meta.dat").text(MAX_LIST_CHARS).splitlines() if line.strip()]
    if not entries or any(len(entry) != columns or not entry[-1].isdigit() for entry in entries):
        raise InputError(f"{folder / 'meta.dat'}: expected lines of {columns - 1} file name(s) and a row count.")
    return entries


class Lines:
    """The first so many lines of several files. Only each line's offset is kept in memory."""

    def __init__(self, files: list[tuple[Path, int]], header: bool = False) -> None:
        self.paths, self._offsets, self.headers = [path for path, _ in files], [], []
        for path, wanted in files:
            if not path.is_file():
                raise InputError(f"{path} is listed in meta.dat, but is missing.")
            with path.open("rb") as file:
                self.headers.append(_decoded(file.readline(), f"{path}:1") if header else "")
                ends = file.tell() + np.cumsum([0, *map(len, file)])
            if len(ends) - 1 < wanted:
                raise InputError(f"{path} has {len(ends) - 1} rows, but meta.dat says {wanted}. Correct one of them.")
            self._offsets.append(ends[: wanted + 1])
        self._starts, self._first_line = np.cumsum([0, *(wanted for _, wanted in files)]), 1 + header

    def __len__(self) -> int:
        return int(self._starts[-1])

    def line(self, index: int) -> tuple[str, str, str]:
        """The line, its file's header, and `file:line`."""
        number = int(self._starts.searchsorted(index, "right")) - 1
        row = index - self._starts[number]
        start, end = self._offsets[number][row : row + 2]
        where = f"{self.paths[number]}:{row + self._first_line}"
        with self.paths[number].open("rb") as file:
            file.seek(start)
            return _decoded(file.read(end - start), where).rstrip("\r\n"), self.headers[number], where


def _decoded(line: bytes, where: str) -> str:
    try:
        return line.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{where}: the line is not UTF-8. Save the file as UTF-8.") from error


def literal(cell: str) -> list[Any]:
    """A Python list literal, parsed and never evaluated."""
    value = ast.literal_eval(cell) if len(cell) < MAX_CELL_CHARS else None
    if not isinstance(value, list):
        raise ValueError(f"{cell[:40]!r} is not a list")
    return value


class CsvTable:
    """A CSV folder with the methods of `Shards`. `convert` turns one row's cells into its arrays."""

    task = None
    manifest: dict[str, Any] = {}

    def __init__(
        self, folder: Path, convert: Callable[[dict[str, str]], dict[str, Any]], assets: dict[str, str]
    ) -> None:
        self.lines = Lines([(folder / name, int(rows)) for name, rows in read_meta(folder, 2)], header=True)
        self.convert, self.assets = convert, assets
        self.columns = {name: (x.shape[1:], x.dtype) for name, x in self.take(np.zeros(1, int)).items()}

    def __len__(self) -> int:
        return len(self.lines)

    def take(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        samples = []
        for row in rows:
            line, header, where = self.lines.line(row)
            try:
                names, cells = csv.reader([header, line])
                samples.append(self.convert(dict(zip(names, cells, strict=True))))
            except (ValueError, SyntaxError, KeyError, TypeError, RecursionError, MemoryError, csv.Error) as error:
                raise InputError(f"{where}: the row cannot be read ({type(error).__name__}: {error}).") from error
        return {name: np.array([sample[name] for sample in samples]) for name in samples[0]}


def read_vocabulary(path: str | None, key: str) -> list[str]:
    """The tokens of a file that has one on each line. `key` is the params key that names it."""
    if path is None:
        raise InputError(f"This data has no tokenizer of its own, so {key} is needed. Add it.")
    file = Path(os.path.expandvars(path)).expanduser()
    if not file.is_file():
        raise MissingData(f"{key}: there is no file {file}. Check the path.")
    return TextFile(file).text(MAX_LIST_CHARS).rstrip("\n").split("\n")


def padded(values: Any, length: int, fill: int = 0) -> np.ndarray:
    """The values as an int32 row of that length."""
    if len(values) > length:
        raise ValueError(f"it has {len(values)} tokens, and max_sequence_length is {length}")
    row = np.full(length, fill, np.int32)
    row[: len(values)] = values
    return row


class MemoryTable:
    """Rows held in memory, with the methods of `Shards`."""

    task = None
    manifest: dict[str, Any] = {}
    assets: dict[str, str] = {}

    def __init__(self, rows: list[dict[str, Any]]) -> None:
        if not rows:
            raise InputError("The data has no usable rows. Check the files, and the sequence lengths.")
        self._arrays = {name: np.array([row[name] for row in rows]) for name in rows[0]}
        self.columns = {name: (array.shape[1:], array.dtype) for name, array in self._arrays.items()}

    def __len__(self) -> int:
        return len(next(iter(self._arrays.values())))

    def take(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        return {name: array[rows] for name, array in self._arrays.items()}
