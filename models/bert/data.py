"""Masked rows for pre-training.

A batch has `input_ids`, `attention_mask` and `token_type_ids` [B, L]; `labels`, `masked_lm_positions` and
`masked_lm_mask` [B, predictions]; and `next_sentence_label` [B, 1], where 1 is a random second text.
"""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from modelzoo.errors import InputError
from modelzoo.kit.config import Params, reads
from modelzoo.kit.data import literal

from .config import BertConfig, BertData
from .rows import INPUTS, Rows, loader

MASKED = ("labels", "masked_lm_positions", "masked_lm_mask")


class MaskedRows(Rows[BertData, BertConfig]):
    """Rows whose tokens are masked afresh in each epoch, unless the folder comes masked."""

    def __init__(self, folder: Path, data: BertData, model: BertConfig) -> None:
        super().__init__(folder, data, model)
        self.per_token = INPUTS if data.gather_mlm_labels else (*INPUTS, "labels")
        self.padding = {} if data.gather_mlm_labels else {"labels": -100}
        if not model.disable_nsp and "next_sentence_label" not in self.table.columns:
            raise InputError(
                f"{folder} has no sentence pairs. Set model.disable_nsp to true, or preprocess without --mlm_only."
            )

    def from_csv(self, row: dict[str, str]) -> dict[str, Any]:
        is_random = row.get("is_random_next", row.get("next_sentence_label"))
        label = {} if is_random is None else {"next_sentence_label": [int(is_random.strip("[]"))]}
        if "tokens" not in row:  # masked in advance
            names = {"masked_lm_weights": "masked_lm_mask"}
            return {
                names.get(name, name): np.array(literal(row[name]), np.int32)
                for name in row
                if name != "next_sentence_label"
            } | label
        pieces = literal(row["tokens"])
        pieces = pieces if label else pieces[: self.data.max_sequence_length]
        return self.from_pieces(pieces, literal(row["segment_ids"]) if label else None) | label

    def columns(self, rows: np.ndarray, epoch: int) -> dict[str, np.ndarray]:
        batch = self.table.take(rows)
        if "data" in batch:  # the Cerebras Model Zoo stacks its features
            stacked = batch.pop("labels").swapaxes(0, 1) if "labels" in batch else ()
            batch = dict(zip(INPUTS, batch["data"].swapaxes(0, 1), strict=False)) | dict(
                zip(MASKED, stacked, strict=False)
            )
        if "labels" not in batch:
            batch |= self._mask(batch["input_ids"], batch["attention_mask"], rows, epoch)
        if self.data.dynamic_mlm_scale:
            masked = batch["masked_lm_mask"].sum() if "masked_lm_mask" in batch else (batch["labels"] >= 0).sum()
            batch["mlm_loss_scale"] = np.full((len(rows), 1), len(rows) / max(1, masked), np.float32)
        return batch

    @cached_property
    def _ordinary(self) -> np.ndarray:
        """For each id, whether it may be masked or be put in as a random token."""
        ordinary = np.ones(self.tokenizer.vocab_size, bool)
        ordinary[[self.tokenizer.pad_id, *map(self.tokenizer.id_of, ("cls", "sep", "mask"))]] = False
        return ordinary

    def _mask(self, ids: np.ndarray, real: np.ndarray, rows: np.ndarray, epoch: int) -> dict[str, np.ndarray]:
        """Of the chosen tokens, 80% become [MASK], 10% a random token, and 10% stay."""
        most, replacements = self.data.predictions(self.length), np.flatnonzero(self._ordinary)
        labels, positions, weights = np.zeros((3, len(rows), most), np.int32)
        everywhere = np.full(ids.shape, -100, np.int32)
        for index, row in enumerate(rows.tolist()):
            random, tokens = self.random(row, epoch), ids[index]
            wanted = min(most, max(1, round(int(real[index].sum()) * self.data.masked_lm_prob)))
            chosen = self._choose(tokens, np.flatnonzero(self._ordinary[tokens] & (real[index] > 0)), wanted, random)
            size = len(chosen)
            labels[index, :size], positions[index, :size], weights[index, :size] = tokens[chosen], chosen, 1
            everywhere[index, chosen] = tokens[chosen]
            draw, others = random.random(size), replacements[random.integers(len(replacements), size=size)]
            tokens[chosen] = np.where(
                draw < 0.8, self.tokenizer.id_of("mask"), np.where(draw < 0.9, others, tokens[chosen])
            )
        return (
            dict(zip(MASKED, (labels, positions, weights), strict=True))
            if self.data.gather_mlm_labels
            else {"labels": everywhere}
        )

    def _choose(
        self, tokens: np.ndarray, candidates: np.ndarray, wanted: int, random: np.random.Generator
    ) -> np.ndarray:
        if not self.data.mask_whole_word or not len(candidates):
            return np.sort(random.permutation(candidates)[:wanted])
        starts = ~self.tokenizer.continues_word[tokens[candidates[1:]]] | (np.diff(candidates) > 1)
        words, chosen = np.split(candidates, np.flatnonzero(starts) + 1), list[int]()
        for index in random.permutation(len(words)):
            if len(chosen) + len(words[index]) <= wanted:
                chosen += words[index].tolist()
        return np.array(sorted(chosen), int)


@reads(BertData)
def get_train_dataloader(params: Params) -> DataLoader[Any] | None:
    return loader(params, "train_input", BertConfig, MaskedRows)


@reads(BertData)
def get_eval_dataloader(params: Params) -> DataLoader[Any] | None:
    return loader(params, "eval_input", BertConfig, MaskedRows)
