"""Questions on paragraphs: SQuAD's nested JSON, 1.1 or 2.0, or a record for each question."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from modelzoo.data_preprocessing.reading.fields import Place, Record, lone_surrogate
from modelzoo.data_preprocessing.reading.files import kind_of
from modelzoo.data_preprocessing.reading.json_files import read_json
from modelzoo.data_preprocessing.reading.reader import Reader
from modelzoo.data_preprocessing.reading.records import open_records
from modelzoo.data_preprocessing.wording import quoted
from modelzoo.errors import InputError

Paragraph = tuple[str, list[Record]]  # the context, and its questions as `_checked` gives them
Entry = tuple[Place, str, Any]  # a question's place, its id if it has none, and the question

FIELDS = ("id", "context", "question", "answers", "is_impossible")
FIRST_LINE_CHARS = 1 << 22

_START = re.compile(r"[0-9]{1,12}(\.0*)?")


def read_paragraphs(reader: Reader, path: Path) -> Iterator[Paragraph]:
    for context, entries in _paragraphs(reader, path):
        questions = []
        for place, fallback_id, entry in entries:
            try:
                questions.append(_checked(context, entry, fallback_id, reader.options.no_labels))
            except ValueError as error:
                reader.broken(path, place, str(error))
            except (KeyError, TypeError, AttributeError) as error:
                shape = "a question needs a context, a question, and answers with text and answer_start"
                reader.broken(path, place, f"{shape} ({error!r}).")
        if questions:
            yield context, questions


def _paragraphs(reader: Reader, path: Path) -> Iterable[tuple[Any, Iterable[Entry]]]:
    if kind_of(path) in (".jsonl", ".ndjson", ".parquet") or _is_json_lines(reader, path):
        file = open_records(reader, path)
        file.refuse_if_empty()
        if file.find("data") and not file.find("context"):
            return _whole_file(reader, path)
        if not (file.find("context") and file.find("question")):
            raise InputError(f"{path} has the fields {quoted(file.columns)}. Name them context, question and answers.")
        file.note("a question in each record")
        return _grouped(file.records([file.find(name) or name for name in FIELDS]))
    return _whole_file(reader, path)


def _is_json_lines(reader: Reader, path: Path) -> bool:
    """`datasets` writes JSON Lines under the ending .json, too."""
    first, _, rest = next(reader.open(path).blocks(FIRST_LINE_CHARS), "").lstrip().partition("\n")
    try:
        return bool(rest.strip()) and isinstance(json.loads(first), dict)
    except (ValueError, RecursionError):
        return False


def _whole_file(reader: Reader, path: Path) -> Iterable[tuple[Any, Iterable[Entry]]]:
    whole = read_json(reader, path)
    try:
        items = whole if isinstance(whole, list) else [whole] if "context" in whole else whole["data"]
        if items and "paragraphs" not in items[0] and "question" in items[0]:
            reader.note(path, "JSON; a question in each record")
            return _grouped([(f"record {number}", dict(item)) for number, item in enumerate(items, 1)])
        paragraphs = [paragraph for article in items for paragraph in article["paragraphs"]]
        reader.note(path, "SQuAD JSON")
        return [(paragraph["context"], _numbered(paragraph["qas"], at)) for at, paragraph in enumerate(paragraphs, 1)]
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} is not SQuAD JSON ({error!r}). Save it as data > paragraphs > context and qas, "
            "or as records with context, question and answers."
        ) from error


def _numbered(questions: Iterable[Any], paragraph: int) -> list[Entry]:
    return [
        (f"paragraph {paragraph}, question {number}", f"{paragraph}.{number}", question)
        for number, question in enumerate(questions, 1)
    ]


def _grouped(records: Iterable[tuple[Place, Record]]) -> Iterator[tuple[Any, Iterable[Entry]]]:
    """Neighbouring questions on one context make a paragraph."""
    lowered = ((place, {name.lower(): value for name, value in record.items()}) for place, record in records)
    paragraphs = groupby(lowered, lambda placed: placed[1].get("context"))
    for paragraph, (context, group) in enumerate(paragraphs, 1):
        yield context, [(place, f"{paragraph}.{number}", record) for number, (place, record) in enumerate(group, 1)]


def _answers(entry: Record) -> list[tuple[str, Any]] | None:
    """Each answer's text and start. There are none for an unanswerable question, and None if they are not given."""
    answers = entry.get("answers")
    if entry.get("is_impossible") is True:
        return []
    if answers is None or answers == {"text": None, "answer_start": None}:
        return None
    if isinstance(answers, dict):  # two lists side by side, or one answer
        texts, starts = answers["text"], answers["answer_start"]
        texts, starts = ([texts], [starts]) if isinstance(texts, str) else (texts, starts)
        if len(texts) != len(starts):
            raise ValueError("the answers' text and answer_start differ in length.")
        pairs = list(zip(texts, starts, strict=True))
    else:
        pairs = [(answer["text"], answer.get("answer_start")) for answer in answers]
    pairs = [(text, start) for text, start in pairs if text.strip()]
    return None if not pairs and entry.get("is_impossible") is False else pairs


def _checked(context: Any, entry: Record, fallback_id: str, no_labels: bool) -> Record:
    if not isinstance(context, str) or not isinstance(entry["question"], str):
        raise ValueError("the context and the question must both be text.")
    if problem := lone_surrogate(context) or lone_surrogate(entry["question"]):
        raise ValueError(problem)
    answers = None if no_labels else _answers(entry)
    start = -1
    if answers:
        text, given = answers[0]
        start = int(float(given)) if _START.fullmatch(str(given).strip()) else -1
        if start < 0 or not context.startswith(text, start):
            raise ValueError(f"the answer {text[:60]!r} is not at character {given} of its context. Mend answer_start.")
    question_id = entry.get("id", fallback_id)
    return {
        "id": question_id if isinstance(question_id, str | int | float | None) else str(question_id),
        "question": entry["question"],
        "answers": [text for text, _ in answers or []],
        "start": start,
        "is_labelled": answers is not None,
    }
