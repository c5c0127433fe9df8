"""What a loader's data offers the harness. This is the one place that looks for it, in any kind of data set."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby
from pathlib import Path

import numpy as np
from torch import nn
from torch.utils import data as torch_data

from modelzoo.common.data.classes import Classes
from modelzoo.common.data.dataset import BatchDataset, Output, Record, plain_records, refuse_other_ids
from modelzoo.common.data.info import DataInfo, merge
from modelzoo.common.data.selection import Selection
from modelzoo.console import log

PredictionWriter = Callable[[Iterator[Output], Path, DataInfo], Iterator[Record]]


@dataclass(frozen=True)
class DataOffer:
    """All that the harness takes from a loader apart from its batches.

    A `BatchDataset` declares it through `info` and `prediction_records`. Any data set may instead have `assets`,
    `attach_to(model)` and `describe_predictions(outputs, folder, assets)`, as older forks do.
    """

    info: DataInfo
    prediction_records: PredictionWriter
    attachments: tuple[Callable[[nn.Module], None], ...]
    own_classes: tuple[Classes, ...]  # of each folder, before they are matched
    match_classes: Callable[[Classes], None]

    @classmethod
    def of(cls, loader: object) -> "DataOffer":
        dataset = getattr(loader, "dataset", None)
        holders = list(_holders(dataset))
        attachments = tuple(holder.attach_to for holder in holders if hasattr(holder, "attach_to"))
        if len(attachments) > 1:  # each would take the model to be its alone
            log.warning(
                "attach_to is not called when a loader reads several folders, so metrics that need it are missing or "
                "wrong. Describe the data in info(), and read that in the model's use_data."
            )
            attachments = ()
        infos = list(map(_info, holders))
        own_classes = tuple(info.classes for info in infos)
        return cls(
            merge(infos),
            partial(_prediction_records, dataset),
            attachments,
            own_classes,
            partial(_match_classes, holders),
        )


def _holders(dataset: object) -> Iterator[object]:
    """The data sets inside our wrappers and torch's."""
    if isinstance(dataset, Selection):
        inner: list[object] = list(dataset.parts)
    elif type(dataset) is torch_data.ConcatDataset:
        inner = list(dataset.datasets)
    elif type(dataset) is torch_data.Subset:
        inner = [dataset.dataset]
    else:
        yield dataset
        return
    for part in inner:
        yield from _holders(part)


def _info(dataset: object) -> DataInfo:
    return dataset.info() if isinstance(dataset, BatchDataset) else DataInfo(assets=getattr(dataset, "assets", {}))


def _match_classes(holders: list[object], classes: Classes) -> None:
    for holder in holders:
        if isinstance(holder, BatchDataset):
            holder.match_classes(classes)
        else:
            refuse_other_ids(_info(holder).classes, classes)


def _prediction_records(dataset: object, outputs: Iterator[Output], folder: Path, info: DataInfo) -> Iterator[Record]:
    if isinstance(dataset, Selection):
        # In prediction no batch spans two parts, so each part writes the records of its own run of batches.
        located = (_in_part(dataset, output) for output in outputs)
        for index, run in groupby(located, key=lambda pair: pair[0]):
            yield from _prediction_records(dataset.parts[index], (output for _, output in run), folder, info)
    elif hasattr(dataset, "describe_predictions"):
        yield from _described(dataset.describe_predictions, dataset, outputs, folder, info)
    elif isinstance(dataset, BatchDataset):
        yield from dataset.prediction_records(outputs, folder, info)
    else:
        yield from plain_records(outputs)


def _in_part(selection: Selection, output: Output) -> tuple[int, Output]:
    indices, rows, _ = selection.locate(output.rows, 0)
    return int(indices[0]), output._replace(rows=rows)


def _described(
    describe: Callable[..., Iterator[Record]], dataset: object, outputs: Iterator[Output], folder: Path, info: DataInfo
) -> Iterator[Record]:
    """`describe_predictions` is not told the rows, so it may count them from 0. It gets only those that do."""
    follows_other_folders = isinstance(dataset, BatchDataset) and dataset.first_row > 0
    expected = 0
    others: list[Output] = []

    def counted_from_zero() -> Iterator[tuple[object, object]]:
        nonlocal expected
        for output in outputs:
            names_its_rows = isinstance(output.batch, dict) and "record" in output.batch
            in_step = np.array_equal(output.rows, expected + np.arange(len(output.rows))) and not follows_other_folders
            if not (names_its_rows or in_step):
                others.append(output)
                return
            expected += len(output.rows)
            yield output.batch, output.result

    yield from describe(counted_from_zero(), folder, dict(info.assets))
    if others:
        log.warning(
            "%s.describe_predictions cannot tell which rows were selected, so bare results are written. Define "
            "prediction_records in its place.",
            type(dataset).__name__,
        )
        yield from plain_records(chain(others, outputs))
