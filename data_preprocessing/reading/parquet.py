"""Records from Parquet, with the class names that Hugging Face `datasets` keeps in its metadata."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from modelzoo.data_preprocessing.reading.fields import Place, Record, RecordFile
from modelzoo.data_preprocessing.reading.reader import Reader
from modelzoo.errors import InputError, import_extra
from modelzoo.os_errors import raise_if_unreadable

BATCH_ROWS = 256


class ParquetRecords(RecordFile):
    """Reads the columns in use and those of text, a batch of rows at a time."""

    form = "Parquet"

    def __init__(self, reader: Reader, path: Path) -> None:
        super().__init__(reader, path)
        self._arrow = import_extra("pyarrow", f"Reading {path}")
        parquet = import_extra("pyarrow.parquet", f"Reading {path}")
        reader.begin(path)
        with self._reading():
            self._file = parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
            self._schema = self._file.schema_arrow
        self.columns = self._schema.names

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (self._arrow.ArrowException, OSError, UnicodeError) as error:
            raise_if_unreadable(self.path, error)
            raise InputError(f"{self.path} is not a whole Parquet file ({error}). Fetch or save it again.") from error

    def class_names(self, column: str) -> list[str]:
        try:
            feature: Any = json.loads(self._schema.metadata[b"huggingface"])["info"]["features"][column]
            # A column of lists wraps its ClassLabel, in one of two ways.
            feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            return [str(name) for name in feature["names"]]
        except (LookupError, TypeError, ValueError, AttributeError, RecursionError):  # no names are given
            return []

    def _records(self, used: Sequence[str]) -> Iterator[tuple[Place, Record]]:
        text_types = (self._arrow.string(), self._arrow.large_string())
        columns = [field.name for field in self._schema if field.name in used or field.type in text_types]
        with self._reading():
            batches = self._file.iter_batches(BATCH_ROWS, columns=columns or None, use_threads=False)
            for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                yield f"row {number}", row
