"""Tagged words in CoNLL columns: the word first, the tag last, and a blank line between sentences."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from modelzoo.data_preprocessing.reading.reader import Reader
from modelzoo.data_preprocessing.spool import Documents
from modelzoo.data_preprocessing.tasks.base import LabelledTask, as_json
from modelzoo.data_preprocessing.writer import ShardWriter

Sentence = tuple[list[str], list[str]]


class Tagging(LabelledTask):
    kinds = (".conll", ".iob", ".bio", ".txt", ".tsv")

    def read(self, reader: Reader, source: Path) -> Iterator[tuple[Sentence, int]]:
        return ((sentence, sum(map(len, sentence[0]))) for sentence in self._sentences(reader, source) if sentence[0])

    def _sentences(self, reader: Reader, source: Path) -> Iterator[Sentence]:
        file = reader.open(source)
        words: list[str] = []
        tags: list[str] = []
        for number, line in file.lines():
            line = line.strip(" \t\n")
            cells = re.split(" *\t[ \t]*" if "\t" in line else " +", line)
            if fault := file.fault(line):
                reader.broken(source, number, fault[1])
            elif self.options.no_labels:  # one sentence on each line
                yield line.split(), []
            elif not line or cells[0] == "-DOCSTART-":
                yield words, tags
                words, tags = [], []
            elif not words and line.startswith("# ") and (len(cells) > 4 or "=" in line):
                reader.counts["comment lines"] += 1
            elif len(cells) < 2:
                reader.broken(source, number, f"{line[:40]!r} has no tag. For untagged sentences, pass --no_labels.")
            else:
                words.append(cells[0])
                tags.append(cells[-1])
        yield words, tags

    def encode(self, records: list[Sentence], counts: Counter[str]) -> Iterable[tuple[bytes, bool]]:
        encoded = iter(self.tokenize([" " + word for words, _ in records for word in words], counts))
        unknown = [self.tokenizer.roles.get("unk", self.tokenizer.pad_id)]  # a word must keep a place for its tag
        for words, tags in records:
            counts.update(f"label/{tag}" for tag in tags)
            pieces = [next(encoded) or unknown for _ in words]
            counts["dropped/tokens cut from long words"] += sum(max(0, len(word) + 2 - self.length) for word in pieces)
            yield as_json([words, tags, [word[: self.length - 2] for word in pieces]])

    def shape(self, documents: Documents, writer: ShardWriter) -> None:
        """A word's tag is on its first piece. A long sentence goes on in further rows."""
        ids = {label: index for index, label in enumerate(self.labels)}
        for words, tags, pieces in map(json.loads, documents):
            record, word = writer.add_record({"words": words}), 0
            writer.counts["words"] += len(words)
            while word < len(words):
                tokens: list[int] = []
                labels, starts = np.zeros(self.length, np.int32), np.zeros(self.length, np.uint8)
                while word < len(words) and len(tokens) + len(pieces[word]) <= self.length - 2:
                    labels[len(tokens) + 1], starts[len(tokens) + 1] = ids[tags[word]] if tags else -100, 1
                    tokens += pieces[word]
                    word += 1
                writer.add_row(**self.encoder_row(tokens), labels=labels, loss_mask=starts, record=np.int64(record))
                writer.counts["rows"] += 1
