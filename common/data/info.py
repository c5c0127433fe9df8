"""What a data set's ids mean. It travels beside the rows, so that subsets and mixtures cannot lose it."""

import json
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

from modelzoo.common.data.tokenizer import Tokenizer, same_vocabulary
from modelzoo.errors import InputError

TOKENIZER, LABELS, MASK_VALUES = "tokenizer.json", "labels.json", "mask_values.json"
MOST_NAMES_SHOWN = 12


class Texts(Protocol):
    """The text behind a folder's rows, for metrics that score text."""

    def __len__(self) -> int:
        """The number of rows."""

    @property
    def records(self) -> Sequence[Mapping[str, Any]]:
        """What each row's `record` feature points to."""


@dataclass(frozen=True)
class DataInfo:
    """The meaning of some data: its tokenizer, label names and mask colours, and what tells it from other data.

    An id means nothing without its name, so wherever two sources meet, their `DataInfo`s are merged. That succeeds
    only if every id that both have means the same in both.
    """

    source: str = "the data"  # for messages
    assets: Mapping[str, str] = field(default_factory=dict)  # text files, which checkpoints keep with the weights
    sizes: Mapping[str, int] = field(default_factory=dict)  # what a model needs for it, such as `num_classes`
    texts: Mapping[int, Texts] = field(default_factory=dict)  # by the `source` feature of a batch
    fingerprints: tuple[str, ...] = ()  # of each folder's content

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        return Tokenizer.from_assets(self.assets, self.source) if TOKENIZER in self.assets else None

    @property
    def eos_id(self) -> int | None:
        return self.tokenizer.roles.get("eos") if self.tokenizer else None

    @property
    def labels(self) -> list[str]:
        """The name of each class id, or nothing if they have no names."""
        return json.loads(self.assets.get(LABELS, "[]"))

    def merged(self, other: "DataInfo") -> "DataInfo":
        """The meaning of both data sets together, or an `InputError` if an id means different things in them."""
        assets = {**other.assets, **self.assets}
        for name in self.assets.keys() & other.assets.keys():
            if (common := _common(name, self.assets[name], other.assets[name])) is None:
                raise InputError(_conflict(name, self, other))
            assets[name] = common
        sizes = {key: max(self.sizes.get(key, 0), other.sizes.get(key, 0)) for key in {**self.sizes, **other.sizes}}
        source = self.source if self.assets else other.source
        return DataInfo(source, assets, sizes, {**self.texts, **other.texts}, self.fingerprints + other.fingerprints)

    def with_model(self, model: "DataInfo", *, new_task: bool, predicting: bool) -> "DataInfo":
        """This data's meaning, joined by what stored weights were trained on.

        A `new_task` brings classes of its own. When `predicting`, the model's labels name its predictions.
        """
        assets = {**model.assets, **self.assets}
        for name in self.assets.keys() & model.assets.keys():
            ours, theirs = self.assets[name], model.assets[name]
            names_classes = name in (LABELS, MASK_VALUES)
            if names_classes and predicting:
                assets[name] = theirs
            elif names_classes and not new_task:
                common = _common(name, ours, theirs)
                if common is None and not _only_numbers(json.loads(ours)):  # bare ids fit a model that has names
                    raise InputError(_conflict(name, model, self, trained=True))
                assets[name] = common or ours
            elif name == TOKENIZER and ours != theirs and not same_vocabulary(ours, theirs):
                raise InputError(_conflict(name, model, self, trained=True))
        return replace(self, assets=assets)


def merge(infos: Iterable[DataInfo]) -> DataInfo:
    total = DataInfo()
    for info in infos:
        total = total.merged(info)
    return total


def _only_numbers(names: list[object]) -> bool:
    return all(str(name) == str(index) for index, name in enumerate(names))


def _common(name: str, first: str, second: str) -> str | None:
    """The version of an asset that is right for both sides, if there is one."""
    if first == second:
        return first
    if name not in (LABELS, MASK_VALUES):
        return None
    shorter, longer = sorted((json.loads(first), json.loads(second)), key=len)
    if longer[: len(shorter)] == shorter:
        return json.dumps(longer)
    # Masks that hold class ids have no colours to contradict, as when one folder has 0 and 1, and another 0 and 255.
    if name == MASK_VALUES and len(shorter) == len(longer) and (_only_numbers(shorter) or _only_numbers(longer)):
        return json.dumps(longer if _only_numbers(shorter) else shorter)
    return None


def _conflict(name: str, first: DataInfo, second: DataInfo, trained: bool = False) -> str:
    """The message for two versions of an asset. With `trained`, the first is a model's."""
    both = f"{first.source} and {second.source}"
    if name not in (LABELS, MASK_VALUES):
        what = "tokenizers" if name.startswith("tokenizer") else f"{name} files"
        fix = f"Preprocess {second.source} again with --tokenizer {first.source}."
        return f"{both} have different {what}, so their ids mean different things. {fix}"

    ours, theirs = json.loads(first.assets[name]), json.loads(second.assets[name])
    shown = " against ".join(_listed(names) for names in (ours, theirs))
    if name == MASK_VALUES:
        fix = (
            f"Preprocess {second.source} again with the training images: --input_dir TRAINING --val_input THESE."
            if trained
            else "Preprocess all the images in one command, with --val_input for those to evaluate on."
        )
        return f"{both} have different mask colours ({shown}), so their class ids mean different things. {fix}"
    if trained and (unknown := [label for label in theirs if label not in ours]):
        fix = "To learn it, start a new run from these weights with --load_checkpoint_states model."
        return f"{both} have different labels ({shown}), and the model has no class for {unknown[0]!r}. {fix}"
    union = ",".join(dict.fromkeys([*ours, *theirs]))
    fix = f"Preprocess {second.source} again with --labels {shlex.quote(union)}"
    return f"{both} have different labels ({shown}), so their ids mean different things. {fix}"


def _listed(names: list[object]) -> str:
    more = ", ..." if len(names) > MOST_NAMES_SHOWN else ""
    return f"[{', '.join(map(str, names[:MOST_NAMES_SHOWN]))}{more}]"
