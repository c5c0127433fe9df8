"""Named text fields from JSON Lines, a JSON array, Parquet or a table."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from modelzoo.data_preprocessing.reading.files import kind_of
from modelzoo.data_preprocessing.reading.reader import Reader
from modelzoo.data_preprocessing.reading.tables import Table, column_key
from modelzoo.errors import InputError, import_extra

JSON_KINDS = (".jsonl", ".ndjson", ".json")
RECORD_KINDS = (*JSON_KINDS, ".parquet", ".csv", ".tsv")
MAX_JSON_CHARS = 200_000_000

_SURROGATE = re.compile("[\ud800-\udfff]")


def read_json(reader: Reader, path: Path) -> Any:
    try:
        return json.loads(reader.open(path).text(MAX_JSON_CHARS))
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}:{error.lineno}: this is not valid JSON ({error.msg}, column {error.colno})."
        ) from error
    except RecursionError as error:
        raise InputError(f"{path} nests deeper than Python's limit of about 1,000 levels.") from error


def _json_records(reader: Reader, path: Path) -> Iterator[tuple[int | str, Any]]:
    file, first = reader.open(path), True
    for number, line in file.lines():
        if line.isspace():
            continue
        if first and (line.lstrip().startswith("[") or line.strip() == "{"):  # one JSON value, not JSON Lines
            whole = read_json(reader, path)
            yield from (
                (f"record {index}", item) for index, item in enumerate(whole if isinstance(whole, list) else [whole], 1)
            )
            return
        first = False
        if fault := file.fault(line):
            reader.broken(path, number, fault[1])
            continue
        try:
            # Files joined end to end leave a byte-order mark in the middle.
            record = json.loads(line.removeprefix("\ufeff"), object_pairs_hook=_no_repeated_keys)
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            reader.broken(path, number, f"the line is not one JSON object ({cause}).")
            continue
        del line  # it may be tens of megabytes
        yield number, record


def _no_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs) and any(record[key] != value for key, value in pairs):
        raise ValueError("a key appears twice with different values")
    return record


def _parquet_records(reader: Reader, path: Path, keys: Sequence[str]) -> Iterator[tuple[int | str, Any]]:
    arrow = import_extra("pyarrow", f"Reading {path}")
    reader.begin(path)
    try:
        file = import_extra("pyarrow.parquet", f"Reading {path}").ParquetFile(
            path, buffer_size=1 << 20, pre_buffer=False
        )
        names = file.schema_arrow.names
        columns = [name for name in names if column_key(name) in map(column_key, keys)]
        batches = file.iter_batches(256, columns=columns if len(columns) >= len(keys) else names, use_threads=False)
        yield from ((f"row {number}", row) for number, row in enumerate((r for b in batches for r in b.to_pylist()), 1))
    except (arrow.ArrowException, OSError) as error:
        raise InputError(f"{path} is not a whole Parquet file ({error}).") from error


def read_fields(reader: Reader, path: Path, keys: dict[str, str]) -> Iterator[list[str]]:
    """For each record, the text of each field. `keys` maps a field's name to the flag that changes it."""
    kind, names = kind_of(path), list(keys)
    records: Iterator[tuple[int | str, Any]]
    if kind == ".parquet":
        records = _parquet_records(reader, path, names)
    elif kind in (".csv", ".tsv"):
        records = Table(reader, path, names).rows()
    else:
        records = _json_records(reader, path)
    for where, record in records:
        if not isinstance(record, dict):
            reader.broken(path, where, f"the record is a JSON {type(record).__name__}, not an object.")
            continue
        if not all(name in record for name in names):
            loose = {column_key(name): value for name, value in record.items()}
            record = {name: loose[column_key(name)] for name in names if column_key(name) in loose} | record
        if problem := next(filter(None, (_problem(record, name, keys[name]) for name in names)), None):
            reader.broken(path, where, problem)
        else:
            yield [record[name] for name in names]


def _problem(record: dict[str, Any], name: str, flag: str) -> str | None:
    if name not in record:
        return f"the record has no {name!r}, only {', '.join(map(repr, list(record)[:8])) or 'nothing'}. Set --{flag}."
    value = record[name]
    if not isinstance(value, str):
        return f"{name!r} is {'null' if value is None else f'a {type(value).__name__}'}, not text."
    return lone_surrogate(value)


def lone_surrogate(text: str) -> str | None:
    match = None if text.isascii() else _SURROGATE.search(text)
    return match and f"the text holds half of a character, \\u{ord(match[0]):04x}."
