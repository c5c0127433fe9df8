"""Images and masks in Parquet or JSON Lines, where Hugging Face `datasets` saves each as its `bytes` and `path`."""

import base64
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from modelzoo.data_preprocessing.images.decoding import BrokenPair, File
from modelzoo.data_preprocessing.options import Options
from modelzoo.data_preprocessing.reading.fields import RecordFile, column_key
from modelzoo.data_preprocessing.reading.reader import Preview, Reader
from modelzoo.data_preprocessing.reading.records import open_records
from modelzoo.data_preprocessing.wording import quoted
from modelzoo.errors import InputError

RECORD_KINDS = (".parquet", ".jsonl", ".ndjson", ".json")
SAMPLE_RECORDS = 16

_IMAGE_NAMES = ("image", "img", "pixelvalues")
_MASK_NAMES = ("mask", "masks", "label", "labels", "annotation", "segmentation", "segmentationmask", "gt")


class Pair(NamedTuple):
    name: str
    image: File
    mask: File | None = None


def read_pairs(reader: Reader, path: Path) -> Iterator[Pair]:
    columns = _columns(reader.options, path)
    file = open_records(reader, path)
    file.note(", ".join(f"{role} from {name!r}" for role, name in zip(("images", "masks"), columns, strict=False)))
    for number, (place, record) in enumerate(file.records(columns)):
        try:
            files = [File(f"{path}:{place}: {name!r}", _content(record.get(name), name, path)) for name in columns]
        except BrokenPair as error:
            reader.broken(path, place, str(error))
            continue
        name = Path(str(record[columns[0]].get("path") or "")).stem
        yield Pair(name or f"{path.stem}_{number}", *files)


def linked_files(options: Options, path: Path) -> Iterator[Path]:
    """The files that records name instead of holding. They are part of the input."""
    columns = _columns(options, path)
    for _, record in open_records(Preview(options), path).records(columns):
        for cell in (record.get(name, {}) for name in columns):
            if _is_picture(cell) and not cell["bytes"] and (linked := _linked_file(cell, path)):
                yield linked


def _is_picture(cell: Any) -> bool:
    return isinstance(cell, dict) and cell.keys() == {"bytes", "path"}


def _columns(options: Options, path: Path) -> list[str]:
    """The column of images, and unless there are no labels, that of masks."""
    file = open_records(Preview(options), path)
    file.refuse_if_empty()
    sample = [record for _, record in islice(file.records(file.columns), SAMPLE_RECORDS)]
    pictures = [name for name in file.columns if any(_is_picture(record.get(name)) for record in sample)]
    if not pictures:
        raise InputError(
            f"{path} has no column of images, only {quoted(file.columns)}. Save it with the `Image` feature of "
            "`datasets`, or put the pictures in images/ and labels/."
        )
    others = [name for name in pictures if name != file.find(options.mask_column or "")]
    image = _choose(file, others, options.image_column, _IMAGE_NAMES, "--image_column")
    if options.no_labels:
        return [image]
    others = [name for name in pictures if name != image]
    if not others:
        raise InputError(f"{path} has no masks beside {image!r}. Pass --no_labels, or move the file out of the input.")
    return [image, _choose(file, others, options.mask_column, _MASK_NAMES, "--mask_column")]


def _choose(file: RecordFile, columns: list[str], given: str | None, usual: tuple[str, ...], flag: str) -> str:
    if given:
        found = [name for name in columns if name == file.find(given)]
    else:
        found = [name for name in columns if column_key(name) in usual] or columns
    if len(found) != 1:
        raise InputError(
            f"{file.path} has pictures in {quoted(columns) or 'one column'}. Name one of them with {flag}."
        )
    return found[0]


def _linked_file(cell: dict[str, Any], records: Path) -> Path | None:
    """A relative path starts at the file of records, or else where the job runs."""
    name = str(cell["path"] or "")
    try:
        return next((path for path in (records.parent / name, Path(name)) if path.is_file()), None)
    except OSError:  # such as a name that is too long
        return None


def _content(cell: Any, column: str, records: Path) -> bytes:
    if not _is_picture(cell):
        raise BrokenPair(f"{column!r} holds no picture.")
    if content := cell["bytes"]:
        try:
            return content if isinstance(content, bytes) else base64.b64decode(content, validate=True)
        except (ValueError, TypeError) as error:
            raise BrokenPair(f"the bytes of {column!r} are not Base64. Save the data as Parquet.") from error
    if linked := _linked_file(cell, records):
        return linked.read_bytes()
    raise BrokenPair(f"{column!r} names {cell['path']!r}, which is no file here. Put it there, or mend the path.")
