"""A run's loaders, opened from its data sections."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from modelzoo.common.data.info import DataInfo, merge
from modelzoo.common.data.offers import DataOffer
from modelzoo.common.trainer import randomness
from modelzoo.common.trainer.run_spec import DataSection, RunSpec
from modelzoo.common.trainer.stream import length_of, undo_sharding
from modelzoo.errors import InputError, MissingData


@dataclass(frozen=True)
class Input:
    """One loader, the section that it was made from, and what its data offers."""

    section: DataSection
    loader: Iterable[Any]
    offer: DataOffer

    @property
    def has_data(self) -> bool:
        return not isinstance(self.loader, _Example)


class _Example(list[Any]):
    """Stands for missing data while compiling: one batch, of the right shapes."""


@dataclass(frozen=True)
class Inputs:
    """All the loaders that the mode reads, and the meaning of their ids, which they must share."""

    training: Input | None
    evaluation: tuple[Input, ...]
    info: DataInfo

    def __iter__(self) -> Iterator[Input]:
        yield from filter(None, (self.training, *self.evaluation))

    @property
    def training_fingerprints(self) -> list[str]:
        return list(self.training.offer.info.fingerprints) if self.training else []

    @property
    def evaluation_fingerprints(self) -> list[str]:
        return [fingerprint for one in self.evaluation for fingerprint in one.offer.info.fingerprints]


def open_inputs(spec: RunSpec, seed: int) -> Inputs:
    training, evaluation = None, []
    for section in spec.sections:
        randomness.seed_run(seed)  # afresh for each, so that no loader's draws depend on which others there are
        loader = _loader(section, spec.compiles_only)
        undo_sharding(loader)
        if section.name == "train_input":
            if loader is None:
                raise InputError("A data function must return a DataLoader or another iterable, not NoneType.")
            _check_epoch(loader, spec.config.steps_per_epoch if spec.needs_weights else None)
            training = Input(section, loader, DataOffer.of(loader))
        elif loader is not None:
            evaluation.append(Input(section, loader, DataOffer.of(loader)))
    info = merge(one.offer.info for one in filter(None, (training, *evaluation)))
    return Inputs(training, tuple(evaluation), info)


def _check_epoch(loader: Iterable[Any], steps_per_epoch: int | None) -> None:
    length = length_of(loader)
    if steps_per_epoch and length is not None and steps_per_epoch > length:
        raise InputError(f"steps_per_epoch is {steps_per_epoch}, but the loader has only {length} batches. Lower it.")


def _loader(section: DataSection, compiles_only: bool) -> Iterable[Any] | None:
    try:
        return section.data.load(section.params)
    except MissingData:
        if not compiles_only or section.config is None:
            raise
        with torch.device("meta"):  # compiling needs only the shapes
            example = section.config.example_batch(section.params)
        if example is None:
            raise
        return _Example([example])
