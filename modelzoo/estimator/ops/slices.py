"""Slicing, and its gradient."""

from typing import NamedTuple

import torch
from torch import Tensor

from modelzoo.estimator.ops.registry import MaybeStatic, Static, Unsupported, lowers

aten = torch.ops.aten

# The places that a slice takes along one axis: known ones, or a vector that the step computes.
Places = range | Tensor


class Masks(NamedTuple):
    """The attributes of a strided slice. Bit i of each speaks of the i-th item between the brackets."""

    begin: int  # the start is left open
    end: int  # the stop is left open
    ellipsis: int
    new_axis: int
    shrink_axis: int  # the item is one index, and no range


@lowers("Slice")
def plain_slice(x: Tensor, begin: MaybeStatic, sizes: Static) -> Tensor:
    for axis, size in enumerate(sizes):
        start = begin[axis]
        if not isinstance(start, Tensor):
            x = x.narrow(axis, start, x.shape[axis] - start if size == -1 else size)
        elif size == -1:
            raise Unsupported("gives a shape that depends on the data")
        else:
            x = x.index_select(axis, start + torch.arange(size))
    return x


@lowers("StridedSlice")
def strided_slice(
    x: Tensor,
    begin: MaybeStatic,
    end: MaybeStatic,
    strides: Static,
    *,
    begin_mask: int,
    end_mask: int,
    ellipsis_mask: int,
    new_axis_mask: int,
    shrink_axis_mask: int,
) -> Tensor:
    masks = Masks(begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask)
    chosen, result_shape = _choose(list(x.shape), begin, end, strides, masks)
    for axis, places in enumerate(chosen):
        if isinstance(places, Tensor):
            x = x.index_select(axis, places)
        elif places != range(x.shape[axis]):
            x = aten.slice(x, axis, *_ascending(places))
            x = x.flip(axis) if places.step < 0 else x
    return x.reshape(result_shape)


@lowers("StridedSliceGrad")
def strided_slice_gradient(
    shape: Static,
    begin: MaybeStatic,
    end: MaybeStatic,
    strides: Static,
    grad: Tensor,
    *,
    begin_mask: int,
    end_mask: int,
    ellipsis_mask: int,
    new_axis_mask: int,
    shrink_axis_mask: int,
) -> Tensor:
    masks = Masks(begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask)
    chosen, _ = _choose(shape, begin, end, strides, masks)
    grad = grad.reshape([len(places) for places in chosen])
    for axis, places in enumerate(chosen):
        widened = [*grad.shape[:axis], shape[axis], *grad.shape[axis + 1 :]]
        if isinstance(places, Tensor):
            grad = grad.new_zeros(widened).index_add_(axis, places, grad)
        elif places != range(shape[axis]):
            grad = grad.flip(axis) if places.step < 0 else grad
            grad = aten.slice_backward(grad, widened, axis, *_ascending(places))
    return grad


def _choose(
    shape: list[int], begin: MaybeStatic, end: MaybeStatic, strides: list[int], masks: Masks
) -> tuple[list[Places], list[int]]:
    """The places taken along each axis of `shape`, and the result's shape."""
    items = [Masks(*(mask >> item & 1 for mask in masks)) for item in range(len(strides))]
    unnamed_axes = len(shape) - sum(not (item.ellipsis or item.new_axis) for item in items)
    if not masks.ellipsis:
        items.append(Masks(0, 0, ellipsis=1, new_axis=0, shrink_axis=0))

    chosen: list[Places] = []
    result_shape: list[int] = []
    for number, item in enumerate(items):
        if item.ellipsis:
            whole = shape[len(chosen) : len(chosen) + unnamed_axes]
            chosen += map(range, whole)
            result_shape += whole
        elif item.new_axis:
            result_shape.append(1)
        elif item.shrink_axis:
            chosen.append(_one_place(begin[number], shape[len(chosen)]))
        else:
            start = None if item.begin else begin[number]
            stop = None if item.end else end[number]
            if isinstance(start, Tensor) or isinstance(stop, Tensor):
                raise Unsupported("gives a shape that depends on the data")
            chosen.append(range(shape[len(chosen)])[start : stop : strides[number]])
            result_shape.append(len(chosen[-1]))
    return chosen, result_shape


def _one_place(index: int | Tensor, size: int) -> Places:
    if isinstance(index, Tensor):
        return torch.where(index < 0, index + size, index).long().reshape(1)
    place = range(size)[index]
    return range(place, place + 1)


def _ascending(places: range) -> tuple[int, int, int]:
    """torch slices only forwards."""
    return (min(places), max(places) + 1, abs(places.step)) if places else (0, 0, 1)
