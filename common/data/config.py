"""The keys that every data section has, and the way from them to a loader."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import torch
from pydantic import field_validator, model_validator
from torch.utils.data import DataLoader

from modelzoo.common.data.loader import BatchDataset, Batches, Mixture, Subset, batch_loader
from modelzoo.common.params import Params, Section
from modelzoo.common.params.section import Count, Invalid, Positive, Rate
from modelzoo.errors import InputError, MissingData, suggest
from modelzoo.process import usable_cores

SAMPLE = "sample://"


def _fractions(text: str) -> list[tuple[float, float]]:
    matches = [re.fullmatch(r"\s*(\d*\.?\d+)-(\d*\.?\d+)\s*", part) for part in text.split(",")]
    pairs = [(float(match[1]), float(match[2])) for match in matches if match]
    edges = [edge for pair in pairs for edge in pair]
    if not all(matches) or edges != sorted(edges) or edges[-1] > 1:
        raise ValueError(f"expected ascending fractions such as 0.0-0.5,0.7-1.0, got {text!r}.")
    return pairs


class Part(Section):
    data_dir: str
    weight: Rate
    data_subset: str | None = None


class DataConfig(Section):
    processors: ClassVar[tuple[str, ...]] = ()  # the Cerebras Model Zoo's names for this loader
    no_effect: ClassVar[tuple[str, ...]] = ("shuffle_buffer", "repeat", "mixed_precision", "vocab_size", "sort_files")

    data_dir: str | list[str] | None = None
    """A folder of shards, several, or a built-in sample such as `sample://text`. By default the training data's."""
    split: Literal["train", "val", "test"] | None = None
    """Which part of `data_dir` to read; evaluation takes `val` if it is there."""
    mixture: list[Part] | None = None
    """In place of `data_dir`: a list of `{data_dir, weight}`."""
    data_subset: str | None = None
    """Fractions of the samples to keep, such as `0.0-0.9`."""
    num_samples: Positive | None = None
    """Samples in an epoch; by default all."""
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
    """Batch samples of similar length, and cut each batch's padding. Batches then differ in shape."""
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
            raise ValueError(f"this model has no data processor {name!r}. {suggest(name, cls.processors)}")
        return name

    @field_validator("data_subset")
    @classmethod
    def _valid_subset(cls, text: str | None) -> str | None:
        return text if text is None or _fractions(text) else None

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
        own = [part.data_dir for part in self.mixture] if self.mixture else self.data_dir
        training = params.get("train_input", {})
        sources = own or training.get("data_dir") or [part["data_dir"] for part in training.get("mixture") or ()]
        if not sources:
            raise MissingData(f"{params.problems.origin((name,))}: {name}.data_dir is not set. Add it.".lstrip(": "))
        found = (
            self.folder(str(one), name == "train_input", not own)
            for one in (sources if isinstance(sources, list) else [sources])
        )
        return [folder for folder in found if folder]

    def loader(self, params: Params, name: str, open_folder: Callable[[Path], BatchDataset]) -> DataLoader[Any] | None:
        training = name == "train_input"
        try:
            parts = [open_folder(folder) for folder in self.folders(params, name)]
        except MissingData as error:
            key = (name if self.data_dir or self.mixture else "train_input", "data_dir")
            where = f"{params.problems.origin(key)}: {'.'.join(key)}: ".lstrip(": ")
            raise MissingData(str(error) if "is not set" in str(error) else where + str(error)) from error
        if not parts:
            return None
        if not all(map(len, parts)):
            raise InputError(f"{name}.data_dir holds too little data for one sample. Lower max_sequence_length.")
        predicting = params.get("runconfig", {}).get("mode") == "predict"  # then every row, in order
        for part in parts:
            part.predicting = predicting
            if not predicting:
                part.check_for_labels()
        if self.mixture:
            parts = [_subset(part, entry.data_subset) for part, entry in zip(parts, self.mixture, strict=True)]
            dataset: BatchDataset = Mixture(parts, [entry.weight for entry in self.mixture], self.num_samples)
        else:
            dataset = _subset(Mixture(parts, list(map(len, parts))) if len(parts) > 1 else parts[0], self.data_subset)
            dataset = Mixture([dataset], [1], self.num_samples) if self.num_samples else dataset

        # Evaluation's masks are the same in every run, so that runs can be compared.
        dataset.seed = self.shuffle_seed if self.shuffle_seed is not None else torch.initial_seed() if training else 0
        shuffle, drop_last = (training if value is None else value for value in (self.shuffle, self.drop_last))
        if drop_last and not predicting and len(dataset) < self.batch_size:
            raise InputError(
                f"{name}.batch_size is {self.batch_size}, but the data has only {len(dataset)} samples. Lower it."
            )
        by_length = (self.group_by_length or bool(self.buckets)) and not predicting
        batches = Batches(
            dataset, self.batch_size, shuffle and not predicting, drop_last and not predicting, by_length, not training
        )
        workers = min(self.num_workers, usable_cores())
        return batch_loader(dataset, batches, workers, self.prefetch_factor, self.persistent_workers)


def _subset(dataset: BatchDataset, fractions: str | None) -> BatchDataset:
    if fractions is None:
        return dataset
    ranges = [(int(start * len(dataset)), int(end * len(dataset))) for start, end in _fractions(fractions)]
    if not sum(end - start for start, end in ranges):
        raise InputError(f"data_subset {fractions} keeps none of the {len(dataset)} samples. Widen it.")
    return Subset(dataset, ranges)
