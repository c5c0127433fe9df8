"""Data sets made of other data sets' rows: subsets and mixtures."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from modelzoo.common.data.classes import Classes
from modelzoo.common.data.dataset import BatchDataset
from modelzoo.common.data.info import DataInfo, merge
from modelzoo.common.data.permutation import permute
from modelzoo.device.torch_internals import tree_map
from modelzoo.errors import InputError

Range = tuple[int, int]  # the first row, and the one after the last


class Selection(BatchDataset):
    """Rows picked from other data sets. It only says where each row lives; all that a row offers comes from there."""

    parts: Sequence[BatchDataset]
    fixed_shape = False  # whether every batch is padded to the longest part's rows

    def locate(self, rows: np.ndarray, epoch: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each row: the index of its part, its row there, and the pass over that part which it belongs to."""
        raise NotImplementedError

    def _groups(self, rows: np.ndarray, epoch: int) -> Iterator[tuple[np.ndarray, BatchDataset, np.ndarray, int]]:
        """The rows that one call to a part can serve: their places in `rows`, the part, its rows and its epoch."""
        indices, part_rows, passes = self.locate(rows, epoch)
        for index, part_epoch in dict.fromkeys(zip(indices.tolist(), passes.tolist(), strict=True)):
            places = np.flatnonzero((indices == index) & (passes == part_epoch))
            part = self.parts[index]
            part.seed = self.seed
            yield places, part, part_rows[places], part_epoch

    def batch(self, rows: np.ndarray, epoch: int) -> Any:
        places, batches = [], []
        for own_places, part, part_rows, part_epoch in self._groups(rows, epoch):
            places.append(own_places)
            batches.append(part.batch(part_rows, part_epoch))
        if len(batches) == 1 and not self.fixed_shape:
            return batches[0]
        order = np.concatenate(places).argsort()
        return tree_map(lambda *columns: self._join(columns)[order], *self._padded(batches))

    def _padded(self, batches: list[Any]) -> list[Any]:
        """Parts may have rows of different lengths, or may each have cut their own batch's padding."""
        if not isinstance(batches[0], dict):
            return batches
        shapes_to_hold = batches + (self._first_rows if self.fixed_shape else [])
        if unshared := {name for batch in shapes_to_hold for name in batch.keys() ^ batches[0].keys()}:
            raise InputError(
                f"Only some of the data folders have {', '.join(sorted(unshared))}, so their rows cannot share a "
                "batch. Preprocess them with the same task and flags."
            )
        if (padding := leaves(self)[0].padding) is None:
            return batches
        largest = {name: np.max([batch[name].shape[1:] for batch in shapes_to_hold], 0) for name in batches[0]}
        return [{name: _pad(batch[name], largest[name], padding.get(name, 0)) for name in largest} for batch in batches]

    @cached_property
    def _first_rows(self) -> list[Any]:
        return [part.batch(np.zeros(1, int), 0) for part in self.parts]

    def _join(self, columns: Sequence[Any]) -> np.ndarray:
        if len(shapes := dict.fromkeys(tuple(column.shape[1:]) for column in columns)) > 1:
            raise InputError(
                f"Samples of the shapes {' and '.join(str(list(shape)) for shape in shapes)} cannot share a batch. "
                "Give the folders one size (crop_size or max_sequence_length) and leave group_by_length off, "
                "or set batch_size to 1."
            )
        return np.concatenate([np.asarray(column) for column in columns])

    def lengths(self, rows: np.ndarray) -> np.ndarray:
        return self.lengths_in_epoch(rows, 0)

    def lengths_in_epoch(self, rows: np.ndarray, epoch: int) -> np.ndarray:
        lengths = np.zeros(len(rows))
        for places, part, part_rows, part_epoch in self._groups(rows, epoch):
            lengths[places] = part.lengths_in_epoch(part_rows, part_epoch)
        return lengths

    def info(self) -> DataInfo:
        return merge(part.info() for part in self.parts)

    def match_classes(self, classes: Classes) -> None:
        for part in self.parts:
            part.match_classes(classes)

    @property
    def assets(self) -> dict[str, str]:  # type: ignore[override]
        return dict(self.info().assets)


class Subset(Selection):
    """Ranges of another data set's rows."""

    def __init__(self, whole: BatchDataset, ranges: Sequence[Range]) -> None:
        self.parts = [whole]
        self._firsts = np.array([start for start, _ in ranges])
        self._starts = np.cumsum([0, *(end - start for start, end in ranges)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def locate(self, rows: np.ndarray, epoch: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        ranges = self._starts.searchsorted(rows, "right") - 1
        whole_rows = rows - self._starts[ranges] + self._firsts[ranges]
        return np.zeros_like(rows), whole_rows, np.full_like(rows, epoch)


class Mixture(Selection):
    """Several data sets as one, each giving its weight's share of the samples, repeated or cut short as needed."""

    def __init__(
        self,
        parts: Sequence[BatchDataset],
        weights: Sequence[float],
        size: int | None = None,
        fixed_shape: bool = False,
    ) -> None:
        self.parts = parts
        self.fixed_shape = fixed_shape and len(parts) > 1
        shares = np.cumsum([0, *weights]) / sum(weights)
        self.starts = np.round(shares * (size or sum(map(len, parts)))).astype(np.int64)  # of each part, then the end
        classes = self.info().classes  # refuses parts whose tokenizers differ
        if not any(part.predicting for part in leaves(self)):
            self.match_classes(classes)

    def __len__(self) -> int:
        return int(self.starts[-1])

    def locate(self, rows: np.ndarray, epoch: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        indices = self.starts.searchsorted(rows, "right") - 1
        quotas = np.diff(self.starts)[indices]
        sizes = np.array([len(part) for part in self.parts])[indices]
        # Each epoch goes on where the last stopped, so that a part with a small weight is still all used.
        passes, part_rows = np.divmod(epoch * quotas + rows - self.starts[indices], sizes)
        # A part that is not taken whole is shuffled, so that an epoch is a fair sample of it.
        sampled = quotas != sizes
        for index, number in set(zip(indices[sampled].tolist(), passes[sampled].tolist(), strict=True)):
            group = (indices == index) & (passes == number)
            part_rows[group] = permute(part_rows[group], len(self.parts[index]), self.seed, number)
        return indices, part_rows, passes


def leaves(dataset: BatchDataset) -> list[BatchDataset]:
    """The data sets that really hold the rows."""
    if isinstance(dataset, Selection):
        return [leaf for part in dataset.parts for leaf in leaves(part)]
    return [dataset]


def _pad(column: np.ndarray, shape: np.ndarray, value: int) -> np.ndarray:
    missing = [(0, int(wanted) - size) for wanted, size in zip(shape, column.shape[1:], strict=True)]
    return np.pad(column, [(0, 0), *missing], constant_values=value) if any(map(any, missing)) else column
