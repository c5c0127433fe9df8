"""Rows of [CLS] A [SEP] B [SEP], from our shards or the Cerebras Model Zoo's folders. Pre-training and the heads share it."""

import json
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
from torch.utils.data import DataLoader

from modelzoo.errors import InputError
from modelzoo.kit.config import Params, as_params
from modelzoo.kit.data import (
    CsvTable,
    RowTable,
    Shards,
    TokenDataset,
    Tokenizer,
    padded,
    read_vocabulary,
    without_padding,
    word_pieces,
)

from .config import EncoderConfig, EncoderData

INPUTS = ("input_ids", "attention_mask", "token_type_ids")


Data = TypeVar("Data", bound=EncoderData)
Config = TypeVar("Config", bound=EncoderConfig)


class Rows(TokenDataset[RowTable], Generic[Data, Config]):
    """One folder's rows for the encoder. Each task adds its labels in `columns`."""

    renumbers = True
    padding: Mapping[str, int] = {}  # zeros, which `attention_mask` hides
    per_token: tuple[str, ...] = INPUTS  # the features that have the length as their second axis

    def __init__(self, folder: Path, data: Data, model: Config) -> None:
        self.folder, self.data, self.model = folder, data, model
        self.trims = data.group_by_length
        table = self.open_table()
        super().__init__(folder, table, model.vocab_size, (data.task,))
        self.length = (table.columns.get("input_ids") or table.columns.get("data") or ((0,),))[0][-1]
        if not self.length:
            raise InputError(
                f"{folder} does not hold rows for BERT. Make shards with `modelzoo preprocess {data.task}`."
            )
        self.check_length(self.length, data.max_sequence_length, model.max_position_embeddings)
        if data.vocab_file and not self.assets:
            self.assets = self.tokenizer.assets

    def open_table(self) -> RowTable:
        if any(self.folder.glob("*.h5")) or not (self.folder / "meta.dat").exists():
            return Shards(self.folder)
        return CsvTable(self.folder, self.from_csv, {})

    def from_csv(self, row: dict[str, str]) -> dict[str, Any]:
        raise InputError(
            f"This model does not read CSV folders. Make shards with `modelzoo preprocess {self.data.task}`."
        )

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if "tokenizer.json" in self.assets:
            return Tokenizer.from_assets(self.assets)
        return Tokenizer(word_pieces(read_vocabulary(self.data.vocab_file, "vocab_file"), self.data.do_lower))

    def from_pieces(self, pieces: list[str], segments: list[int] | None = None) -> dict[str, np.ndarray]:
        length, find = (
            self.data.max_sequence_length or self.model.max_position_embeddings,
            self.tokenizer.backend.token_to_id,
        )
        ids = [find(piece) if find(piece) is not None else find(piece.upper()) for piece in pieces]  # [cls] is [CLS]
        ids = [self.tokenizer.id_of("unk") if index is None else index for index in ids]
        row = (
            padded(ids, length, self.tokenizer.pad_id),
            padded([1] * len(ids), length),
            padded(segments or [], length),
        )
        return dict(zip(INPUTS, row, strict=True))

    def columns(self, rows: np.ndarray, epoch: int) -> dict[str, np.ndarray]:
        return self.table.take(rows)

    def batch(self, rows: np.ndarray, epoch: int) -> Any:
        batch = self.columns(rows, epoch)
        batch = {name: x if x.dtype.kind == "f" else x.astype(np.int32) for name, x in batch.items()}
        self.checked(batch["input_ids"])
        return without_padding(batch, "attention_mask", self.per_token) if self.trims and not self.predicting else batch

    @cached_property
    def records(self) -> list[dict[str, Any]]:
        """The text behind the rows; each row's `record` feature points into it."""
        if not (path := self.folder / "records.jsonl").exists():
            raise InputError(
                f"Predictions need the text of each row, which only `modelzoo preprocess {self.data.task}` keeps."
            )
        with path.open(encoding="utf-8") as file:
            return [json.loads(line) for line in file]


def loader(
    params: Params, name: str, config: type[EncoderConfig], rows: Callable[..., Rows[Any, Any]]
) -> DataLoader[Any] | None:
    params = as_params(params, name)
    data, model = config.data.read(params, name), config.read(params, "model")
    return data.loader(params, name, lambda folder: rows(folder, data, model))
