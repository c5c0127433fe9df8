"""Windows of question and context. A batch has BERT's three inputs, `labels` [B, 2], and what scoring needs."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from modelzoo.common.data.vendor_text import literal
from modelzoo.common.params import Params, reads

from ..rows import INPUTS, Rows, loader
from .config import QAConfig, QAData
from .metrics import best_spans


class AnswerWindows(Rows):
    per_token = (*INPUTS, "offsets")
    source: int | None = None  # which of the model's data sets this is

    def from_csv(self, row: dict[str, str]) -> dict[str, Any]:
        inputs = (np.array(literal(row[name])) for name in ("input_ids", "input_mask", "segment_ids"))
        return dict(zip(INPUTS, inputs, strict=True)) | {
            "labels": [int(row[f"{edge}_position"] or 0) for edge in ("start", "end")]
        }

    def columns(self, rows: np.ndarray, epoch: int) -> dict[str, np.ndarray]:
        scored = {} if self.source is None else {"row": rows, "source": np.full(len(rows), self.source)}
        return self.table.take(rows) | scored

    def attach_to(self, model: Any) -> None:
        if "record" in self.table.columns:
            self.source, model.scores.sources = len(model.scores.sources), [*model.scores.sources, self]
            model.scores.init_state()

    def describe_predictions(
        self, outputs: Iterator[tuple[Any, Any]], folder: Path, assets: dict[str, str]
    ) -> Iterator[dict[str, Any]]:
        records = self.records
        windows = (
            (record, score, *span)
            for batch, (scores, spans) in outputs
            for record, score, span in zip(batch["record"].tolist(), scores.tolist(), spans.tolist(), strict=True)
        )
        for index, (_, start, end) in best_spans(windows).items():
            record = records[index]
            yield {
                "id": record["id"],
                "question": record["question"],
                "answer": record["context"][start:end],
                "start": start,
            }


@reads(QAData)
def get_train_dataloader(params: Params) -> Any:
    return loader(params, "train_input", QAConfig, AnswerWindows)


@reads(QAData)
def get_eval_dataloader(params: Params) -> Any:
    return loader(params, "eval_input", QAConfig, AnswerWindows)
