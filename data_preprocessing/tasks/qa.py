"""Questions on paragraphs. A paragraph with its questions is one document, so a split never shares a paragraph."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from modelzoo.data_preprocessing.reading.files import one_format
from modelzoo.data_preprocessing.reading.json_files import JSON_KINDS
from modelzoo.data_preprocessing.reading.reader import Reader
from modelzoo.data_preprocessing.reading.squad import Paragraph, read_paragraphs
from modelzoo.data_preprocessing.spool import Documents
from modelzoo.data_preprocessing.tasks.base import EncoderTask, as_json
from modelzoo.data_preprocessing.writer import ShardWriter


class QuestionAnswering(EncoderTask):
    """Each row is a question and a window of its context, with the answer's first and last positions as labels."""

    kinds = (*JSON_KINDS, ".parquet")
    has_unanswerable = False

    def choose_files(self, files: list[Path]) -> list[Path]:
        return one_format(files, ((".json",), (".parquet",), JSON_KINDS))

    def read(self, reader: Reader, source: Path) -> Iterator[tuple[Paragraph, int]]:
        return ((paragraph, len(paragraph[0])) for paragraph in read_paragraphs(reader, source))

    def encode(self, records: list[Paragraph], counts: Counter[str]) -> Iterable[tuple[bytes, bool]]:
        for context, questions in records:
            encoding = self.tokenizer.backend.encode(context, add_special_tokens=False)
            asked = self.tokenize([entry["question"] for entry in questions], counts)
            longest = min(self.length // 3, self.room(2) - 1)
            counts["questions/unanswerable"] += sum(map(_is_unanswerable, questions))
            counts["questions/answered"] += sum(bool(entry["answers"]) for entry in questions)
            counts["dropped/tokens cut from long questions"] += sum(max(0, len(ids) - longest) for ids in asked)
            yield as_json([context, encoding.ids, encoding.offsets, questions, [ids[:longest] for ids in asked]])

    def survey_splits(self, counts: dict[str, Counter[str]]) -> None:
        """A test split in which no question has an answer withholds them, and says nothing of the data set."""
        telling = [own for split, own in counts.items() if split != "test" or own["questions/answered"]]
        self.has_unanswerable = any(own["questions/unanswerable"] for own in telling)

    def shape(self, documents: Documents, writer: ShardWriter) -> None:
        """A window without the whole answer points at position 0, which is [CLS]."""
        for context, tokens, spans, questions, asked in map(json.loads, documents):
            offsets = np.array(spans, np.int32).reshape(-1, 2)
            for entry, question in zip(questions, asked, strict=True):
                writer.counts["unanswerable questions"] += _is_unanswerable(entry)
                writer.counts["without a label"] += not entry.pop("is_labelled")
                start = entry.pop("start")
                record = writer.add_record(entry | {"context": context})
                answer = np.flatnonzero(
                    (offsets[:, 1] > start) & (offsets[:, 0] < start + len("".join(entry["answers"][:1])))
                )
                room, shift = self.room(2) - len(question), self.template(2).start_of(1, len(question))
                stride, found = min(self.options.doc_stride, room), False
                for first in range(0, max(len(tokens) - room, 0) + stride, stride):
                    window = tokens[first : first + room]
                    inside = len(answer) > 0 and first <= answer[0] and answer[-1] < first + len(window)
                    characters = np.full((self.length, 2), -1, np.int32)
                    characters[shift : shift + len(window)] = offsets[first : first + room]
                    labels = (answer[[0, -1]] - first + shift if inside else np.zeros(2)).astype(np.int32)
                    writer.add_row(
                        **self.encoder_row(question, window), labels=labels, offsets=characters, record=np.int64(record)
                    )
                    writer.counts["rows"] += 1
                    found |= inside
                writer.counts.update(
                    {"questions": 1, "answers that fit no window": bool(entry["answers"]) and not found}
                )

    def facts(self) -> dict[str, Any]:
        return super().facts() | {"has_unanswerable": self.has_unanswerable}


def _is_unanswerable(question: dict[str, Any]) -> bool:
    return question["is_labelled"] and not question["answers"]
