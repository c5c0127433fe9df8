"""Datasets that make a whole batch at once, and the loader that orders them."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map, tree_map_only
from torch.utils.data import DataLoader, Dataset

from modelzoo.common.data.permutation import permute
from modelzoo.errors import InputError

BATCHES_PER_BLOCK = 64  # the order is worked out, and lengths are grouped, this many batches at a time


class BatchDataset(Dataset[Any]):
    """Define `__len__` and `batch`. A sample's random choices should come from `random`, so that they depend on the
    seed, the epoch and the sample alone: not on the batch size, the workers or the ranks."""

    seeds_itself = True  # so the harness need not seed the global generators for each batch
    seed = 0
    predicting = False  # then labels may be absent, and nothing should be cropped or augmented
    assets: dict[str, str] = {}

    def __len__(self) -> int:
        raise NotImplementedError

    def batch(self, rows: np.ndarray, epoch: int) -> Any:
        """NumPy arrays or tensors, in a dict or a tuple."""
        raise NotImplementedError

    def lengths(self, rows: np.ndarray) -> np.ndarray:
        """Each sample's real tokens, for `group_by_length`."""
        return np.zeros(len(rows))

    def check_for_labels(self) -> None:
        """Raise if the data has no labels. Called unless the run only predicts."""

    def random(self, row: int, epoch: int) -> np.random.Generator:
        return np.random.default_rng((self.seed, epoch, row))

    def __getitems__(self, indices: Sequence[int]) -> Any:
        # An index counts on through the epochs, which tells a worker the epoch without any shared state.
        epochs, rows = np.divmod(np.asarray(indices), len(self))
        return tree_map_only(np.ndarray, torch.from_numpy, self.batch(rows, int(epochs[0])))

    def __getitem__(self, index: int) -> Any:
        if not -len(self) <= index < len(self):
            raise IndexError(index)
        return tree_map(lambda column: column[0], self.__getitems__([index % len(self)]))


class Batches:
    """A batch sampler that can start anywhere in an epoch at no cost."""

    def __init__(
        self, dataset: BatchDataset, batch_size: int, shuffle: bool, drop_last: bool, by_length: bool, repeats: bool
    ) -> None:
        self.dataset, self.batch_size, self.shuffle, self.drop_last = dataset, batch_size, shuffle, drop_last
        self.by_length, self.repeats, self.epoch = by_length, repeats, 0

    def __len__(self) -> int:
        return (len(self.dataset) + (0 if self.drop_last else self.batch_size - 1)) // self.batch_size

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[np.ndarray]:
        yield from self.starting_at(0)
        self.epoch += not self.repeats

    def starting_at(self, samples: int) -> Iterator[np.ndarray]:
        size, step, epoch, seed = len(self.dataset), self.batch_size, self.epoch, self.dataset.seed
        end = size - (size - samples) % step if self.drop_last else size
        block = step * BATCHES_PER_BLOCK
        first = samples - (samples - samples % step) % block if self.by_length else samples
        for start in range(first, end, block):
            rows = np.arange(start, min(start + block, end))
            if self.shuffle:
                rows = permute(rows, size, seed, epoch)
            if self.by_length:
                rows = rows[np.argsort(self.dataset.lengths(rows), kind="stable")]
            batches = [rows[offset : offset + step] + epoch * size for offset in range(0, len(rows), step)]
            if self.by_length and self.shuffle:
                whole = len(rows) // step
                batches[:whole] = [batches[index] for index in permute(np.arange(whole), whole, seed, epoch, start)]
            yield from batches[max(0, samples - start) // step :]


class Mixture(BatchDataset):
    """Several datasets as one, each giving its weight's share of the samples, repeated or cut short as needed."""

    def __init__(self, parts: Sequence[BatchDataset], weights: Sequence[float], size: int | None = None) -> None:
        self.parts = parts
        shares = np.cumsum([0, *weights]) / sum(weights)
        self._starts = np.round(shares * (size or sum(map(len, parts)))).astype(np.int64)
        self.assets = parts[0].assets
        if len({part.assets["tokenizer.json"] for part in parts if "tokenizer.json" in part.assets}) > 1:
            raise InputError("The data folders were made with different tokenizers. Preprocess them with the same one.")

    def __len__(self) -> int:
        return int(self._starts[-1])

    def batch(self, rows: np.ndarray, epoch: int) -> Any:
        sources, samples = self._starts.searchsorted(rows, "right") - 1, []
        for row, source in zip(rows, sources, strict=True):
            part, quota = self.parts[source], self._starts[source + 1] - self._starts[source]
            # Each epoch goes on where the last stopped, so that a part with a small weight is still all used.
            passes, position = divmod(epoch * quota + row - self._starts[source], len(part))
            own_rows = (
                np.array([position])
                if quota == len(part)
                else permute(np.array([position]), len(part), self.seed, passes)
            )
            part.seed = self.seed
            samples.append(part.batch(own_rows, int(passes)))
        return tree_map(lambda *columns: np.concatenate(columns), *samples)


class Subset(BatchDataset):
    """Ranges of another dataset's rows."""

    def __init__(self, whole: BatchDataset, ranges: Sequence[tuple[int, int]]) -> None:
        self.whole, self.assets = whole, whole.assets
        self._firsts = np.array([start for start, _ in ranges])
        self._starts = np.cumsum([0, *(end - start for start, end in ranges)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def batch(self, rows: np.ndarray, epoch: int) -> Any:
        ranges = self._starts.searchsorted(rows, "right") - 1
        self.whole.seed = self.seed
        return self.whole.batch(rows - self._starts[ranges] + self._firsts[ranges], epoch)


def _already_collated(batch: Any) -> Any:
    return batch


def batch_loader(
    dataset: BatchDataset, batches: Batches, workers: int, prefetch: int, persistent: bool
) -> DataLoader[Any]:
    options: dict[str, Any] = {"prefetch_factor": prefetch, "persistent_workers": persistent} if workers else {}
    sampler: Any = batches
    return DataLoader(dataset, batch_sampler=sampler, collate_fn=_already_collated, num_workers=workers, **options)
