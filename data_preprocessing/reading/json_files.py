"""Records from JSON Lines or a JSON array."""

import json
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from modelzoo.data_preprocessing.reading.fields import Place, Record, RecordFile
from modelzoo.data_preprocessing.reading.reader import Reader
from modelzoo.errors import InputError

JSON_KINDS = (".jsonl", ".ndjson", ".json")
MAX_JSON_CHARS = 200_000_000
SAMPLE_RECORDS, SAMPLE_CHARS = 1000, 1 << 20  # the start of a file, whose keys are taken for its columns


def read_json(reader: Reader, path: Path) -> Any:
    """A file that is one JSON value."""
    parts, size = [], 0
    for block in reader.open(path).blocks():
        if (size := size + len(block)) > MAX_JSON_CHARS:
            raise InputError(
                f"{path} is over the limit of {MAX_JSON_CHARS:,} characters for one JSON value. "
                "Save it as JSON Lines, with a record on each line."
            )
        parts.append(block)
    try:
        return json.loads("".join(parts))
    except json.JSONDecodeError as error:
        cause = f"{error.msg}, column {error.colno}"
        raise InputError(f"{path}:{error.lineno}: this is not valid JSON ({cause}). Mend it.") from error
    except RecursionError as error:
        raise InputError(f"{path} nests deeper than Python's limit of about 1,000 levels. Flatten it.") from error
    except ValueError as error:
        raise InputError(f"{path} holds a number over Python's limit of 4,300 digits. Put it in quotes.") from error


def _no_repeated_keys(pairs: list[tuple[str, Any]]) -> Record:
    record = dict(pairs)
    if len(record) < len(pairs) and any(record[key] != value for key, value in pairs):
        raise ValueError("a key appears twice with different values")
    return record


class JsonRecords(RecordFile):
    """The columns are the keys of the first records. The records can be read once."""

    form = "JSON"

    def __init__(self, reader: Reader, path: Path) -> None:
        super().__init__(reader, path)
        self._chars = 0
        self._rest = self._objects()
        self._sample: deque[tuple[Place, Record]] = deque()
        for entry in self._rest:
            self._sample.append(entry)
            if len(self._sample) >= SAMPLE_RECORDS or self._chars >= SAMPLE_CHARS:
                break
        self.columns = list(dict.fromkeys(name for _, record in self._sample for name in record))

    def _records(self, used: Sequence[str]) -> Iterator[tuple[Place, Record]]:
        while self._sample:
            yield self._sample.popleft()
        yield from self._rest

    def _objects(self) -> Iterator[tuple[Place, Record]]:
        for place, value in self._values():
            if isinstance(value, dict):
                yield place, value
            else:
                self.reader.broken(self.path, place, f"the record is a JSON {type(value).__name__}, not an object.")

    def _values(self) -> Iterator[tuple[Place, Any]]:
        file, is_first = self.reader.open(self.path), True
        decode = json.JSONDecoder(object_pairs_hook=_no_repeated_keys).decode
        for number, line in file.lines():
            if line.isspace():
                continue
            if is_first and (line.lstrip().startswith("[") or line.strip() == "{"):  # one value, not JSON Lines
                whole = read_json(self.reader, self.path)
                for index, value in enumerate(whole if isinstance(whole, list) else [whole], 1):
                    yield f"record {index}", value
                return
            is_first = False
            self._chars += len(line)
            if fault := file.fault(line):
                self.reader.broken(self.path, number, fault[1])
                continue
            try:
                value = decode(line.removeprefix("\ufeff"))  # files joined end to end leave a mark in the middle
            except (ValueError, RecursionError) as error:
                cause = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
                self.reader.broken(self.path, number, f"the line is not one JSON object ({cause}).")
                continue
            del line  # it may be tens of megabytes
            yield number, value
