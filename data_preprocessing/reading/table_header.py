"""Finding a table's separator and header, or that it has no header, from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from modelzoo.data_preprocessing.options import Options
from modelzoo.data_preprocessing.reading.fields import column_key, is_identifier
from modelzoo.data_preprocessing.reading.files import kind_of
from modelzoo.data_preprocessing.wording import quoted
from modelzoo.errors import InputError

HEADER_WITHIN_LINES = 20
SAMPLE_LINES = 50
MAX_POSITION_DIGITS = 6

COLA_COLUMNS = ["source", "label", "mark", "sentence"]
_COLA_ROW = re.compile(r"[\w-]+\t[01]([.,]0)?\t[*?]*\t.+")
_NUMBER = re.compile(r"[-+]?[0-9]+([.,][0-9]+)?")
_WORD = re.compile(r"[^\W\d][\w-]*")


class Header(NamedTuple):
    separator: str
    line: int  # 0 where the table has none
    columns: list[str]


def is_position(name: str) -> bool:
    return name.isdecimal() and len(name) <= MAX_POSITION_DIGITS


class HeaderSearch:
    """Looks at a table's first lines. Where one could be either a header or a row, the user is asked to say which."""

    def __init__(
        self, path: Path, lines: list[str], options: Options, usual: Sequence[str], chosen: Mapping[str, Sequence[str]]
    ) -> None:
        self.path, self.lines, self.options = path, lines, options
        self.flags = " and ".join(f"--{flag}" for flag in chosen)
        self.chosen = [name.strip() for names in chosen.values() for name in names]
        # A number is no evidence of a header: any row may hold it.
        self.names = [name for name in (*self.chosen, *usual) if not is_position(name)]
        self.known = set(map(column_key, self.names))
        by_position = all(map(is_position, self.chosen))
        self.positions = list(map(int, self.chosen)) if by_position else []
        self.separators = ",;\t|" if kind_of(path) == ".csv" else "\t,;|"

    def find(self) -> Header:
        if self.options.header == "no":
            return self._no_header(*self._separator_and_width())
        if self.options.header == "auto" and (separator := next(filter(self._is_cola, self.separators), "")):
            return Header(separator, 0, list(COLA_COLUMNS))
        if self.positions:
            separator, width = self._separator_and_width()
            fits = all(1 <= position <= width for position in self.positions)
            if header := self._named_by_numbers(could_be_positions=fits):
                return header
            if fits:
                return self._at_positions(separator, width)
        if header := self._named(self.known):
            self._check_it_is_no_row(header)
            return header
        separator, width = self._separator_and_width()
        number, first = next((number, line) for number, line in enumerate(self.lines, 1) if line.strip())
        if self.options.header == "yes":
            return Header(separator, number, _cells(first, separator))
        if self.positions:
            raise InputError(f"{self.path} has {width} columns, counted from 1. Correct {self.flags}.")
        advice = f"Name the columns with {self.flags}: by name, or by position from 1" if self.flags else "Add one"
        raise InputError(
            f"{self.path}:{number}: no header line names a column such as {quoted(self.names[:3])}. "
            f"The first line is {first.strip()[:80]!r}. {advice}."
        )

    def _is_cola(self, separator: str) -> bool:
        """GLUE's one table without a header."""
        if "sentence" not in self.known:
            return False
        rows = filter(None, (_cells(line, separator) for line in self.lines))
        matches = [len(row) == len(COLA_COLUMNS) and _COLA_ROW.fullmatch("\t".join(row)) for row in rows]
        return bool(matches) and all(matches)

    def _named(self, known: set[str]) -> Header | None:
        """The first of the lines that hold the most known names."""

        def merit(header: Header) -> tuple[int, int, int]:
            return len(known & set(map(column_key, header.columns))), -header.line, len(header.columns)

        candidates = (
            Header(separator, number, _cells(line, separator))
            for number, line in enumerate(self.lines[:HEADER_WITHIN_LINES], 1)
            for separator in self.separators
        )
        best = max(candidates, key=merit)
        return best if merit(best)[0] else None

    def _named_by_numbers(self, could_be_positions: bool) -> Header | None:
        """A header whose names are the numbers that the user gave, such as the 0, 1, 2 that pandas writes."""
        header = self._named(set(self.chosen))
        if header is None or not set(self.chosen) <= set(header.columns):
            return None
        has_only_names = all(
            name.isdecimal() or column_key(name) in self.known or is_identifier(name) for name in header.columns
        )
        if could_be_positions or 0 in self.positions:
            return header if header.line == 1 and has_only_names else None
        return header

    def _check_it_is_no_row(self, header: Header) -> None:
        """A table without a header may have a class such as "review" or "quality", which is also a column's name."""
        matches = [at for at, name in enumerate(header.columns) if column_key(name) in self.known]
        if self.options.header == "yes" or len(matches) > 1 or len(header.columns) == 1:
            return
        rows = [_cells(line, header.separator) for line in self.lines]
        full = [len(row) == len(header.columns) and all(row) and row != header.columns for row in rows]
        at = matches[0]
        recurs = any(is_full and row[at] == header.columns[at] for row, is_full in zip(rows, full, strict=True))
        if recurs or sum(full[: header.line]) > 2:
            raise self._doubt(header)

    def _at_positions(self, separator: str, width: int) -> Header:
        """Whether the first row with all the chosen cells is a header."""
        rows = [_cells(line, separator) for line in self.lines]
        picked = [[row[position - 1] if position <= len(row) else "" for position in self.positions] for row in rows]
        first = next((index for index, cells in enumerate(picked[:HEADER_WITHIN_LINES]) if all(cells)), 0)
        header, names = Header(separator, first + 1, rows[first]), picked[first]
        is_known = [column_key(name) in self.known for name in names]
        if self.options.header == "yes" or all(is_known):
            return header
        columns_below = list(zip(*filter(all, picked[first + 1 :]), strict=True))
        recurs = any(name in column for name, column in zip(names, columns_below, strict=False))
        if recurs or any(map(_NUMBER.fullmatch, names)):
            return self._no_header(separator, width)
        stands_out = any(is_known) or any(all(map(_NUMBER.fullmatch, column)) for column in columns_below)
        are_words = all(map(_WORD.fullmatch, names))
        if stands_out and are_words:
            return header
        if stands_out or are_words:
            raise self._doubt(header)
        return self._no_header(separator, width)

    def _doubt(self, header: Header) -> InputError:
        by_position = "" if self.positions else f", and give {self.flags} as positions from 1"
        return InputError(
            f"{self.path}:{header.line}: {quoted(header.columns)} could be a header or a row. "
            f"If it is a header, pass --header yes. If not, pass --header no{by_position}."
        )

    def _no_header(self, separator: str, width: int) -> Header:
        return Header(separator, 0, [str(position) for position in range(1, width + 1)])

    def _separator_and_width(self) -> tuple[str, int]:
        """The separator that gives enough columns, and the same number of them most often."""

        def measure(separator: str) -> tuple[bool, float, bool, str, int]:
            quotes_are_text = separator == "\t" and self.options.quoting != "csv"
            parser = csv.reader(self.lines, delimiter=separator, skipinitialspace=separator != "\t")
            rows = [line.split("\t") for line in self.lines] if quotes_are_text else parser
            widths = Counter(len(row) for row in rows if "".join(row).strip()) or Counter([1])
            width, times = widths.most_common(1)[0]
            return width >= max(self.positions, default=2), times / widths.total(), width > 1, separator, width

        return max(map(measure, self.separators), key=lambda measures: measures[:3])[3:]


def _cells(line: str, separator: str) -> list[str]:
    parser = csv.reader([line.rstrip("\n")], delimiter=separator, skipinitialspace=separator != "\t")
    cells = [cell.strip() for cell in next(parser, [])]
    while cells and not cells[-1]:
        cells.pop()
    return cells
