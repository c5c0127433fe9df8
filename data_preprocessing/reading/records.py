"""Opening a file of records, whatever its format."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from modelzoo.data_preprocessing.reading.fields import RecordFile, text_problem
from modelzoo.data_preprocessing.reading.files import kind_of
from modelzoo.data_preprocessing.reading.json_files import JSON_KINDS, JsonRecords
from modelzoo.data_preprocessing.reading.parquet import ParquetRecords
from modelzoo.data_preprocessing.reading.reader import Reader
from modelzoo.data_preprocessing.reading.tables import TABLE_KINDS, Table

RECORD_KINDS = (*JSON_KINDS, ".parquet", *TABLE_KINDS)


def open_records(
    reader: Reader, path: Path, usual: Sequence[str] = (), chosen: Mapping[str, Sequence[str]] = {}
) -> RecordFile:
    """By the file's ending, and else as JSON. A table finds its header by `usual` and `chosen`: see `Table`."""
    if kind_of(path) == ".parquet":
        return ParquetRecords(reader, path)
    if kind_of(path) in TABLE_KINDS:
        return Table(reader, path, usual, chosen)
    return JsonRecords(reader, path)


def read_texts(reader: Reader, path: Path) -> Iterator[str]:
    """The field `--text_key` of each record."""
    key = reader.options.text_key
    file = open_records(reader, path, ["text"] if key.isdecimal() else [], {"text_key": [key]})
    name = file.find(key) or key
    file.note(f"a document from each record's {name!r}")
    for place, record in file.records([name]):
        if problem := text_problem(record, name, "text_key"):
            reader.broken(path, place, problem)
        else:
            yield record[name]
