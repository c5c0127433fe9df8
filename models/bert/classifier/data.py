"""Labelled texts. A batch has BERT's three inputs and `labels` [B]."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from modelzoo.errors import InputError
from modelzoo.kit.config import Params, reads
from modelzoo.kit.data import DataInfo, MemoryTable, Output, Record, RowTable, glue_rows

from ..rows import Rows, loader
from .config import ClassifierConfig, ClassifierData

MNLI_LABELS = {"entailment": 0, "neutral": 1, "contradiction": 2}


class LabelledTexts(Rows[ClassifierData, ClassifierConfig]):
    """Texts with a class or a number each, from shards or from GLUE's TSV files."""

    def __init__(self, folder: Path, data: ClassifierData, model: ClassifierConfig, training: bool) -> None:
        self.training = training if data.is_training is None else data.is_training
        super().__init__(folder, data, model)
        if self.table.manifest.get("regression") and model.num_labels > 1:
            raise InputError(
                f"{folder} has numbers to predict, so model.num_labels must be 1 or auto, not {model.num_labels}."
            )

    def open_table(self) -> RowTable:
        if not self.data.data_processor or not (self.folder / "train.tsv").exists():
            return super().open_table()
        files = [self.folder / "train.tsv"] if self.training else sorted(self.folder.glob("dev*.tsv"))
        return MemoryTable([row for file in files for row in self._glue_rows(file)])

    def _glue_rows(self, path: Path) -> Iterator[dict[str, Any]]:
        length = self.data.max_sequence_length or self.model.max_position_embeddings
        for line, row in glue_rows(path):
            texts = [row[name] for name in ("sentence", "sentence1", "sentence2") if name in row]
            parts = [self.tokenizer.backend.encode(text, add_special_tokens=False).tokens for text in texts]
            while sum(map(len, parts)) + len(parts) + 1 > length:
                max(reversed(parts), key=len).pop()
            label = row.get("gold_label", row.get("label", ""))
            if not (label in MNLI_LABELS or label.isdecimal()):
                raise InputError(
                    f"{path}:{line}: {label!r} is not a label. Mend it, or use `modelzoo preprocess classify`."
                )
            pieces = ["[CLS]", *(piece for part in parts for piece in (*part, "[SEP]"))]
            features: dict[str, Any] = self.from_pieces(
                pieces, [int(at > len(parts[0]) + 1) for at in range(len(pieces))]
            )
            if "matched" in path.name:
                features |= {"is_matched": "mis" not in path.name, "is_mismatched": "mis" in path.name}
            yield features | {"labels": MNLI_LABELS[label] if label in MNLI_LABELS else int(label)}

    def columns(self, rows: np.ndarray, epoch: int) -> dict[str, np.ndarray]:
        batch = self.table.take(rows)
        if not self.predicting and self.model.num_labels > 1 and batch["labels"].max() >= self.model.num_labels:
            raise InputError(
                f"{self.folder} has the label {batch['labels'].max()}, but model.num_labels is {self.model.num_labels}."
            )
        return batch

    def check_for_labels(self) -> None:
        super().check_for_labels()
        self.check_labels("num_labels", self.model.num_labels)

    def prediction_records(self, outputs: Iterator[Output], folder: Path, info: DataInfo) -> Iterator[Record]:
        names = info.labels or range(self.model.num_labels)
        for batch, scores, _ in outputs:
            texts = [self.records[index] for index in batch["record"]] if "record" in batch else [{}] * len(scores)
            for text, row in zip(texts, scores.tolist(), strict=True):
                best = int(np.argmax(row))
                yield text | (
                    {"value": row[0]} if len(row) == 1 else {"label": names[best], "probability": round(row[best], 6)}
                )


def _loader(params: Params, name: str) -> DataLoader[Any] | None:
    return loader(params, name, ClassifierConfig, partial(LabelledTexts, training=name == "train_input"))


@reads(ClassifierData)
def get_train_dataloader(params: Params) -> DataLoader[Any] | None:
    return _loader(params, "train_input")


@reads(ClassifierData)
def get_eval_dataloader(params: Params) -> DataLoader[Any] | None:
    return _loader(params, "eval_input")
