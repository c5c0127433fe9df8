"""The base class of data sets that make a whole batch at once, and what it offers the harness."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset

from modelzoo.common.data.classes import LABELS, Classes
from modelzoo.common.data.info import DataInfo
from modelzoo.device.torch_internals import tree_map, tree_map_only
from modelzoo.errors import InputError

Record = dict[str, Any]  # one line of predictions.jsonl


class Output(NamedTuple):
    """What the model's `predict` made of one batch."""

    batch: Any
    result: Any
    rows: np.ndarray  # of the data set that the batch came from


def plain_records(outputs: Iterator[Output]) -> Iterator[Record]:
    """One record for each row of the results, for data that has no better way to write them."""
    for output in outputs:
        columns = output.result if isinstance(output.result, dict) else {"prediction": output.result}
        lists = [column.tolist() if torch.is_tensor(column) else column for column in columns.values()]
        for row in zip(*lists, strict=True):
            yield dict(zip(columns, row, strict=True))


def refuse_other_ids(own: Classes, classes: Classes) -> None:
    """For data that cannot renumber its labels: its ids must be those of the `classes` already."""
    if own.ids_in(classes) == list(range(len(own))):
        return
    fix = (
        f"Preprocess it again with --labels {shlex.quote(','.join(map(str, classes.names)))}"
        if own.asset == LABELS
        else "Preprocess all the images in one command, with --val_input for those to evaluate on."
    )
    raise InputError(
        f"{own.source} and {classes.source} have different {own.noun}s ({own} against {classes}), so their ids mean "
        f"different things. {fix}"
    )


class BatchDataset(Dataset[Any]):
    """Rows that are read a batch at a time. A subclass defines `__len__` and `batch`; the rest is optional.

    A sample's random choices should come from `random`, so that they depend on the seed, the epoch and the sample
    alone: not on the batch size, the workers or the ranks.
    """

    seeds_itself = True  # so the harness need not seed the global generators for each batch
    assets: dict[str, str] = {}  # text files that say what the ids mean, such as tokenizer.json
    # If rows may be lengthened to join longer ones: the value that pads each feature, where it is not 0.
    padding: Mapping[str, int] | None = None

    trims = False  # whether each batch is cut to its longest row, so that batches differ in shape

    renumbers = False  # whether `batch` gives its labels through `class_ids`, so that they can be matched by name

    # The loader sets these.
    class_ids: np.ndarray | None = None  # for each class of this data, its id in the run; None if they are the same
    seed = 0
    predicting = False  # then labels may be absent, and nothing should be cropped or augmented
    first_row = 0  # how many rows the folders before this one have

    def __len__(self) -> int:
        raise NotImplementedError

    def batch(self, rows: np.ndarray, epoch: int) -> Any:
        """NumPy arrays or tensors, in a dict or a tuple."""
        raise NotImplementedError

    def info(self) -> DataInfo:
        """What the ids in the rows mean."""
        return DataInfo(assets=self.assets)

    def match_classes(self, classes: Classes) -> None:
        """From now on, give labels as ids among these classes, which have all of this data's."""
        own = self.info().classes
        if not self.renumbers:
            return refuse_other_ids(own, classes)
        ids = own.ids_in(classes)
        self.class_ids = (
            None if ids == list(range(len(ids))) else np.array([index or 0 for index in ids])
        )  # None is a gap

    def lengths(self, rows: np.ndarray) -> np.ndarray:
        """Each sample's real tokens, for `group_by_length`."""
        return np.zeros(len(rows))

    def lengths_in_epoch(self, rows: np.ndarray, epoch: int) -> np.ndarray:
        """The same, for a data set whose rows are other samples in each epoch."""
        return self.lengths(rows)

    def check_for_labels(self) -> None:
        """Raise if the data has no labels. Called unless the run only predicts."""

    def record_boundary(self, row: int) -> int:
        """The first row from `row` on that starts a record. It differs where a long text takes several rows."""
        return row

    def prediction_records(self, outputs: Iterator[Output], folder: Path, info: DataInfo) -> Iterator[Record]:
        """The lines of `predictions.jsonl`. Other files may go into `folder`; `info` has the model's label names."""
        return plain_records(outputs)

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
