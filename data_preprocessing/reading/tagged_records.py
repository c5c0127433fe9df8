"""Tagged words as Hugging Face `datasets` saves them: a list of words and a list of tags in each record."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from modelzoo.data_preprocessing.reading.conll import Sentence
from modelzoo.data_preprocessing.reading.fields import Record, lone_surrogate
from modelzoo.data_preprocessing.reading.label_cells import class_name
from modelzoo.data_preprocessing.reading.reader import Reader
from modelzoo.data_preprocessing.reading.records import open_records
from modelzoo.data_preprocessing.wording import quoted
from modelzoo.errors import InputError

WORD_FIELDS = ("tokens", "words")
TAG_FIELDS = ("ner_tags", "tags", "labels", "ner", "upos", "pos_tags")
_WITHHELD = (-1, -100, None)


class TaggedRecords:
    """A JSON or Parquet file of sentences. `class_names` are its tags in order, where it names them."""

    def __init__(self, reader: Reader, path: Path, is_test: bool) -> None:
        options = reader.options
        self.file = open_records(reader, path)
        self.file.refuse_if_empty()
        has = f"{path} has the fields {quoted(self.file.columns)}."
        words = self.file.find(*([options.word_column] if options.word_column else WORD_FIELDS))
        if not words:
            raise InputError(f"{has} Name the one that lists the words with --word_column.")
        tags = self.file.find(*([options.tag_column] if options.tag_column else TAG_FIELDS))
        if not (tags or options.no_labels or is_test):
            raise InputError(f"{has} Name the one that lists the tags with --tag_column, or pass --no_labels.")
        self.words, self.tags = words, None if options.no_labels else tags
        self.class_names = self.file.class_names(self.tags) if self.tags else []

    def sentences(self) -> Iterator[Sentence]:
        self.file.note(f"words from {self.words!r}, " + (f"tags from {self.tags!r}" if self.tags else "no tags"))
        for place, record in self.file.records(list(filter(None, [self.words, self.tags]))):
            try:
                words = self._words(record)
                tags = self._tags(record.get(self.tags), len(words)) if self.tags else []
            except ValueError as error:
                self.file.reader.broken(self.file.path, place, str(error))
                continue
            if words:
                yield words, tags
            else:
                self.file.reader.counts["dropped/empty"] += 1

    def _words(self, record: Record) -> list[str]:
        words = record.get(self.words)
        if not isinstance(words, list) or not all(isinstance(word, str) for word in words):
            raise ValueError(f"{self.words!r} is not a list of words. Mend it, or set --word_column.")
        if problem := lone_surrogate("".join(words)):
            raise ValueError(problem)
        return words

    def _tags(self, tags: Any, length: int) -> list[str]:
        if not isinstance(tags, list) or len(tags) != length:
            raise ValueError(f"{self.tags!r} is not a list with a tag for each of the {length} words.")
        if all(tag in _WITHHELD for tag in tags):
            return []
        if any(tag in _WITHHELD or tag == "" or not isinstance(tag, str | int | float) for tag in tags):
            raise ValueError(f"{self.tags!r} lacks a tag for some of the words.")
        # A tag such as "-" is a part of speech, so only numbers go through `class_name`.
        return [tag if isinstance(tag, str) else class_name(tag, self.class_names) for tag in tags]
