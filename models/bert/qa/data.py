"""Windows of question and context. A batch has BERT's three inputs, `labels` [B, 2], and what scoring needs."""

import math
import zlib
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from modelzoo.kit.config import Params, reads
from modelzoo.kit.data import DataInfo, Output, Record, literal, log

from ..rows import INPUTS, Rows, loader
from .config import QAConfig, QAData
from .metrics import best_spans


class AnswerWindows(Rows[QAData, QAConfig]):
    """Each question beside a window of its context. A long context gives several rows."""

    per_token = (*INPUTS, "offsets")
    padding = {"offsets": -1}

    @cached_property
    def source(self) -> int:
        """A number for this folder, by which the metric finds a window's text among several folders'."""
        return zlib.crc32(bytes(self.folder.resolve())) >> 1  # batches are int32

    @property
    def has_text(self) -> bool:
        return "record" in self.table.columns

    def info(self) -> DataInfo:
        return replace(super().info(), texts={self.source: self} if self.has_text else {})

    def check_for_labels(self) -> None:
        super().check_for_labels()
        is_unstated = self.model.allow_empty_answer is None
        if self.has_text and is_unstated and not all(record["answers"] for record in self.records):
            log.warning(
                "%s has questions without an answer. To let the model answer nothing, set model.allow_empty_answer.",
                self.folder,
            )

    def from_csv(self, row: dict[str, str]) -> dict[str, Any]:
        inputs = (np.array(literal(row[name])) for name in ("input_ids", "input_mask", "segment_ids"))
        return dict(zip(INPUTS, inputs, strict=True)) | {
            "labels": [int(row[f"{edge}_position"] or 0) for edge in ("start", "end")]
        }

    def columns(self, rows: np.ndarray, epoch: int) -> dict[str, np.ndarray]:
        scored = {"row": rows, "source": np.full(len(rows), self.source)} if self.has_text else {}
        return self.table.take(rows) | scored

    def prediction_records(self, outputs: Iterator[Output], folder: Path, info: DataInfo) -> Iterator[Record]:
        records = self.records
        windows = (window for batch, result, _ in outputs for window in _windows(batch["record"], *result))
        for index, (score, start, end) in best_spans(windows).items():
            record = records[index]
            yield {
                "id": record["id"],
                "question": record["question"],
                "answer": record["context"][start:end],
                "start": start if end > start else None,
                "score": round(score, 6) if math.isfinite(score) else None,
            }


def _windows(records: Tensor, scores: Tensor, spans: Tensor, empty: Tensor | None = None) -> Iterator[list[float]]:
    """The rows that `best_spans` takes."""
    empty = torch.full_like(scores, -math.inf) if empty is None else empty
    yield from torch.column_stack([column.double() for column in (records, scores, spans, empty)]).tolist()


@reads(QAData)
def get_train_dataloader(params: Params) -> DataLoader[Any] | None:
    return loader(params, "train_input", QAConfig, AnswerWindows)


@reads(QAData)
def get_eval_dataloader(params: Params) -> DataLoader[Any] | None:
    def open_folder(folder: Path, data: QAData, model: QAConfig) -> AnswerWindows:
        windows = AnswerWindows(folder, data, model)
        windows.trims = False  # the loss is a softmax over the padding too, so cutting that would change it
        return windows

    return loader(params, "eval_input", QAConfig, open_folder)
