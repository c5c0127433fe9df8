"""SQuAD JSON. A paragraph with all its questions is one document, so a split never shares a paragraph."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from modelzoo.data_preprocessing.reading.reader import Reader
from modelzoo.data_preprocessing.reading.records import lone_surrogate, read_json
from modelzoo.data_preprocessing.spool import Documents
from modelzoo.data_preprocessing.tasks.base import TextTask, as_json
from modelzoo.data_preprocessing.writer import ShardWriter
from modelzoo.errors import InputError

Paragraph = tuple[str, list[dict[str, Any]]]


class QuestionAnswering(TextTask):
    kinds, needs = (".json",), ("cls", "sep")

    def read(self, reader: Reader, source: Path) -> Iterator[tuple[Paragraph, int]]:
        try:
            paragraphs = [
                (p["context"], list(p["qas"]))
                for article in read_json(reader, source)["data"]
                for p in article["paragraphs"]
            ]
        except (KeyError, TypeError) as error:
            raise InputError(
                f"{source} is not SQuAD JSON: expected data > paragraphs > context and qas ({error!r})."
            ) from error
        for number, (context, questions) in enumerate(paragraphs, 1):
            kept = []
            for index, entry in enumerate(questions, 1):
                try:
                    kept.append(_checked(context, entry, f"{number}.{index}"))
                except (KeyError, TypeError, ValueError, AttributeError) as error:
                    problem = (
                        str(error) if isinstance(error, ValueError) else f"it is not a SQuAD question ({error!r})."
                    )
                    reader.broken(source, f"paragraph {number}, question {index}", problem)
            if kept:
                yield (context, kept), len(context)

    def encode(self, records: list[Paragraph], counts: Counter[str]) -> Iterable[tuple[bytes, bool]]:
        for context, questions in records:
            encoding = self.tokenizer.backend.encode(context, add_special_tokens=False)
            asked = self.tokenize([entry["question"] for entry in questions], counts)
            longest = self.length // 3
            counts["dropped/tokens cut from long questions"] += sum(max(0, len(ids) - longest) for ids in asked)
            yield as_json([context, encoding.ids, encoding.offsets, questions, [ids[:longest] for ids in asked]])

    def shape(self, documents: Documents, writer: ShardWriter) -> None:
        """A window without the whole answer points at [CLS]."""
        for context, tokens, spans, questions, asked in map(json.loads, documents):
            offsets = np.array(spans, np.int32).reshape(-1, 2)
            for entry, question in zip(questions, asked, strict=True):
                start = entry.pop("start")
                record = writer.add_record(entry | {"context": context})
                answer = np.flatnonzero(
                    (offsets[:, 1] > start) & (offsets[:, 0] < start + len("".join(entry["answers"][:1])))
                )
                room, shift = self.length - len(question) - 3, len(question) + 2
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


def _checked(context: str, entry: dict[str, Any], fallback_id: str) -> dict[str, Any]:
    answers = entry.get("answers") or []
    if problem := lone_surrogate(context) or lone_surrogate(entry["question"]):
        raise ValueError(problem)
    start = int(answers[0]["answer_start"]) if answers else -1
    if answers and (start < 0 or not context.startswith(answers[0]["text"], start)):
        raise ValueError(f"the answer {answers[0]['text']!r} is not at character {start} of its context.")
    texts = [answer["text"] for answer in answers]
    return {"id": entry.get("id", fallback_id), "question": entry["question"], "answers": texts, "start": start}
