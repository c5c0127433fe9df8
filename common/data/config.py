"""The keys that every data section has, and the way from them to a loader."""

import os
from collections.abc import Callable, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import torch
from pydantic import AfterValidator, Field, field_validator, model_validator
from torch.utils.data import DataLoader

from modelzoo.common.data.dataset import BatchDataset
from modelzoo.common.data.loader import Batches, BatchesInOrder, batch_loader
from modelzoo.common.data.selection import Mixture
from modelzoo.common.data.subsets import KeptRows, at_fractions, at_positions, parse_fractions
from modelzoo.common.params import Params, Section
from modelzoo.common.params.section import Count, Invalid, Positive, Rate
from modelzoo.errors import InputError, MissingData
from modelzoo.process import usable_cores

SAMPLE = "sample://"


def _valid_fractions(text: str) -> str:
    parse_fractions(text)
    return text


Fractions = Annotated[str, AfterValidator(_valid_fractions)]


class Part(Section):
    """One entry of a `mixture`."""

    data_dir: str
    weight: Annotated[Rate, Field(le=1e18)]  # so that their sum is finite
    data_subset: Fractions | None = None


class DataConfig(Section):
    """The keys that every data section has. `loader` applies them all, so a model's own code only opens one folder."""

    processors: ClassVar[tuple[str, ...]] = ()  # the Cerebras Model Zoo's names for this loader
    no_effect: ClassVar[tuple[str, ...]] = ("shuffle_buffer", "repeat", "mixed_precision", "vocab_size", "sort_files")

    data_dir: str | list[str] | None = None
    """A folder of shards, several, or a built-in sample such as `sample://text`. By default the training data's."""
    split: Literal["train", "val", "test"] | None = None
    """Which part of `data_dir` to read; evaluation takes `val` if it is there."""
    mixture: list[Part] | None = None
    """In place of `data_dir`: a list of `{data_dir, weight}`, each with a `data_subset` if wanted."""
    data_subset: Fractions | None = None
    """Fractions of the samples to keep, such as `0.0-0.9`: of all `data_dir`s in turn, or of each part of a mixture."""
    num_samples: Positive | None = None
    """Samples in an epoch, drawn at random; by default all. Prediction takes the first so many."""
    data_processor: str | None = None
    """The Cerebras Model Zoo's name for the loader. The files themselves decide how they are read."""
    batch_size: Positive
    """Samples for each step, over all ranks."""
    shuffle: bool | None = None
    """By default on for training."""
    shuffle_seed: Count | None = None
    """Seeds the order and the masking; by default the run's seed."""
    drop_last: bool | None = None
    """Leave out a short last batch. By default on for training, and off for evaluation."""
    group_by_length: bool = False
    """Batch samples of similar length, and cut each batch's padding. Batches then differ in shape. Prediction ignores it."""
    buckets: list[int] | None = None
    """Batch samples of similar length, keeping the padding."""
    num_workers: Count = 0
    """Processes that prepare batches, up to one for each core. The batches do not depend on it."""
    prefetch_factor: Positive = 10
    """Batches that each worker prepares ahead."""
    persistent_workers: bool = True
    """Keep the workers between epochs."""

    @field_validator("data_processor")
    @classmethod
    def _known_processor(cls, name: str | None) -> str | None:
        if name and name not in cls.processors:
            # The vendor has many more, with names so alike that the nearest would often read other files.
            raise ValueError(
                f"the data processor {name!r} is not supported by this model, which has {', '.join(cls.processors)}. "
                "For other data, make shards with `modelzoo preprocess`, and leave this key out."
            )
        return name

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.mixture is not None and (self.data_dir or not sum(part.weight for part in self.mixture)):
            raise Invalid("mixture", "it takes the place of data_dir, and needs a weight above 0.")
        return self

    def sample_folder(self, name: str) -> Path:
        """The folder of a `sample://` name."""
        raise InputError(f"This loader has no built-in sample {SAMPLE}{name}.")

    def folder(self, source: str, training: bool, inherited: bool = False) -> Path | None:
        """The folder of the wanted split, or None where evaluation borrows a `data_dir` that has no `val`."""
        expanded = Path(os.path.expandvars(source)).expanduser()
        root = self.sample_folder(source.removeprefix(SAMPLE)) if source.startswith(SAMPLE) else expanded
        if self.split in ("val", "test") or (self.split is None and not training and (root / "val").is_dir()):
            return root / (self.split or "val")
        return None if inherited and self.split is None and root.is_dir() else root

    def folders(self, params: Params, name: str) -> list[Path]:
        """The folders that the section `name` reads: its own, or else the training data's."""
        own = [part.data_dir for part in self.mixture] if self.mixture else self.data_dir
        training = params.get("train_input", {})
        sources = own or training.get("data_dir") or [part["data_dir"] for part in training.get("mixture") or ()]
        if not sources:
            raise MissingData(params.problems.problem_at((name, "data_dir"), "this key is not set. Add it."))
        sources = sources if isinstance(sources, list) else [sources]
        found = (self.folder(str(source), name == "train_input", inherited=not own) for source in sources)
        return [folder for folder in found if folder]

    def loader(self, params: Params, name: str, open_folder: Callable[[Path], BatchDataset]) -> DataLoader[Any] | None:
        """The loader of the section `name`, or None if it borrows training data that has no `val` part."""
        datasets = self._open(params, name, open_folder)
        if not datasets:
            return None
        folders = self._kept_rows(datasets)
        batches: Batches | BatchesInOrder
        if params.predicts:
            dataset, batches = self._in_order(folders)
        else:
            dataset = self._mixed(folders)
            batches = self._sampler(dataset, name)

        if self.shuffle_seed is not None:
            dataset.seed = self.shuffle_seed
        else:  # evaluation's masks are the same in every run, so that runs can be compared
            dataset.seed = torch.initial_seed() if name == "train_input" else 0
        workers = min(self.num_workers, usable_cores())
        return batch_loader(dataset, batches, workers, self.prefetch_factor, self.persistent_workers)

    def _open(self, params: Params, name: str, open_folder: Callable[[Path], BatchDataset]) -> list[BatchDataset]:
        folders = self.folders(params, name)
        try:
            datasets = [open_folder(folder) for folder in folders]
        except MissingData as error:
            section = name if self.data_dir or self.mixture else "train_input"
            raise MissingData(params.problems.problem_at((section, "data_dir"), str(error))) from error
        first_row = 0
        for dataset in datasets:
            if not len(dataset):
                raise InputError(f"{name}.data_dir holds too little data for one sample. Lower max_sequence_length.")
            dataset.predicting = params.predicts
            dataset.first_row = first_row
            first_row += len(dataset)
            if not params.predicts:
                dataset.check_for_labels()
        return datasets

    def _kept_rows(self, datasets: Sequence[BatchDataset]) -> list[KeptRows]:
        """Apply `data_subset`."""
        folders = [KeptRows(dataset) for dataset in datasets]
        if not self.mixture:
            return at_fractions(folders, self.data_subset)
        kept = []
        for rows, part in zip(folders, self.mixture, strict=True):
            kept += at_fractions(at_fractions([rows], part.data_subset), self.data_subset)
        return kept

    def _mixed(self, folders: Sequence[KeptRows]) -> BatchDataset:
        """Apply `mixture` and `num_samples`."""
        parts = [rows.as_dataset() for rows in folders if rows]
        fixed_shape = not any(rows.dataset.trims for rows in folders)
        if self.mixture:
            return Mixture(parts, [part.weight for part in self.mixture], self.num_samples, fixed_shape)
        whole = Mixture(parts, list(map(len, parts)), None, fixed_shape) if len(parts) > 1 else parts[0]
        return Mixture([whole], [1], self.num_samples) if self.num_samples else whole

    def _sampler(self, dataset: BatchDataset, name: str) -> Batches:
        training = name == "train_input"
        shuffle = training if self.shuffle is None else self.shuffle
        drop_last = training if self.drop_last is None else self.drop_last
        if drop_last and len(dataset) < self.batch_size:
            raise InputError(
                f"{name}.batch_size is {self.batch_size}, but the data has only {len(dataset)} samples. Lower it."
            )
        by_length = self.group_by_length or bool(self.buckets)
        return Batches(dataset, self.batch_size, shuffle, drop_last, by_length, repeats=not training)

    def _in_order(self, folders: Sequence[KeptRows]) -> tuple[BatchDataset, BatchesInOrder]:
        """For prediction: each selected record once, as the input has them, whatever a mixture's weights."""
        if self.num_samples:
            folders = at_positions(folders, [(0, self.num_samples)])
        whole_records = (rows.in_whole_records() for rows in folders)
        parts = [rows.as_dataset() for rows in whole_records if rows]
        if not parts:
            raise InputError("data_subset keeps only later rows of a long text, and no text's first. Widen it.")
        dataset = Mixture(parts, list(map(len, parts))) if len(parts) > 1 else parts[0]
        return dataset, BatchesInOrder([0, *accumulate(map(len, parts))], self.batch_size)
