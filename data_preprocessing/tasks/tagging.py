"""Sentences with a tag for each word."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from modelzoo.console import log
from modelzoo.data_preprocessing.reading.conll import ConllFile, Sentence
from modelzoo.data_preprocessing.reading.files import kind_of, one_format
from modelzoo.data_preprocessing.reading.json_files import JSON_KINDS
from modelzoo.data_preprocessing.reading.reader import Reader
from modelzoo.data_preprocessing.reading.tagged_records import TaggedRecords
from modelzoo.data_preprocessing.spool import Documents
from modelzoo.data_preprocessing.tasks.base import as_json
from modelzoo.data_preprocessing.tasks.labelled import NO_LABEL, LabelledTask
from modelzoo.data_preprocessing.writer import ShardWriter

FORMATS = (
    (".conll", ".iob", ".bio", ".txt", ".tsv"),
    (".conllu", ".iob2", ".bioes"),
    (".train", ".dev", ".test", ".testa", ".testb"),  # CoNLL-2003's eng.train
    (".parquet",),
    JSON_KINDS,
)
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e)\b", re.IGNORECASE)


class Tagging(LabelledTask):
    """Tags are kept as they are spelled, whatever their scheme."""

    kinds = tuple(kind for kinds in FORMATS for kind in kinds)

    def choose_files(self, files: list[Path]) -> list[Path]:
        raw_texts = {file.with_suffix(".txt") for file in files if file.suffix == ".conllu"}  # a treebank has both
        data = [file for file in files if file not in raw_texts and not _ABOUT_THE_DATA.match(file.name)]
        return one_format(data, FORMATS)

    def read(self, reader: Reader, source: Path) -> Iterator[tuple[Sentence, int]]:
        if kind_of(source) in (*JSON_KINDS, ".parquet"):
            records = TaggedRecords(reader, source, self.is_test(source))
            self.declare(records.class_names)
            sentences = records.sentences()
        else:
            sentences = ConllFile(reader, source, self.is_test(source)).sentences()
        return ((sentence, sum(map(len, sentence[0]))) for sentence in sentences)

    def encode(self, records: list[Sentence], counts: Counter[str]) -> Iterable[tuple[bytes, bool]]:
        encoded = iter(self.tokenize([" " + word for words, _ in records for word in words], counts))
        unknown = [self.tokenizer.roles.get("unk", self.tokenizer.pad_id)]  # a word must keep a place for its tag
        room = self.room(1)
        for words, tags in records:
            counts.update(f"label/{tag}" for tag in tags)
            pieces = [next(encoded) or unknown for _ in words]
            counts["dropped/tokens cut from long words"] += sum(max(0, len(word) - room) for word in pieces)
            yield as_json([words, tags, [word[:room] for word in pieces]])

    def survey(self, counts: Counter[str]) -> None:
        super().survey(counts)
        if self.labels and not self.given and all(map(str.isdecimal, self.labels)):
            log.warning("The tags are numbers, so entities cannot be scored. Name them, in order, with --labels.")

    def shape(self, documents: Documents, writer: ShardWriter) -> None:
        """A word's tag is on its first piece. A long sentence goes on in further rows."""
        room, shift = self.room(1), self.template(1).start_of(0)
        for words, tags, pieces in map(json.loads, documents):
            record, word = writer.add_record({"words": words}), 0
            writer.counts.update({"words": len(words), "without a label": not tags})
            ids = [self.label_ids[tag] for tag in tags]
            self.count_written(writer, ids)
            while word < len(words):
                tokens: list[int] = []
                labels, starts = np.zeros(self.length, np.int32), np.zeros(self.length, np.uint8)
                while word < len(words) and len(tokens) + len(pieces[word]) <= room:
                    labels[shift + len(tokens)] = ids[word] if tags else NO_LABEL
                    starts[shift + len(tokens)] = 1
                    tokens += pieces[word]
                    word += 1
                writer.add_row(**self.encoder_row(tokens), labels=labels, loss_mask=starts, record=np.int64(record))
                writer.counts["rows"] += 1
