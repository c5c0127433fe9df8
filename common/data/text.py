"""What the text models' datasets share."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from modelzoo.common.data.auto_sizes import fill_auto
from modelzoo.common.data.dataset import BatchDataset
from modelzoo.common.data.info import DataInfo
from modelzoo.common.data.shards import Shards
from modelzoo.common.data.tokenizer import Tokenizer
from modelzoo.errors import InputError

__all__ = ["RowTable", "TokenDataset", "fill_auto", "without_padding"]

LENGTH_STEP = 8  # cut batches to a multiple of this, so that there are few shapes


class RowTable(Protocol):
    """Named columns whose rows can be read at random: `Shards`, or one of the vendor's text folders."""

    @property
    def task(self) -> str | None:
        """The preprocessing task that made it, if we did."""

    @property
    def manifest(self) -> dict[str, Any]: ...

    @property
    def assets(self) -> dict[str, str]: ...

    @property
    def columns(self) -> Mapping[str, tuple[tuple[int, ...], np.dtype]]:
        """The shape of one row of each column, and its dtype."""

    def __len__(self) -> int: ...

    def take(self, rows: np.ndarray) -> dict[str, np.ndarray]: ...


SomeTable = TypeVar("SomeTable", bound=RowTable)


class TokenDataset(BatchDataset, Generic[SomeTable]):
    """Rows of token ids from one folder, checked against the model's sizes."""

    def __init__(self, folder: Path, table: SomeTable, vocab_size: int, tasks: Sequence[str]) -> None:
        """`tasks` are the kinds of our shards that suit."""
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

    def info(self) -> DataInfo:
        # The vendor's text folders have no checksums, so only a change in their number of rows is noticed.
        fingerprint = self.table.fingerprint if isinstance(self.table, Shards) else f"{len(self.table)} rows"
        gaps = frozenset(self.table.manifest.get("class_gaps", ()))
        has_chats = self.table.manifest.get("has_chats", False)
        return DataInfo(
            str(self.folder), self.assets, fingerprints=(fingerprint,), class_gaps=gaps, has_chats=has_chats
        )

    def record_boundary(self, row: int) -> int:
        def continues_record(row: int) -> bool:
            before, here = self.table.take(np.array([row - 1, row]))["record"]
            return before == here

        while "record" in self.table.columns and 0 < row < len(self) and continues_record(row):
            row += 1
        return row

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
