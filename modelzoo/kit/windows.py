"""The rows that a decoder trains on: windows of a corpus, ready-made rows, or rows of packed documents."""

from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from modelzoo.common.data.shards import Shards
from modelzoo.common.data.text import TokenDataset, without_padding
from modelzoo.common.params import Params
from modelzoo.common.params.load import as_params
from modelzoo.data_preprocessing.packed_rows import GPT_FEATURES, PACKED_FEATURES, row_features
from modelzoo.errors import InputError
from modelzoo.kit.decoder import DecoderConfig, DecoderData, SinkTokens

Rows = dict[str, np.ndarray]


class Windows(TokenDataset[Shards]):
    """Reads rows of (3, L) or packed ones of (5, L), or cuts a corpus into windows that share their edges."""

    padding = {}  # zeros, which the mask leaves out of the loss

    def __init__(self, folder: Path, data: DecoderData, model: DecoderConfig) -> None:
        super().__init__(folder, Shards(folder), model.vocab_size, ("lm", "finetune"))
        manifest = self.table.manifest
        shape = self.table.columns.get("data", ((0, 0),))[0]
        self.is_corpus = not shape
        self.is_packed = shape[:1] == (len(PACKED_FEATURES),)
        expected = row_features(self.is_packed)
        self.features = manifest.get("features", expected)
        if shape and (shape[0] != len(expected) or sorted(self.features) != sorted(expected)):
            raise InputError(f"{folder} does not hold GPT's three rows. Make shards with `modelzoo preprocess lm`.")
        self._check_packing(data)

        self.trims = data.group_by_length
        self.pad_last = self.table.is_ours if data.pad_last is None else data.pad_last
        self.sinks = data.data_transforms or []
        room = max(1, model.max_position_embeddings - data.added_tokens)
        corpus_length = data.max_sequence_length or min(manifest.get("max_seq_length", room), room)
        self.length = shape[-1] if shape else corpus_length
        self.check_length(self.length, data.max_sequence_length, None)
        self.check_length(self.length + data.added_tokens, None, model.longest_row)

    def _check_packing(self, data: DecoderData) -> None:
        if self.is_packed and not data.use_vsl and "use_vsl" in data.model_fields_set:
            raise InputError(
                f"{self.folder} holds packed documents, which would see each other with use_vsl: false. "
                "Set it to true, or leave it out."
            )
        if data.use_vsl and not self.is_packed:
            raise InputError(
                f"use_vsl is true, but {self.folder} does not say where its documents end. Preprocess it with "
                "--pack_documents, or leave use_vsl out."
            )
        if self.is_packed and data.data_transforms:
            raise InputError(
                f"Sink tokens cannot be added to the packed rows of {self.folder}. Remove data_transforms."
            )

    def __len__(self) -> int:
        if not self.is_corpus:
            return len(self.table)
        return max(0, len(self.table) - 1 + (self.length - 1) * self.pad_last) // self.length

    def lengths(self, rows: np.ndarray) -> np.ndarray:
        return (self._rows(rows)["attention_mask"] * np.arange(self.length)).max(1)

    def _rows(self, rows: np.ndarray) -> Rows:
        if not self.is_corpus:
            return dict(zip(self.features, self.table.take(rows)["data"].swapaxes(0, 1), strict=True))
        tokens, mask = np.zeros((len(rows), self.length + 1), np.int64), np.zeros((len(rows), self.length), np.int32)
        for index, start in enumerate((rows * self.length).tolist()):
            window = self.table.span("data", start, start + self.length + 1)
            tokens[index, : len(window)], mask[index, : len(window) - 1] = window, 1
        return {"input_ids": tokens[:, :-1], "attention_mask": mask, "labels": tokens[:, 1:]}

    def batch(self, rows: np.ndarray, epoch: int) -> Any:
        columns = self._rows(rows)
        for sinks in self.sinks:
            columns = _with_sinks(columns, sinks)
        batch = {name: self.checked(x) if name in GPT_FEATURES else x.astype(np.int32) for name, x in columns.items()}
        return without_padding(batch, "attention_mask", self.features) if self.trims and not self.predicting else batch


def _with_sinks(rows: Rows, sinks: SinkTokens) -> Rows:
    def extended(column: np.ndarray, value: int) -> np.ndarray:
        longer = np.pad(column.astype(np.int64), ((0, 0), (sinks.num_sink_tokens, 0)), constant_values=value)
        return longer[:, : column.shape[1]] if sinks.truncate_to_original_length else longer

    return {name: extended(x, 0 if name == "attention_mask" else sinks.sink_token_id) for name, x in rows.items()}


def window_loader(params: Params, name: str, config: type[DecoderConfig]) -> DataLoader[Any] | None:
    """The loader of the section `name`, for the model whose `model` section has the type `config`."""
    params = as_params(params, name)
    data, model = config.data_config().read(params, name), config.read(params, "model")
    folders: dict[bool, Path] = {}  # by whether they are packed

    def open_folder(folder: Path) -> Windows:
        windows = Windows(folder, data, model)
        folders[windows.is_packed] = folder
        if len(folders) > 1:
            raise InputError(
                f"{folders[True]} holds packed documents and {folders[False]} does not, so they cannot share a batch. "
                "Preprocess both with --pack_documents, or neither."
            )
        return windows

    return data.loader(params, name, open_folder)
