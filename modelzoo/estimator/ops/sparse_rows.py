"""The gradient of a table look-up, as `tf.compat.v1.train`'s optimizers prepare it.

They sum the gradients of the rows that were looked up more than once:

    rows, places = unique(indices)
    sums = unsorted_segment_sum(gradients, places, shape(rows)[0])

How many rows that leaves depends on the data, so the device cannot hold these values. They are followed as symbols
until they reach the update of a variable, which has a fixed number of rows. No other op can take them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from modelzoo.estimator.ops.registry import Unsupported


@dataclass(frozen=True, eq=False)
class UniqueRows:
    """One of the things that follow from `unique(indices)`."""

    indices: Tensor
    part: Literal["rows", "places", "shape", "count"]


@dataclass(frozen=True, eq=False)
class RowSums:
    """Something for each distinct index. `spread(n)` has it in that row of n, and zeros in the others."""

    indices: Tensor
    spread: Callable[[int], Tensor]


def is_symbol(value: Any) -> bool:
    return isinstance(value, UniqueRows | RowSums)


def follow(op_type: str, inputs: Sequence[Any]) -> list[UniqueRows | RowSums] | None:
    """The op's results, if it is a step of the pattern."""
    match op_type, *inputs:
        case "Unique", Tensor() as indices if not indices.is_floating_point():
            return [UniqueRows(indices, "rows"), UniqueRows(indices, "places")]
        case "Shape", UniqueRows(indices, "rows"):
            return [UniqueRows(indices, "shape")]
        case "StridedSlice", UniqueRows(indices, "shape"), *_:
            return [UniqueRows(indices, "count")]
        case "UnsortedSegmentSum", Tensor() as rows, UniqueRows(indices, "places"), UniqueRows(same, "count"):
            if same is indices:
                return [RowSums(indices, lambda n: rows.new_zeros([n, *rows.shape[1:]]).index_add_(0, indices, rows))]
        case "Mul", RowSums() as x, RowSums() as y if x.indices is y.indices:
            return [RowSums(x.indices, lambda n: x.spread(n) * y.spread(n))]
        case "Mul", RowSums() as x, Tensor() as factor if factor.dim() == 0:
            return [RowSums(x.indices, lambda n: x.spread(n) * factor)]
    return None


def summed_by_row(sums: Any, rows: Any, variable: Tensor) -> tuple[Tensor, Tensor]:
    """The sums in the variable's shape, and a mask of the rows that have one."""
    match sums, rows:
        case RowSums(indices, spread), UniqueRows(same, "rows") if same is indices:
            dense = spread(len(variable))
        case Tensor(), np.ndarray() if len(np.unique(rows)) == len(rows):  # known beforehand, as positions are
            indices = torch.tensor(rows.tolist())
            dense = torch.zeros_like(variable).index_add_(0, indices, sums)
        case _:
            raise Unsupported("updates rows that may repeat, which the device cannot do one after another")
    touched = indices.new_zeros(len(variable)).index_add_(0, indices, torch.ones_like(indices)) > 0
    return dense, touched.reshape([-1] + [1] * (variable.dim() - 1))
