"""Stored weights, fitted to a model that has more tokens or other classes."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial

import torch
from torch import Tensor

from modelzoo.common.checkpoints.weights import WeightSource


class Resized:
    """A source of weights, some of which get other rows as they are read."""

    def __init__(self, source: WeightSource) -> None:
        self.source, self.path, self.shapes = source, source.path, dict(source.shapes)
        self._changes: dict[str, Callable[[Tensor], Tensor]] = {}

    def weight(self, name: str) -> Tensor:
        stored = self.source.weight(name)
        return self._changes[name](stored) if name in self._changes else stored

    @property
    def is_changed(self) -> bool:
        return bool(self._changes) or self.shapes != self.source.shapes

    @property
    def changed(self) -> Collection[str]:
        """The weights that get other rows."""
        return self._changes.keys()

    def leave_out(self, names: Iterable[str]) -> None:
        for name in names:
            del self.shapes[name]

    def grow(self, name: str, rows: int, kept_last: int) -> None:
        """Lengthen a table to `rows`. The new ones come before its `kept_last` last rows."""
        self._change(name, rows, partial(_grown, rows=rows, kept_last=kept_last))

    def grow_columns(self, name: str, columns: int, kept_last: int) -> None:
        """The same for a matrix with a column for each token."""
        self.shapes[name] = (self.shapes[name][0], columns)
        self._changes[name] = lambda matrix: _grown(matrix.T, columns, kept_last).T

    def pick(self, name: str, rows: Sequence[int | None]) -> None:
        """Make each row a stored one, or zeros where `rows` has None."""
        self._change(name, len(rows), partial(_picked, rows=rows))

    def _change(self, name: str, rows: int, change: Callable[[Tensor], Tensor]) -> None:
        self.shapes[name] = (rows, *self.shapes[name][1:])
        self._changes[name] = change


def _grown(table: Tensor, rows: int, kept_last: int) -> Tensor:
    """A new row is the mean of the old ones, so its logit is the mean logit, and the model's predictions barely move."""
    new = table.float().mean(0, keepdim=True).to(table.dtype).expand(rows - len(table), *table.shape[1:])
    cut = len(table) - kept_last
    return torch.cat([table[:cut], new, table[cut:]])


def _picked(weight: Tensor, rows: Sequence[int | None]) -> Tensor:
    with_zeros = torch.cat([weight, torch.zeros_like(weight[:1])])
    return with_zeros[[len(weight) if row is None else row for row in rows]]
