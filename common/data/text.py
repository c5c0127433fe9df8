"""What the text models' datasets share."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from modelzoo.common.data.loader import BatchDataset
from modelzoo.common.data.manifest import read_manifest
from modelzoo.common.data.tokenizer import Tokenizer
from modelzoo.errors import InputError, MissingData

# For `auto` when compiling without the data.
STAND_INS = {"vocab_size": 32_000, "max_seq_length": 512, "num_labels": 2, "num_classes": 2, "channels": 3}
LENGTH_STEP = 8  # cut batches to a multiple of this, so that there are few shapes


class TokenDataset(BatchDataset):
    """Rows of token ids from one folder, checked against the model's sizes."""

    def __init__(self, folder: Path, table: Any, vocab_size: int, tasks: Sequence[str]) -> None:
        """`table` has the methods of `Shards`; `tasks` are the kinds of our shards that suit."""
        self.folder, self.table, self.vocab_size = folder, table, vocab_size
        self.assets = table.assets
        if table.task not in (None, *tasks):
            raise InputError(
                f"{folder} was made by `modelzoo preprocess {table.task}`, and this model reads {' or '.join(tasks)} shards."
            )
        if (needed := table.manifest.get("vocab_size", 0)) > vocab_size:
            raise InputError(
                f"model.vocab_size is {vocab_size}, but the tokenizer of {folder} has {needed} ids. "
                f"Set it to at least {needed}, or to auto."
            )

    def __len__(self) -> int:
        return len(self.table)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer.from_assets(self.assets, str(self.folder))

    def check_length(self, length: int, wanted: int | None, positions: int | None) -> None:
        if wanted not in (None, length):
            raise InputError(
                f"max_sequence_length is {wanted}, but the rows in {self.folder} have {length} tokens. "
                "Leave the key out, or preprocess again."
            )
        if positions is not None and length > positions:
            raise InputError(
                f"The sequences from {self.folder} have {length} tokens, but model.max_position_embeddings is "
                f"{positions}. Raise it, or use shorter sequences."
            )

    def check_for_labels(self) -> None:
        manifest = self.table.manifest
        settings = manifest.get("settings", {})
        if (
            manifest.get("kept", {}).get("without a label")
            or settings.get("no_labels")
            or not settings.get("target_lang", True)
        ):
            raise InputError(f"{self.folder} has rows without labels, so it is only for --mode predict.")

    def checked(self, ids: np.ndarray) -> np.ndarray:
        if ids.size and ids.max() >= self.vocab_size:
            raise InputError(
                f"{self.folder} holds token id {ids.max()}, but model.vocab_size is {self.vocab_size}. "
                "Set it to the size of the tokenizer that made the data."
            )
        return ids.astype(np.int32)

    def lengths(self, rows: np.ndarray) -> np.ndarray:
        masks = self.table.take(rows).get("attention_mask")
        return np.zeros(len(rows)) if masks is None else masks.sum(1)


def without_padding(batch: dict[str, np.ndarray], mask: str, columns: Sequence[str]) -> dict[str, np.ndarray]:
    """Cut the columns after the batch's last real token."""
    longest = int(np.flatnonzero(batch[mask].any(0)).max(initial=0)) + 1
    length = -(-longest // LENGTH_STEP) * LENGTH_STEP
    return {name: np.ascontiguousarray(x[:, :length]) if name in columns else x for name, x in batch.items()}


def fill_auto(section: dict[str, Any], facts: dict[str, str], config: Any, params: Any) -> None:
    """Replace each `auto` in a model section with a fact from the `data_params.json` of the run's data."""
    run = params.get("runconfig", {})
    for key in [key for key in facts if section.get(key) == "auto"]:
        try:
            section[key] = _fact(key, facts[key], config, params)
        except MissingData:
            if not (run.get("compile_only") or run.get("validate_only")):
                raise
            section[key] = STAND_INS[facts[key]]
            params.problems.warnings.append(f"model.{key} is `auto` and there is no data, so {section[key]} stands in.")


def _fact(key: str, fact: str, config: Any, params: Any) -> int:
    trains = params.get("runconfig", {}).get("mode") in (None, "train", "train_and_eval")
    names = ("predict_input", "eval_input", "train_input")[:: -1 if trains else 1]
    given = [(name, part[0] if isinstance(part := params[name], list) else part) for name in names if name in params]
    sources = [(name, part) for name, part in given if part.get("data_dir") or part.get("mixture")] or given
    if not sources:
        raise InputError(f"model.{key} is `auto`, but the params name no data to take it from. Give the number.")
    name, part = sources[0]
    folder = config.read(params.for_section(name, part), name).folders(params, name)[0]
    manifest = read_manifest(folder)
    if (value := manifest.get(fact, manifest.get("processing", {}).get(fact))) is None:
        raise InputError(
            f"model.{key} is `auto`, but {folder} has no data_params.json that states it. Give the number."
        )
    return value
