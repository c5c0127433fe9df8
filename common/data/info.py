"""What a data set's ids mean. It travels beside the rows, so that subsets and mixtures cannot lose it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

from modelzoo.common.data.classes import LABELS, MASK_VALUES, Classes, Name
from modelzoo.common.data.tokenizer import ASSETS, Tokenizer, covering, split_alike
from modelzoo.common.data.tokenizer_settings import CHAT_TEMPLATE
from modelzoo.console import log
from modelzoo.errors import InputError

TOKENIZER = ASSETS[0]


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

    An id means nothing without its name, so wherever two sources meet, their `DataInfo`s are merged. Classes are
    matched by name, and tokenizers must agree on every id that both have.
    """

    source: str = "the data"  # for messages
    assets: Mapping[str, str] = field(default_factory=dict)  # text files, which checkpoints keep with the weights
    sizes: Mapping[str, int] = field(default_factory=dict)  # what a model needs for it, such as `num_classes`
    texts: Mapping[int, Texts] = field(default_factory=dict)  # by the `source` feature of a batch
    fingerprints: tuple[str, ...] = ()  # of each folder's content
    class_gaps: frozenset[Name] = frozenset()  # the class numbers that no row has: see `Classes`
    has_chats: bool = False  # whether the chat template made the rows, or only came along with the tokenizer

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        return Tokenizer.from_assets(self.assets, self.source) if TOKENIZER in self.assets else None

    @property
    def eos_id(self) -> int | None:
        return self.tokenizer.roles.get("eos") if self.tokenizer else None

    @cached_property
    def classes(self) -> Classes:
        return Classes.from_assets(self.assets, self.source, self.class_gaps)

    @property
    def labels(self) -> list[str]:
        """The name of each class id, or nothing if they have no names."""
        return [str(name) for name in self.classes.names] if LABELS in self.assets else []

    def with_classes(self, classes: Classes) -> "DataInfo":
        others = {name: text for name, text in self.assets.items() if name not in (LABELS, MASK_VALUES)}
        return replace(self, assets=others | classes.assets, class_gaps=classes.gaps)

    def merged(self, other: "DataInfo") -> "DataInfo":
        """The meaning of both data sets together, or an `InputError` if an id means different things in them."""
        assets = {**other.assets, **self.assets}
        for name in self.assets.keys() & other.assets.keys() - {LABELS, MASK_VALUES, CHAT_TEMPLATE}:
            ours, theirs = self.assets[name], other.assets[name]
            if ours == theirs:
                continue
            if name != TOKENIZER or not split_alike(ours, theirs) or (larger := covering(ours, theirs)) is None:
                raise _conflict(name, self, other)
            assets[name] = larger
        if other.has_chats:
            if self.has_chats and self.assets[CHAT_TEMPLATE] != other.assets[CHAT_TEMPLATE]:
                raise InputError(
                    f"{self.source} and {other.source} hold chats in different templates. Preprocess the second again "
                    f"with --tokenizer {self.source} and without --chat_template."
                )
            assets[CHAT_TEMPLATE] = other.assets[CHAT_TEMPLATE]
        sizes = {key: max(self.sizes.get(key, 0), other.sizes.get(key, 0)) for key in {**self.sizes, **other.sizes}}
        source = self.source if self.assets else other.source
        texts, fingerprints = {**self.texts, **other.texts}, self.fingerprints + other.fingerprints
        both = DataInfo(source, assets, sizes, texts, fingerprints, has_chats=self.has_chats or other.has_chats)
        return both.with_classes(self.classes.merged(other.classes))

    def with_model(self, model: "DataInfo") -> "DataInfo":
        """This data's meaning, joined by what came with stored weights. The classes stay as they are."""
        assets = {**model.assets, **self.assets}
        ours, theirs = self.assets.get(TOKENIZER), model.assets.get(TOKENIZER)
        if ours and theirs and ours != theirs:
            if (larger := covering(ours, theirs)) is None:
                raise _conflict(TOKENIZER, model, self)
            if not split_alike(ours, theirs):
                log.warning(
                    "The tokenizers of %s and %s differ in how they treat case, accents or spaces. To read text as the "
                    "model was trained to, preprocess it with --tokenizer %s.",
                    self.source,
                    model.source,
                    model.source,
                )
            assets[TOKENIZER] = larger
        if CHAT_TEMPLATE in model.assets and not self.has_chats:
            assets[CHAT_TEMPLATE] = model.assets[CHAT_TEMPLATE]
        elif CHAT_TEMPLATE in model.assets and assets[CHAT_TEMPLATE] != model.assets[CHAT_TEMPLATE]:
            log.warning(
                "%s has another chat template than %s, and new checkpoints get the data's. To keep the model's, "
                "preprocess with --tokenizer %s and without --chat_template.",
                self.source,
                model.source,
                model.source,
            )
        return replace(self, assets=assets).with_classes(self.classes)


def merge(infos: Iterable[DataInfo]) -> DataInfo:
    total = DataInfo()
    for info in infos:
        total = total.merged(info)
    return total


def _conflict(name: str, first: DataInfo, second: DataInfo) -> InputError:
    what = "tokenizers" if name in ASSETS else f"{name} files"
    return InputError(
        f"{first.source} and {second.source} have different {what}, so their ids mean different things. Preprocess "
        f"the text of the second with --tokenizer {first.source}, and name the new folder in data_dir."
    )
