"""CSV and TSV as spreadsheets and people save them: any usual separator, titles above the header, blank rows."""

import csv
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from modelzoo.common.text_files import MAX_LINE_CHARS
from modelzoo.data_preprocessing.options import Options
from modelzoo.data_preprocessing.reading.fields import Place, Record, RecordFile, column_key
from modelzoo.data_preprocessing.reading.reader import Reader
from modelzoo.data_preprocessing.reading.table_header import SAMPLE_LINES, HeaderSearch, is_position
from modelzoo.errors import InputError

TABLE_KINDS = (".csv", ".tsv")

_EXCEL_HINT = re.compile("sep=.[,;\t]*\n")


class Table(RecordFile):
    """A table, with a header or without.

    The header is known by `expected`, the usual names of columns, and by `chosen`, which maps each flag that names
    columns to what the user gave for it: names, or positions from 1. Without a header, a column's name is its position.
    """

    free_text: str | None = None  # what `records` passes to `rows`

    def __init__(
        self, reader: Reader, path: Path, expected: Sequence[str], chosen: Mapping[str, Sequence[str]] = {}
    ) -> None:
        super().__init__(reader, path)
        csv.field_size_limit(MAX_LINE_CHARS)
        start = self._start()
        has_hint = bool(_EXCEL_HINT.fullmatch(start[0])) and any(map(str.strip, start[1:]))
        if has_hint:
            start[0] = "\n"
        search = HeaderSearch(path, start, reader.options, expected, chosen)
        self.separator, self.header_line, self.columns = search.find()
        self._first_line = self.header_line or (2 if has_hint else 1)
        self._name_columns_apart(search.known)
        if self.header_line > 1:
            reader.counts["lines above the header"] += self.header_line - 1
        self._spaced = self._has_spaces_after_separators(start)
        if reader.options.quoting == "auto":
            self.quoted = self.separator != "\t" or self._quotes_wrap_cells()
        else:
            self.quoted = reader.options.quoting == "csv"
        header = f"its header on line {self.header_line}" if self.header_line else "no header"
        self.form = f"a table with {self.separator!r} between cells and {header}"

    def _start(self) -> list[str]:
        file = self.reader.open(self.path)
        lines = [line for _, line in islice(file.lines(), SAMPLE_LINES)]
        if not any(map(str.strip, lines)):
            raise InputError(f"{self.path} is empty, or begins with {SAMPLE_LINES} blank lines. Remove it, or them.")
        if "\0" in lines[0] and (fault := file.fault(lines[0])):
            raise InputError(f"{self.path}:1: {fault[1]}")
        return lines

    def _has_spaces_after_separators(self, start: list[str]) -> bool:
        if self.separator == "\t":
            return False
        if self.header_line:
            return f"{self.separator} " in start[self.header_line - 1]
        return all(line.count(f"{self.separator} ") == line.count(self.separator) for line in start)

    def _name_columns_apart(self, known: set[str]) -> None:
        """Rows are dictionaries, so a column whose name is taken goes by its position."""
        keys = [column_key(name) for name in self.columns]
        seen = set()
        for at, key in enumerate(keys):
            if key in seen and key in known:
                name = self.columns[at]
                raise InputError(f"{self.path}:{self.header_line}: two columns are called {name!r}. Rename one.")
            if key in seen:
                self.columns[at] = f"column {at + 1}"
            seen.add(key)

    def find(self, *names: str) -> str | None:
        """A number that is no column's name is a position."""
        positions = (int(name) for name in names if is_position(name.strip()))
        by_position = (self.columns[position - 1] for position in positions if 1 <= position <= len(self.columns))
        return super().find(*names) or next(by_position, None)

    def _lines(self) -> Iterator[str]:
        return (line for _, line in islice(self.reader.open(self.path).lines(), self._first_line - 1, None))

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
                or (number == 0 and (self.header_line > 0 or '"\t"' in text))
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
        header = list(map(column_key, self.columns)) if self.header_line else None
        while True:
            number = self._first_line + parser.line_num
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
                others = "the header has" if self.header_line else "other rows have"
                self.reader.broken(self.path, number, f"the row has {len(cells)} cells and {others} {width}.{hint}")
            else:
                yield number, dict(zip(self.columns, cells, strict=True))

    def _records(self, used: Sequence[str]) -> Iterator[tuple[Place, Record]]:
        return self.rows(self.free_text)


def glue_rows(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each line's number and cells, from one of GLUE's TSV files, in which a quote is plain text."""
    reader = Reader(Options("classify", str(path), "", tokenizer="vocab_file", quoting="none"))
    return Table(reader, path, ("sentence", "sentence1")).rows()
