"""Token windows for GPT. A batch has `input_ids`, `attention_mask` (the loss mask) and `labels`, each [B, L]."""

from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from modelzoo.errors import InputError
from modelzoo.kit.config import Params, as_params, reads
from modelzoo.kit.data import Shards, TokenDataset, without_padding

from .config import GPTConfig, GPTData

FEATURES = ("input_ids", "attention_mask", "labels")


class Windows(TokenDataset[Shards]):
    """Reads rows of (3, L), or cuts a corpus into windows that share their edges."""

    padding = {}  # zeros, which the mask leaves out of the loss

    def __init__(self, folder: Path, data: GPTData, model: GPTConfig) -> None:
        super().__init__(folder, Shards(folder), model.vocab_size, ("lm", "finetune"))
        manifest, positions = self.table.manifest, model.max_position_embeddings
        shape = self.table.columns.get("data", ((0, 0),))[0]
        self.features = manifest.get("features", FEATURES)
        if shape and (shape[0] != 3 or sorted(self.features) != sorted(FEATURES)):
            raise InputError(f"{folder} does not hold GPT's three rows. Make shards with `modelzoo preprocess lm`.")
        self.is_corpus = not shape
        self.trims = data.group_by_length
        self.length = (
            shape[-1]
            if shape
            else data.max_sequence_length or min(manifest.get("max_seq_length", positions), positions)
        )
        self.pad_last = self.table.is_ours if data.pad_last is None else data.pad_last
        self.check_length(self.length, data.max_sequence_length, positions if model.positions == "learned" else None)

    def __len__(self) -> int:
        if not self.is_corpus:
            return len(self.table)
        return max(0, len(self.table) - 1 + (self.length - 1) * self.pad_last) // self.length

    def lengths(self, rows: np.ndarray) -> np.ndarray:
        return (self._rows(rows)["attention_mask"] * np.arange(self.length)).max(1)

    def _rows(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        if not self.is_corpus:
            return dict(zip(self.features, self.table.take(rows)["data"].swapaxes(0, 1), strict=True))
        tokens, mask = np.zeros((len(rows), self.length + 1), np.int64), np.zeros((len(rows), self.length), np.int32)
        for index, start in enumerate((rows * self.length).tolist()):
            window = self.table.span("data", start, start + self.length + 1)
            tokens[index, : len(window)], mask[index, : len(window) - 1] = window, 1
        return {"input_ids": tokens[:, :-1], "attention_mask": mask, "labels": tokens[:, 1:]}

    def batch(self, rows: np.ndarray, epoch: int) -> Any:
        batch = {name: self.checked(column) for name, column in self._rows(rows).items()}
        return without_padding(batch, "attention_mask", FEATURES) if self.trims and not self.predicting else batch


def _loader(params: Params, name: str) -> DataLoader[Any] | None:
    params = as_params(params, name)
    data, model = GPTData.read(params, name), GPTConfig.read(params, "model")
    return data.loader(params, name, lambda folder: Windows(folder, data, model))


@reads(GPTData)
def get_train_dataloader(params: Params) -> DataLoader[Any] | None:
    return _loader(params, "train_input")


@reads(GPTData)
def get_eval_dataloader(params: Params) -> DataLoader[Any] | None:
    return _loader(params, "eval_input")
