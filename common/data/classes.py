"""Class names, and matching one list of them to another. An id means nothing without its name."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from modelzoo.errors import InputError

LABELS, MASK_VALUES = "labels.json", "mask_values.json"  # the assets that name classes
MOST_NAMES_SHOWN = 12
_BACKGROUND = ("O", 0)  # nearly every tag set has the one, and every set of masks the other

Name = str | int


@dataclass(frozen=True)
class Classes:
    """The name of each class id: a label, or a mask's grey level or colour.

    Names that only count from 0, or from `LABEL_0` as transformers' defaults do, are *bare*. They say nothing of what
    a class is, so they can meet real names only by position. Data that has the numbers 1 and 3 gets the bare names 0
    to 3, and 0 and 2 are then *gaps*: no row has them, so no other list needs them.
    """

    names: tuple[Name, ...] = ()
    asset: str = LABELS
    source: str = "the data"  # for messages
    gaps: frozenset[Name] = frozenset()

    @classmethod
    def from_assets(cls, assets: Mapping[str, str], source: str, gaps: Iterable[Name] = ()) -> "Classes":
        asset = MASK_VALUES if MASK_VALUES in assets else LABELS
        return cls(tuple(json.loads(assets.get(asset, "[]"))), asset, source, frozenset(gaps))

    @classmethod
    def from_manifest(cls, manifest: Mapping[str, Any], source: str) -> "Classes":
        key, asset = ("mask_values", MASK_VALUES) if "mask_values" in manifest else ("labels", LABELS)
        return cls(tuple(manifest.get(key) or ()), asset, source, frozenset(manifest.get("class_gaps", ())))

    def __len__(self) -> int:
        return len(self.names)

    def __str__(self) -> str:
        more = ", ..." if len(self) > MOST_NAMES_SHOWN else ""
        return f"[{', '.join(map(str, self.names[:MOST_NAMES_SHOWN]))}{more}]"

    @property
    def assets(self) -> dict[str, str]:
        return {self.asset: json.dumps(self.names)} if self.names else {}

    @property
    def noun(self) -> str:
        return "label" if self.asset == LABELS else "mask colour"

    @property
    def are_bare(self) -> bool:
        return all(str(name) in (str(index), f"LABEL_{index}") for index, name in enumerate(self.names))

    def _keys(self) -> list[str]:
        """The names as they are compared. The first release named a 16-bit grey by its 16 bits, and not by its 8."""
        is_16_bit = [isinstance(name, int) and name > 255 and name % 257 == 0 for name in self.names]
        return [str(int(name) // 257 if is_wide else name) for name, is_wide in zip(self.names, is_16_bit, strict=True)]

    def _ids_by_name(self, other: "Classes") -> list[int | None]:
        """Case counts only where either side has two names that differ in nothing else."""
        sides = [self._keys(), other._keys()]
        if all(len({key.casefold() for key in keys}) == len(set(keys)) for keys in sides):
            sides = [[key.casefold() for key in keys] for keys in sides]
        ours, theirs = sides
        first_ids = {key: index for index, key in reversed(list(enumerate(theirs)))}
        # A head may have one name twice, and must still match itself.
        return [index if theirs[index : index + 1] == [key] else first_ids.get(key) for index, key in enumerate(ours)]

    def meet_by_position(self, other: "Classes") -> bool:
        """Whether one side has no names to go by, so that our ids are taken to be the other's."""
        ids = self._ids_by_name(other)
        if not other or not self._without_id(ids):
            return False
        if self.are_bare:  # unless the other's names are numbers too, in other places
            return all(found in (None, index) for index, found in enumerate(ids))
        return other.are_bare and len(self) == len(other)

    def ids_in(self, other: "Classes") -> list[int | None]:
        """For each of our classes, its id among the other's, or None if the other lacks it."""
        if self.meet_by_position(other):
            return [index if index < len(other) else None for index in range(len(self))]
        return self._ids_by_name(other)

    def unknown_to(self, other: "Classes") -> list[Name]:
        return self._without_id(self.ids_in(other))

    def _without_id(self, ids: list[int | None]) -> list[Name]:
        return [name for name, index in zip(self.names, ids, strict=True) if index is None and name not in self.gaps]

    def extended(self, other: "Classes") -> "Classes":
        """Our classes under their own ids, then those that only the other has. Bare names give way to real ones."""
        if not self or (self.are_bare and not other.are_bare and other.meet_by_position(self)):
            return other
        if self.are_bare and other.are_bare:
            names = (*self.names, *other.names[len(self) :])
            used = {name for side in (self, other) for name in side.names if name not in side.gaps}
            return replace(self, names=names, gaps=frozenset(names) - used)
        return replace(self, names=(*self.names, *other.unknown_to(self)))

    def merged(self, other: "Classes") -> "Classes":
        """The classes of two data sets together."""
        if self and other and self.are_bare != other.are_bare:
            bare, named = (self, other) if self.are_bare else (other, self)
            is_by_position = bare.meet_by_position(named)
            # Masks of ids have no colours to contradict, as when one folder has 0 and 1, and another 0 and 255.
            if is_by_position and self.asset == MASK_VALUES and len(bare) <= len(named):
                return named
            if bare.gaps and not is_by_position:  # its numbers are names after all, such as the grey levels 0 and 10
                return named.extended(bare)
            if is_by_position or bare.unknown_to(named):
                hint = " For a palette that only illustrates ids, pass --masks_hold ids." * (self.asset == MASK_VALUES)
                raise InputError(
                    f"{bare.source} numbers its classes ({bare}) and {named.source} has {named.noun}s ({named}), so "
                    f"nothing says which are the same. Write them the same way in both, and preprocess again.{hint}"
                )
        return self.extended(other)

    def for_new_task(self, data: "Classes", most: int | None) -> tuple["Classes", list[int | None]]:
        """What a trained head with our classes becomes when a new run trains it on the data.

        Returns the run's classes, no more than `most` if that can be helped, and for each the row of the trained head
        that it starts from, or None. A head that shares a class with the data keeps all its own, and gains the rest.
        """
        ids = data.ids_in(self)
        if data.meet_by_position(self) or (data.are_bare and self.are_bare):
            is_same_task = len(data) == len(self)
        else:
            shared = [name for name, index in zip(data.names, ids, strict=True) if index is not None]
            is_same_task = bool(shared and not data.unknown_to(self)) or any(name not in _BACKGROUND for name in shared)
        if not is_same_task:
            return data, [None] * len(data)
        both = self.extended(data)
        if most is not None and len(both) > most:
            return data, ids
        return both, [index if index < len(self) else None for index in range(len(both))]
