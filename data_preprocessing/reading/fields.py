"""What tables, JSON and Parquet files share: records with named fields."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from modelzoo.data_preprocessing.reading.reader import Reader
from modelzoo.data_preprocessing.wording import quoted
from modelzoo.errors import InputError

Record = dict[str, Any]
Place = int | str  # a line number, or words such as "row 3"

UNREAD = "dropped/values of the unread field "
MAX_UNREAD_FIELDS = 100  # of a file are counted by name

_LETTER = re.compile(r"[^\W\d_]")
_IDENTIFIER = re.compile(r"(?i:|unnamed: \d+|index|idx|[gu]?uid|qid\d?|(.*[\s_.-])?id)|.*[a-z]I[dD]")


def column_key(name: str) -> str:
    """Names match whatever their case, spacing and underscores."""
    return re.sub(r"[\s_\-\ufeff\u200b]+", "", str(name)).casefold()


@lru_cache(1024)
def is_identifier(name: str) -> bool:
    """Whether a column of this name numbers the records."""
    return bool(_IDENTIFIER.fullmatch(name))


def lone_surrogate(text: str) -> str | None:
    try:
        text.encode()  # several times as fast as a search
    except UnicodeEncodeError as error:
        return f"the text holds half of a character, \\u{ord(text[error.start]):04x}."
    return None


def text_problem(record: Record, name: str, flag: str) -> str | None:
    """Why the field gives no text. `flag` is the one that names the field."""
    if name not in record:
        return f"the record has no {name!r}, only {quoted(record) or 'nothing'}. Set --{flag}."
    value = record[name]
    if not isinstance(value, str):
        kind = "null" if value is None else f"a {type(value).__name__}"
        return f"{name!r} is {kind}, not text. Mend it, or name another field with --{flag}."
    return lone_surrogate(value)


def with_names(record: Record, names: Sequence[str]) -> Record:
    """The record with its fields spelled as in `names`."""
    if missing := {column_key(name): name for name in names if name not in record}:
        return {missing.get(column_key(name), name): value for name, value in record.items()}
    return record


class RecordFile:
    """One file of records. A subclass finds the `columns` and gives `_records`."""

    form: str  # such as "JSON", for the summary
    columns: list[str]

    def __init__(self, reader: Reader, path: Path) -> None:
        self.reader, self.path = reader, path
        self._unread: set[str] = set()

    def find(self, *names: str) -> str | None:
        """The file's spelling of the first of these names that it has."""
        keys = [column_key(column) for column in self.columns]
        for name in names:
            if name in self.columns:
                return name
            if column_key(name) in keys:
                return self.columns[keys.index(column_key(name))]
        return None

    def refuse_if_empty(self) -> None:
        if not self.columns:
            raise InputError(f"{self.path} holds no records. Remove it.")

    def class_names(self, column: str) -> list[str]:
        """What the numbers in a column stand for, where the file says so."""
        return []

    def note(self, layout: str) -> None:
        self.reader.note(self.path, f"{self.form}; {layout}")

    def records(self, used: Sequence[str]) -> Iterator[tuple[Place, Record]]:
        """Each record and its place. Text in fields other than `used` is counted as dropped."""
        counts, names = self.reader.counts, set(used)
        for place, record in self._records(used):
            if record.keys() == names:
                yield place, record
                continue
            record, broken = with_names(record, used), counts["dropped/broken"]
            yield place, record
            if counts["dropped/broken"] == broken:  # or else the whole record has been counted
                self.count_unread(record, used)

    def count_unread(self, record: Record, used: Sequence[str]) -> None:
        for name, value in record.items():
            if name not in used and isinstance(value, str) and _LETTER.search(value) and not is_identifier(name):
                if len(self._unread) < MAX_UNREAD_FIELDS:
                    self._unread.add(name)
                self.reader.counts[UNREAD + (quoted([name]) if name in self._unread else "of another name")] += 1

    def _records(self, used: Sequence[str]) -> Iterator[tuple[Place, Record]]:
        raise NotImplementedError
