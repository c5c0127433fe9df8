"""Texts, or pairs of texts, each with a class, several classes or a number."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from modelzoo.console import log
from modelzoo.data_preprocessing.reading import label_cells
from modelzoo.data_preprocessing.reading.fields import Record, column_key, text_problem
from modelzoo.data_preprocessing.reading.files import one_format
from modelzoo.data_preprocessing.reading.json_files import JSON_KINDS
from modelzoo.data_preprocessing.reading.label_cells import WITHHELD
from modelzoo.data_preprocessing.reading.label_columns import LabelledFile
from modelzoo.data_preprocessing.reading.reader import Preview, Reader
from modelzoo.data_preprocessing.reading.tables import TABLE_KINDS, Table
from modelzoo.data_preprocessing.spool import Documents
from modelzoo.data_preprocessing.tasks.base import as_json
from modelzoo.data_preprocessing.tasks.labelled import NO_LABEL, LabelledTask
from modelzoo.data_preprocessing.wording import listing, quoted
from modelzoo.data_preprocessing.writer import ShardWriter

Label = str | list[str] | float | None
Row = tuple[list[str], Label]

FORMATS = (TABLE_KINDS, (".parquet",), JSON_KINDS)


def _is_minus_one(label: Label) -> bool:
    return label in (WITHHELD, [WITHHELD], -1.0)


class Classification(LabelledTask):
    """Writes `labels` as a class's id, as a number, or as a multi-hot row."""

    kinds = tuple(kind for kinds in FORMATS for kind in kinds)
    minus_one_is_a_label = False

    def choose_files(self, files: list[Path]) -> list[Path]:
        if Path("train.tsv") in files:  # GLUE keeps its sources, and MRPC's list of ids, beside the splits
            files = [file for file in files if file.parts[0] != "original" and not file.name.endswith("dev_ids.tsv")]
        return one_format(files, FORMATS)

    def find_inputs(self) -> dict[str, list[Any]]:
        splits = super().find_inputs()
        names = [file.name for file in splits.get("val", [])]
        if any("mismatched" in name for name in names) and len(names) > 1:
            log.info("val/ joins %s. To score one alone, name it with --val_input.", listing(names))
        return splits

    def _label_cells(self, only_lists: bool = False) -> Iterator[tuple[LabelledFile, Any]]:
        """A look ahead at the labels of all splits. With `only_lists`, at the columns that may turn out to be lists."""
        for path in (path for paths in self.splits.values() for path in paths):
            source = LabelledFile(Preview(self.options), path, self.is_test(path))
            if len(source.labels) != 1:
                continue
            column = source.labels[0]
            for _, record in source.file.records([column]):
                cell = record.get(column)
                if only_lists and column_key(column) != "labels" and not str(cell).startswith("["):
                    break
                yield source, cell

    @cached_property
    def multi_label(self) -> bool:
        options = self.options
        if options.multi_label or options.single_label or options.regression or options.no_labels:
            return options.multi_label
        has_comma = set()  # of whole numbers: a spreadsheet writes all as 1,0 or none, so among others it is a list
        for source, cell in self._label_cells(only_lists=True):
            by_commas = column_key(source.labels[0]) == "labels"
            decimal_commas = isinstance(source.file, Table) and source.file.separator == ";"
            if by_commas and not decimal_commas and label_cells.is_whole_number(cell):
                has_comma.add("," in str(cell))
            if len(has_comma) > 1 or label_cells.lists_labels(cell, by_commas, decimal_commas):
                return True
        return False

    @cached_property
    def _lists_are_multi_hot(self) -> bool:
        cells = (cell for _, cell in self._label_cells() if cell is not None and str(cell) not in ("", WITHHELD))
        return label_cells.are_multi_hot(cells)

    def read(self, reader: Reader, source: Path) -> Iterator[tuple[Row, int]]:
        labelled = LabelledFile(reader, source, self.is_test(source))
        file, columns = labelled.file, labelled.labels
        names = file.class_names(columns[0]) if len(columns) == 1 and not self.options.regression else []
        self.declare(columns if len(columns) > 1 else names)
        kind = "a number" if self.options.regression else "several labels" if self.multi_label else "the label"
        file.note(
            f"text from {quoted(labelled.texts)}; " + (f"{kind} from {quoted(columns)}" if columns else "no labels")
        )
        may_be_blank = None
        for place, record in file.records([*labelled.texts, *columns]):
            is_blank = all(label_cells.is_missing(record.get(column)) for column in columns)
            if may_be_blank is None:  # a test file may have the column, and leave it empty from its first row
                may_be_blank = not columns or (labelled.is_test and is_blank and not self.multi_label)
            try:
                label = None if is_blank and may_be_blank else self._label(record, columns, names)
                texts = _texts(record, labelled.texts)
            except ValueError as error:
                reader.broken(source, place, str(error))
            else:
                yield (texts, label), sum(map(len, texts))

    def _label(self, record: Record, columns: list[str], names: list[str]) -> Label:
        if len(columns) > 1:
            cells = [record.get(column) for column in columns]
            if all(str(cell) == WITHHELD for cell in cells):
                return [WITHHELD]
            return [column for column, cell in zip(columns, cells, strict=True) if label_cells.is_set(cell)]
        cell = record.get(columns[0])
        if self.options.regression:
            return label_cells.number(cell)
        if self.multi_label:
            return None if cell is None else self._several_labels(label_cells.items_of(cell), names)
        if isinstance(cell, list):
            if len(cell) != 1:
                instead = " in place of --single_label" if self.options.single_label else ""
                raise ValueError(f"the record lists {len(cell)} labels. Pass --multi_label{instead}.")
            cell = cell[0]
        return label_cells.class_name(cell, names, allow_fractions=bool(self.given))

    def _several_labels(self, items: list[Any], names: list[str]) -> list[str]:
        if len(items) > 1 and not names and self._lists_are_multi_hot:
            if not self.declared:
                self.declare([str(place) for place in range(len(items))])
            return [str(place) for place, item in enumerate(items) if label_cells.is_set(item)]
        if not self.given and any(isinstance(item, float) and not item.is_integer() for item in items):
            raise ValueError("the labels are fractions, and soft labels are not supported. Round each to 0 or 1.")
        return sorted({label_cells.class_name(item, names, allow_fractions=True) for item in items})

    def encode(self, records: list[Row], counts: Counter[str]) -> Iterable[tuple[bytes, bool]]:
        encoded = iter(self.tokenize([text for texts, _ in records for text in texts], counts))
        cut_at = 0 if self.tokenizer.settings.get("truncation_side") == "left" else -1
        for texts, label in records:
            parts = [next(encoded) for _ in texts]
            surplus = sum(map(len, parts)) - self.room(len(parts))
            counts["dropped/tokens cut from long examples"] += max(0, surplus)
            for _ in range(surplus):
                max(reversed(parts), key=len).pop(cut_at)
            if label is not None:
                counts["targets/minus one" if _is_minus_one(label) else "targets/others"] += 1
            if isinstance(label, str | list):
                counts.update(f"label/{name}" for name in ([label] if isinstance(label, str) else label))
            yield as_json({"texts": texts, "label": label, "parts": parts})

    def survey_splits(self, counts: dict[str, Counter[str]]) -> None:
        """-1 marks a withheld label, unless it is a known class or the training data has it among other labels."""
        total, train = sum(counts.values(), Counter[str]()), counts["train"]
        if known := self.given or self.declared:
            self.minus_one_is_a_label = WITHHELD in known
        elif train["targets/minus one"] and train["targets/others"]:
            self.minus_one_is_a_label = True
            if not self.options.regression:
                log.warning(
                    "-1 is a class, since the training data has it among other labels. "
                    "If it marks texts without a label, list the real classes in --labels."
                )
        elif total["targets/minus one"]:
            self.minus_one_is_a_label = WITHHELD in self.inherited_labels()
        if not self.minus_one_is_a_label:
            del total[f"label/{WITHHELD}"]
        self.survey(total)
        if not (self.multi_label or self.options.single_label or self.given or self.declared):
            self._point_out_lists()

    def _point_out_lists(self) -> None:
        """A class such as "anger,fear" beside "anger" is probably two labels."""
        classes = set(self.labels)
        parts = {label: {str(item).strip() for item in label_cells.items_of(label)} for label in self.labels}
        if lists := [label for label, items in parts.items() if len(items) > 1 and items & classes]:
            log.warning("Each of %s is one class. If they list several, pass --multi_label.", quoted(lists, 3))

    def shape(self, documents: Documents, writer: ShardWriter) -> None:
        labels = (json.loads(document)["label"] for document in documents)
        has_labels = any(label is not None and not _is_minus_one(label) for label in labels)
        minus_one_counts = self.minus_one_is_a_label or (self.options.regression and has_labels)
        for example in map(json.loads, documents):
            label, texts = example["label"], example["texts"]
            if _is_minus_one(label) and not minus_one_counts:
                if has_labels:  # keeping it would leave the whole split good only for prediction
                    writer.counts["dropped/with the label -1"] += 1
                    continue
                label = None
            record = writer.add_record({"text": texts[0] if len(texts) == 1 else texts})
            target = self._target(label, writer)
            writer.add_row(**self.encoder_row(*example["parts"]), labels=target, record=np.int64(record))
            writer.counts.update(
                {"documents": 1, "tokens": sum(map(len, example["parts"])), "without a label": label is None}
            )
        if dropped := writer.counts["dropped/with the label -1"]:
            log.warning("Left out %s texts whose label is -1. If that is a class, list it in --labels.", f"{dropped:,}")

    def _target(self, label: Any, writer: ShardWriter) -> Any:
        if self.options.regression:
            return np.float32(math.nan if label is None else label)
        names = [label] if isinstance(label, str) else label or []
        ids = [self.label_ids[name] for name in names if name != WITHHELD or self.minus_one_is_a_label]
        self.count_written(writer, ids)
        if not self.multi_label:
            return np.int32(ids[0] if ids else NO_LABEL)
        row = np.zeros(len(self.labels) or 1, np.uint8)
        row[ids] = 1
        return row

    def facts(self) -> dict[str, Any]:
        return super().facts() | {"regression": self.options.regression, "multi_label": self.multi_label}


def _texts(record: Record, columns: list[str]) -> list[str]:
    for column in columns:
        if problem := text_problem(record, column, "text_columns"):
            raise ValueError(problem)
    texts = [record[column] for column in columns]
    if not "".join(texts).strip():
        raise ValueError("the text is empty.")
    return texts
