"""A table of texts and labels."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from modelzoo.data_preprocessing.reading.reader import Reader
from modelzoo.data_preprocessing.reading.tables import Table
from modelzoo.data_preprocessing.spool import Documents
from modelzoo.data_preprocessing.tasks.base import LabelledTask, as_json
from modelzoo.data_preprocessing.writer import ShardWriter
from modelzoo.errors import InputError

TEXT_COLUMNS = [
    *(("sentence1", "sentence2"), ("question1", "question2"), ("premise", "hypothesis"), ("question", "sentence")),
    *(
        ("text_a", "text_b"),
        ("#1 String", "#2 String"),
        ("sentence",),
        ("text",),
        ("review",),
        ("comment",),
        ("message",),
    ),
]
LABEL_COLUMNS = (
    "gold_label",
    "label",
    "labels",
    "is_duplicate",
    "sentiment",
    "class",
    "category",
    "target",
    "quality",
    "score",
)
NO_LABEL = -100

Row = tuple[list[str], str | float | None]


class Classification(LabelledTask):
    kinds = (".tsv", ".csv")

    def _columns(self, table: Table) -> tuple[list[str], str | None]:
        options = self.options
        choices = [options.text_columns.split(",")] if options.text_columns else TEXT_COLUMNS
        texts = next((found for names in choices if all(found := [table.find(name) for name in names])), None)
        label = next(
            filter(None, map(table.find, [options.label_column] if options.label_column else LABEL_COLUMNS)), None
        )
        others = [column for column in table.columns if column != label]
        texts = texts or (others if len(others) == 1 and not options.text_columns else None)  # type: ignore[assignment]
        has = f"{table.path} has the columns {', '.join(table.columns)}."
        if not texts or len(texts) > 2:
            raise InputError(f"{has} Name the one or two that hold text with --text_columns.")
        # A test file may come without labels; any other must say so.
        unlabelled = options.no_labels or (
            not options.label_column and (len(table.columns) == len(texts) or "test" in table.path.name)
        )
        if label is None and not unlabelled:
            raise InputError(f"{has} Name the one with labels with --label_column, or pass --no_labels.")
        return list(map(str, texts)), None if options.no_labels else label

    def read(self, reader: Reader, source: Path) -> Iterator[tuple[Row, int]]:
        named = [*(self.options.text_columns or "").split(","), self.options.label_column or ""]
        known = [
            *filter(None, named),
            "text",
            "label",
            *(name for names in TEXT_COLUMNS for name in names),
            *LABEL_COLUMNS,
        ]
        table = Table(reader, source, known)
        columns, label_column = self._columns(table)
        for number, row in table.rows(free_text=columns[0]):
            texts = [row[column] for column in columns]
            try:
                label = self._label(row[label_column].strip()) if label_column else None
                if not "".join(texts).strip():
                    raise ValueError("the text is empty.")
            except ValueError as error:
                reader.broken(source, number, str(error))
            else:
                yield (texts, label), sum(map(len, texts))

    def _label(self, cell: str) -> str | float:
        if cell in ("", "-", "N/A", "#N/A", "NULL", "NaN", "nan"):
            raise ValueError(f"the label is missing ({cell!r}).")
        cell = cell.replace("\u2212", "-")
        if not self.options.regression:
            if whole := re.fullmatch(r"\+?(-?[0-9]+)([.,]0{1,2})?", cell):  # a spreadsheet may save 1 as 1.0
                return str(int(whole[1]))
            if re.fullmatch(r"[-+]?[0-9]*[.,][0-9]+([eE][-+]?[0-9]+)?", cell) and not self.options.labels:
                raise ValueError(f"the label {cell} is not a class. To predict numbers, pass --regression.")
            return cell
        if re.fullmatch(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}", cell):
            raise ValueError(f"{cell} could have a decimal comma or a thousands separator. Write it with a point.")
        try:
            number = float(cell.replace(",", "."))
        except ValueError:
            number = math.nan
        if not math.isfinite(number):
            raise ValueError(f"the label {cell!r} is not a number.")
        return number

    def encode(self, records: list[Row], counts: Counter[str]) -> Iterable[tuple[bytes, bool]]:
        encoded = iter(self.tokenize([text for texts, _ in records for text in texts], counts))
        for texts, label in records:
            parts = [next(encoded) for _ in texts]
            surplus = sum(map(len, parts)) + len(parts) + 1 - self.length
            counts["dropped/tokens cut from long examples"] += max(0, surplus)
            for _ in range(surplus):
                max(reversed(parts), key=len).pop()
            if isinstance(label, str):
                counts[f"label/{label}"] += 1
            yield as_json({"texts": texts, "label": label, "parts": parts})

    def shape(self, documents: Documents, writer: ShardWriter) -> None:
        ids = {label: index for index, label in enumerate(self.labels)}
        for example in map(json.loads, documents):
            label = example["label"]
            if self.options.regression:
                target: Any = np.float32(math.nan if label is None else label)
            else:
                target = np.int32(ids.get(label, NO_LABEL))
            record = writer.add_record(
                {"text": example["texts"][0] if len(example["texts"]) == 1 else example["texts"]}
            )
            writer.add_row(**self.encoder_row(*example["parts"]), labels=target, record=np.int64(record))
            writer.counts.update({"tokens": sum(map(len, example["parts"])), "without a label": label is None})

    def facts(self) -> dict[str, Any]:
        return super().facts() | {"regression": self.options.regression}
