"""Source and target rows: corrupted spans of a corpus, or sentence pairs.

A batch has `input_ids` and `attention_mask` [B, Ls]; and `decoder_input_ids`, `decoder_attention_mask` and
`labels` [B, Lt].
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from modelzoo.errors import InputError
from modelzoo.kit.config import GenerationConfig, Params, as_params, reads
from modelzoo.kit.data import DataInfo, Output, Record, Shards, TokenDataset, log, padded, without_padding

from . import spans
from .config import T5Config, T5Data
from .tokenized_text import open_tokenized_text

SOURCE, TARGET = ("input_ids", "attention_mask"), ("decoder_input_ids", "decoder_attention_mask", "labels")


class Pairs(TokenDataset[Any]):
    """Rows of a source and its target."""

    padding = {}  # zeros, which the two masks hide

    def __init__(self, folder: Path, table: Any, data: T5Data, model: T5Config) -> None:
        super().__init__(folder, table, min(model.table_rows), ("t5", "translation"))
        self.data, self.model = data, model
        self.trims = data.group_by_length
        if "input_ids" in table.columns:
            self.check_lengths(*(table.columns[name][0][0] for name in ("input_ids", "labels")))

    def check_lengths(self, source: int, target: int) -> None:
        learned = self.model.position_embedding_type == "learned_absolute"
        for side, length in (("src", source), ("tgt", target)):
            positions = getattr(self.model, f"{side}_max_position_embeddings") or 512
            self.check_length(length, getattr(self.data, f"{side}_max_sequence_length"), positions if learned else None)

    def columns(self, rows: np.ndarray, epoch: int) -> dict[str, np.ndarray]:
        columns = self.table.take(rows)
        for name in [name for name in columns if name.startswith("data")]:  # the Cerebras Model Zoo stacks its features
            features = self.table.manifest.get("features" if name == "data" else f"{name}_features", ())
            columns |= dict(zip(features, columns.pop(name).swapaxes(0, 1), strict=False))
        if missing := {*SOURCE, *TARGET[1:]} - columns.keys():
            raise InputError(
                f"{self.folder} has no {', '.join(sorted(missing))}. Make shards with `modelzoo preprocess t5`."
            )
        return columns

    def batch(self, rows: np.ndarray, epoch: int) -> Any:
        batch = self.columns(rows, epoch)
        if "decoder_input_ids" not in batch:
            start = self.model.decoder_start_token_id
            start = self.tokenizer.decoder_start_id if start is None else start
            batch["decoder_input_ids"] = np.insert(batch["labels"][:, :-1], 0, start, 1)
        batch = {name: self.checked(batch[name]) for name in (*SOURCE, *TARGET)}
        if self.trims and not self.predicting:
            batch = without_padding(without_padding(batch, SOURCE[1], SOURCE), TARGET[1], TARGET)
        if self.data.dynamic_loss_weight and self.model.mlm_loss_scaling == "precomputed_num_masked":
            batch["loss_weight"] = np.full((len(rows), 1), len(rows) / max(1, batch[TARGET[1]].sum()), np.float32)
        return batch

    def prediction_records(self, outputs: Iterator[Output], folder: Path, info: DataInfo) -> Iterator[Record]:
        tokenizer = info.tokenizer or self.tokenizer  # the model's may have added tokens
        generation = GenerationConfig.from_assets(info.assets, info.source)
        stop_ids = generation.stop_ids(tokenizer.id_of("eos"))
        if unused := generation.unsupported(samples=False) + ["do_sample: True"] * bool(generation.do_sample):
            log.warning(
                "Predictions are greedy, so the model's generation settings %s are not applied.", ", ".join(unused)
            )
        for batch, generated, _ in outputs:
            for source, real, ids in zip(batch["input_ids"], batch["attention_mask"] > 0, generated, strict=True):
                texts = (tokenizer.decode(row[~np.isin(row, stop_ids)]).strip() for row in (source[real], ids))
                yield dict(zip(("source", "prediction"), texts, strict=True))


class CorruptedSpans(Pairs):
    """Cuts the corpus into pieces, and corrupts each afresh in every epoch."""

    def __init__(self, folder: Path, table: Any, data: T5Data, model: T5Config) -> None:
        super().__init__(folder, table, data, model)
        self.source_length = data.src_max_sequence_length or table.manifest.get("max_seq_length", 512)
        self.piece = spans.raw_length(max(2, self.source_length))
        masked, count = spans.noise_of(self.piece)
        self.target_length = data.tgt_max_sequence_length or masked + count + 1
        if self.target_length < masked + count + 1:
            raise InputError(
                f"tgt_max_sequence_length must be at least {masked + count + 1} for sources of {self.source_length}."
            )
        self.check_lengths(self.source_length, self.target_length)
        named = [self.tokenizer.backend.token_to_id(f"<extra_id_{index}>") for index in range(count)]
        self.sentinels: list[Any] = (
            named if None not in named else list(range(self.vocab_size - 1, self.tokenizer.vocab_size - 1, -1))
        )
        if len(self.sentinels) < count:
            raise InputError(
                f"Sources of {self.source_length} tokens need {count} sentinels. Set model.extra_ids to at least that."
            )

    def __len__(self) -> int:
        return (len(self.table) + self.piece - 2) // self.piece  # a last piece needs two tokens

    def lengths(self, rows: np.ndarray) -> np.ndarray:
        return np.zeros(len(rows))

    def columns(self, rows: np.ndarray, epoch: int) -> dict[str, np.ndarray]:
        samples, pad = [], self.tokenizer.pad_id
        for row in rows.tolist():
            tokens = self.table.span("data", row * self.piece, (row + 1) * self.piece)
            source, target = spans.corrupt(tokens, self.sentinels, self.random(row, epoch))
            target.append(self.tokenizer.id_of("eos"))
            samples.append(
                {
                    "input_ids": padded(source, self.source_length, pad),
                    "attention_mask": padded([1] * len(source), self.source_length),
                    "labels": padded(target, self.target_length, pad),
                    "decoder_attention_mask": padded([1] * len(target), self.target_length),
                }
            )
        return {name: np.stack([sample[name] for sample in samples]) for name in samples[0]}


def _loader(params: Params, name: str) -> DataLoader[Any] | None:
    params = as_params(params, name)
    data, model = T5Data.read(params, name), T5Config.read(params, "model")

    def open_folder(folder: Path) -> Pairs:
        is_text = (folder / "meta.dat").exists() and not any(folder.glob("*.h5"))
        table = open_tokenized_text(folder, data) if is_text else Shards(folder)
        is_corpus = table.columns.get("data", ((0,),))[0] == ()
        return (CorruptedSpans if is_corpus else Pairs)(folder, table, data, model)

    return data.loader(params, name, open_folder)


@reads(T5Data)
def get_train_dataloader(params: Params) -> DataLoader[Any] | None:
    return _loader(params, "train_input")


@reads(T5Data)
def get_eval_dataloader(params: Params) -> DataLoader[Any] | None:
    return _loader(params, "eval_input")
