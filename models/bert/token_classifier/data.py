"""Tagged sentences. A batch has BERT's three inputs, `labels` and `loss_mask`, each [B, L]."""

import json
import os
from collections.abc import Iterator
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from modelzoo.errors import InputError
from modelzoo.kit.config import Params, reads
from modelzoo.kit.data import DataInfo, Output, Record, padded

from ..rows import INPUTS, Rows, loader
from .config import TaggerConfig, TaggerData
from .metrics import entities


class TaggedWords(Rows[TaggerData, TaggerConfig]):
    """Sentences with a tag on each word's first piece."""

    per_token = (*INPUTS, "labels", "loss_mask")

    def __init__(self, folder: Path, data: TaggerData, model: TaggerConfig) -> None:
        super().__init__(folder, data, model)
        if not self.table.manifest:
            self.assets = self.assets | {
                "labels.json": json.dumps(sorted(self._label_ids, key=self._label_ids.__getitem__))
            }

    @cached_property
    def _label_ids(self) -> dict[str, int]:
        path = self.data.label_vocab_file or self.model.label_vocab_file
        try:
            return dict(json.loads(Path(os.path.expandvars(path or "")).read_text(encoding="utf-8-sig")))
        except (OSError, TypeError, ValueError) as error:
            raise InputError(
                f"label_vocab_file ({path}) must be a JSON file that maps each label to its id."
            ) from error

    def from_csv(self, row: dict[str, str]) -> dict[str, Any]:
        features = self.from_pieces(row["tokens"].split())
        labels = padded([self._label_ids[label] for label in row["labels"].split()], len(features["input_ids"]))
        return features | {"labels": labels, "loss_mask": features["attention_mask"]}

    def columns(self, rows: np.ndarray, epoch: int) -> dict[str, np.ndarray]:
        batch = self.table.take(rows)
        if self.class_ids is not None:
            batch["labels"] = np.where(batch["loss_mask"] > 0, self.class_ids[batch["labels"]], 0)
        return batch

    def prediction_records(self, outputs: Iterator[Output], folder: Path, info: DataInfo) -> Iterator[Record]:
        names = [*info.labels, *map(str, range(len(info.labels), self.model.num_classes))]
        rows = (
            row
            for batch, ids, _ in outputs
            for row in zip(batch["record"].tolist(), ids, batch["loss_mask"] > 0, strict=True)
        )
        for record, parts in groupby(rows, key=lambda row: row[0]):  # a long sentence takes several rows
            words, tags = self.records[record]["words"], [names[tag] for _, ids, starts in parts for tag in ids[starts]]
            found = [
                {"type": kind, "text": " ".join(words[start:end]), "start": start, "end": end}
                for kind, start, end in entities(tags)
            ]
            yield {"words": words, "tags": tags, "entities": found}


@reads(TaggerData)
def get_train_dataloader(params: Params) -> DataLoader[Any] | None:
    return loader(params, "train_input", TaggerConfig, TaggedWords)


@reads(TaggerData)
def get_eval_dataloader(params: Params) -> DataLoader[Any] | None:
    return loader(params, "eval_input", TaggerConfig, TaggedWords)
