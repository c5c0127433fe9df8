"""Labelled texts. A batch has BERT's three inputs and `labels`: [B], or for several labels to a text [B, labels]."""

import json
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
        self.glue_names: list[str] = []  # of the classes in a TSV folder that names them
        super().__init__(folder, data, model)
        if self.glue_names:
            self.assets = self.assets | {"labels.json": json.dumps(self.glue_names)}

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
            if label in MNLI_LABELS:
                self.glue_names = list(MNLI_LABELS)
            if "matched" in path.name:
                features |= {"is_matched": "mis" not in path.name, "is_mismatched": "mis" in path.name}
            yield features | {"labels": MNLI_LABELS[label] if label in MNLI_LABELS else int(label)}

    def columns(self, rows: np.ndarray, epoch: int) -> dict[str, np.ndarray]:
        batch = self.table.take(rows)
        if self.predicting:  # folders with other kinds of labels may then share a run
            return batch | {"labels": np.zeros(len(rows), np.int32)}
        return batch | {"labels": self._targets(batch["labels"])}

    def _targets(self, labels: np.ndarray) -> np.ndarray:
        """The stored labels, as the model's classes."""
        if self.model.task == "regression":
            return labels
        if labels.ndim == 2:  # a 1 for each of the data's classes that the text has
            targets = np.zeros((len(labels), self.model.num_labels), labels.dtype)
            texts, classes = labels.nonzero()
            targets[texts, classes if self.class_ids is None else self.class_ids[classes]] = 1
            return targets
        labels = labels if self.class_ids is None else self.class_ids[labels]
        if labels.max() >= self.model.num_labels:
            raise InputError(
                f"{self.folder} has the label {labels.max()}, but model.num_labels is {self.model.num_labels}."
            )
        if self.model.task == "multi_label_classification":
            return labels[:, None] == np.arange(self.model.num_labels)
        return labels

    def check_for_labels(self) -> None:
        super().check_for_labels()
        manifest, task, classes = self.table.manifest, self.model.task, self.info().classes
        if manifest.get("regression") and (self.model.num_labels > 1 or task != "regression"):
            problem = f"numbers to predict, and the model has {self.model.num_labels} classes"
            fix = "Train it with model.num_labels set to 1 or auto, and problem_type to regression."
        elif manifest.get("multi_label") and task != "multi_label_classification":
            problem = f"several labels to a text, and model.problem_type is {task}"
            fix = "Train a model with that set to multi_label_classification."
        elif task == "regression" and classes and (len(classes) == 1 or not classes.are_bare):
            problem = f"the classes {classes}, and the model predicts a number"
            fix = "To classify, it needs two classes or more. For numbers, preprocess with --regression."
        else:
            return
        raise InputError(f"{self.folder} has {problem}. {fix}")

    def prediction_records(self, outputs: Iterator[Output], folder: Path, info: DataInfo) -> Iterator[Record]:
        names: list[str | int] = [*info.labels, *range(len(info.labels), self.model.num_labels)]
        for batch, scores, _ in outputs:
            texts = [self.records[index] for index in batch["record"]] if "record" in batch else [{}] * len(scores)
            for text, row in zip(texts, scores.tolist(), strict=True):
                yield text | self._prediction(row, names)

    def _prediction(self, scores: list[float], names: list[str | int]) -> Record:
        if self.model.task == "regression":
            return {"value": scores[0] if len(scores) == 1 else scores}
        if self.model.task == "multi_label_classification":
            chances = {name: round(score, 6) for name, score in zip(names, scores, strict=False)}
            return {"labels": [name for name, chance in chances.items() if chance > 0.5], "probabilities": chances}
        best = int(np.argmax(scores))
        return {"label": names[best], "probability": round(scores[best], 6)}


def _loader(params: Params, name: str) -> DataLoader[Any] | None:
    return loader(params, name, ClassifierConfig, partial(LabelledTexts, training=name == "train_input"))


@reads(ClassifierData)
def get_train_dataloader(params: Params) -> DataLoader[Any] | None:
    return _loader(params, "train_input")


@reads(ClassifierData)
def get_eval_dataloader(params: Params) -> DataLoader[Any] | None:
    return _loader(params, "eval_input")
