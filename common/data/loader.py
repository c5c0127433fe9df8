"""The order in which a `BatchDataset` is read, and the loader that follows it."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from modelzoo.common.data.dataset import BatchDataset
from modelzoo.common.data.permutation import permute
from modelzoo.common.data.selection import Mixture, Subset

__all__ = ["BatchDataset", "Batches", "BatchesInOrder", "Mixture", "Subset", "batch_loader"]

BATCHES_PER_BLOCK = 64  # the order is worked out, and lengths are grouped, this many batches at a time


class Batches:
    """A batch sampler that can start anywhere in an epoch at no cost. With `repeats`, every epoch is the first."""

    def __init__(
        self, dataset: BatchDataset, batch_size: int, shuffle: bool, drop_last: bool, by_length: bool, repeats: bool
    ) -> None:
        self.dataset = dataset
        self.batch_size = batch_size
        self.shuffle = shuffle
        self.drop_last = drop_last
        self.by_length = by_length
        self.repeats = repeats
        self.epoch = 0

    def __len__(self) -> int:
        whole, rest = divmod(len(self.dataset), self.batch_size)
        return whole + 1 if rest and not self.drop_last else whole

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[np.ndarray]:
        yield from self.starting_at(0)
        if not self.repeats:
            self.epoch += 1

    def starting_at(self, samples: int) -> Iterator[np.ndarray]:
        """The batches that follow the first `samples` of the epoch, which may have been read at another batch size."""
        size, epoch = len(self.dataset), self.epoch
        end = size - (size - samples) % self.batch_size if self.drop_last else size
        block = self.batch_size * BATCHES_PER_BLOCK
        first = samples
        if self.by_length:  # a block is sorted as a whole, so go back to the start of this one
            first -= (samples - samples % self.batch_size) % block
        for start in range(first, end, block):
            batches = self._block(np.arange(start, min(start + block, end)), epoch)
            already_read = max(0, samples - start) // self.batch_size
            for rows in batches[already_read:]:
                yield rows + epoch * size

    def _block(self, positions: np.ndarray, epoch: int) -> list[np.ndarray]:
        seed = self.dataset.seed
        rows = permute(positions, len(self.dataset), seed, epoch) if self.shuffle else positions
        if self.by_length:
            rows = rows[np.argsort(self.dataset.lengths_in_epoch(rows, epoch), kind="stable")]
        batches = [rows[offset : offset + self.batch_size] for offset in range(0, len(rows), self.batch_size)]
        if self.by_length and self.shuffle:  # or every block would run from its shortest batch to its longest
            whole = len(rows) // self.batch_size
            order = permute(np.arange(whole), whole, seed, epoch, int(positions[0]))
            batches[:whole] = [batches[index] for index in order]
        return batches


class BatchesInOrder:
    """A batch sampler for prediction: every row once, in order, and no batch across one of the `boundaries`."""

    def __init__(self, boundaries: Sequence[int], batch_size: int) -> None:
        self.batch_size = batch_size
        self._starts = [range(start, end, batch_size) for start, end in pairwise(boundaries)]

    def __len__(self) -> int:
        return sum(map(len, self._starts))

    def __iter__(self) -> Iterator[np.ndarray]:
        for starts in self._starts:
            for start in starts:
                yield np.arange(start, min(start + self.batch_size, starts.stop))


def _already_collated(batch: Any) -> Any:
    return batch


def batch_loader(
    dataset: BatchDataset, batches: Iterable[Any], workers: int, prefetch: int, persistent: bool
) -> DataLoader[Any]:
    options: dict[str, Any] = {"prefetch_factor": prefetch, "persistent_workers": persistent} if workers else {}
    return DataLoader(dataset, batch_sampler=batches, collate_fn=_already_collated, num_workers=workers, **options)
