"""CSV and TSV as spreadsheets and people save them: any usual separator, titles above the header, blank rows."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from modelzoo.common.text_files import MAX_LINE_CHARS
from modelzoo.data_preprocessing.options import Options
from modelzoo.data_preprocessing.reading.files import kind_of
from modelzoo.data_preprocessing.reading.reader import Reader
from modelzoo.errors import InputError

HEADER_WITHIN_LINES = 20


def column_key(name: str) -> str:
    """Names match whatever their case, spacing and underscores."""
    return re.sub(r"[\s_\-\ufeff\u200b]+", "", str(name)).casefold()


class Table:
    """The header is the first line that holds one of `expected`, the column names that the caller knows."""

    def __init__(self, reader: Reader, path: Path, expected: Sequence[str]) -> None:
        csv.field_size_limit(MAX_LINE_CHARS)
        self.reader, self.path = reader, path
        start = [line for _, line in islice(reader.open(path).lines(), HEADER_WITHIN_LINES)]
        known = set(map(column_key, expected))
        candidates = [
            (len(known & set(map(column_key, cells))), -number, len(cells), separator, cells)
            for number, line in enumerate(start)
            for separator in ("\t,;|" if kind_of(path) != ".csv" else ",;\t|")
            for cells in [
                next(
                    csv.reader(
                        [line.replace("\0", "").rstrip("\n")], delimiter=separator, skipinitialspace=separator != "\t"
                    ),
                    [],
                )
            ]
        ]
        matches, line, _, self.separator, cells = max(candidates, key=lambda item: item[:3], default=(0, 0, 0, ",", []))
        if not matches:
            first = next((line.strip() for line in start if line.strip()), "")
            if fault := reader.open(path).fault(first):
                raise InputError(f"{path}:1: {fault[1]}")
            found = f"Its first line is {first[:80]!r}." if first else "It is empty."
            raise InputError(
                f"{path}: no header line names a column such as {', '.join(expected[:3])}. {found} "
                "Add a header, or name the columns with the flags that --help lists."
            )
        self.header_line = 1 - line
        self.columns = [cell.strip() for cell in cells]
        while not self.columns[-1]:
            self.columns.pop()
        keys = [column_key(name) for name in self.columns]
        if repeated := [
            name for name, key in zip(self.columns, keys, strict=True) if key in known and keys.count(key) > 1
        ]:
            raise InputError(f"{path}:{self.header_line}: two columns are called {repeated[0]!r}. Rename one.")
        if self.header_line > 1:
            reader.counts["lines above the header"] += self.header_line - 1
        self._spaced = self.separator != "\t" and self.separator + " " in start[-line]
        quoting = reader.options.quoting
        self.quoted = quoting == "csv" or (quoting == "auto" and (self.separator != "\t" or self._quotes_wrap_cells()))

    def find(self, name: str) -> str | None:
        return next((column for column in self.columns if column_key(column) == column_key(name)), None)

    def _lines(self) -> Iterator[str]:
        return (line for _, line in islice(self.reader.open(self.path).lines(), self.header_line - 1, None))

    def _quotes_wrap_cells(self) -> bool:
        """GLUE's TSV has quotes as text; a spreadsheet's wraps cells in them. The whole file decides."""
        cell = r'(?:"(?:[^"]|"")*+"|[^"\t\n]*+)'
        record = re.compile(f"{cell}(?:\t{cell})*+\n?")
        needed, inside = False, False
        pending: list[str] = []
        for number, line in enumerate(self._lines()):
            if not pending and '"' not in line:
                continue
            pending.append(line)
            if (inside := inside ^ line.count('"') % 2 == 1) and len(pending) < 1000:
                continue
            rows_of_their_own = len(pending) > 1 and all(part.count("\t") >= len(self.columns) - 1 for part in pending)
            text, pending = "".join(pending), []
            if rows_of_their_own or not record.fullmatch(text):
                return False
            needed = (
                needed
                or not number
                or any(re.search('[",\t\n]', inner) for inner in re.findall(r'"((?:[^"]|"")*+)"', text))
            )
        return needed and not pending

    def rows(self, free_text: str | None = None) -> Iterator[tuple[int, dict[str, Any]]]:
        """In unquoted TSV with two columns, surplus tabs belong to the column `free_text`."""
        file, width = self.reader.open(self.path), len(self.columns)
        quoting: Any = csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE
        parser = csv.reader(
            self._lines(), delimiter=self.separator, quoting=quoting, strict=True, skipinitialspace=self._spaced
        )
        header, number = list(map(column_key, self.columns)), self.header_line
        while True:
            number = self.header_line + parser.line_num
            try:
                cells = next(parser)
            except StopIteration:
                return
            except csv.Error as error:
                self.reader.broken(
                    self.path, number, f"a quote is misplaced or never closed ({error}). Double quotes inside a cell."
                )
                continue
            while len(cells) > width and not cells[-1].strip():
                cells.pop()
            if not "".join(cells).strip() or list(map(column_key, cells)) == header:
                continue
            if len(cells) > width and width <= 2 and free_text and not self.quoted:
                at, surplus = self.columns.index(free_text), len(cells) - width
                cells[at : at + surplus + 1] = ["\t".join(cells[at : at + surplus + 1])]
            if fault := file.fault("".join(cells)):
                self.reader.broken(self.path, number, fault[1])
            elif len(cells) != width:
                hint = f" Put quotes around a cell that holds {self.separator!r}." if len(cells) > width else ""
                self.reader.broken(
                    self.path, number, f"the row has {len(cells)} cells and the header has {width}.{hint}"
                )
            else:
                yield number, dict(zip(self.columns, cells, strict=True))


def glue_rows(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each line's number and cells, from one of GLUE's TSV files, in which a quote is plain text."""
    reader = Reader(Options("classify", str(path), "", tokenizer="vocab_file", quoting="none"))
    return Table(reader, path, ("sentence", "sentence1")).rows()
