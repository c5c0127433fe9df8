"""Ops that make, reshape, join and look up tensors."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from modelzoo.estimator.ops.registry import LOWERINGS, AsGiven, Read, Static, Unsupported, lowers

LOWERINGS.update(
    NoOp=lambda: (),
    OnesLike=lambda x: torch.ones_like(x),
    ZerosLike=lambda x: torch.zeros_like(x),
)


@lowers("Identity", "PlaceholderWithDefault", "PreventGradient", "Snapshot", "StopGradient")
def identity(x: AsGiven) -> list[AsGiven]:
    return [x]


@lowers("IdentityN")
def identities(inputs: AsGiven) -> list[AsGiven]:
    return inputs


@lowers("Reshape")
def reshape(x: Tensor, shape: Static) -> Tensor:
    return x.reshape(shape)


@lowers("ExpandDims")
def expand_dims(x: Tensor, axis: Static) -> Tensor:
    return x.unsqueeze(axis[0] if isinstance(axis, list) else axis)


@lowers("Squeeze")
def squeeze(x: Tensor, *, squeeze_dims: list[int]) -> Tensor:
    return x.squeeze(squeeze_dims) if squeeze_dims else x.squeeze()


@lowers("Transpose")
def transpose(x: Tensor, order: Static) -> Tensor:
    return x.permute(order)


@lowers("BroadcastTo")
def broadcast(x: Tensor, shape: Static) -> Tensor:
    return x.expand(shape)


@lowers("Fill")
def fill(shape: Static, value: Tensor) -> Tensor:
    return value.expand(shape)


@lowers("Range")
def arange(start: Static, limit: Static, delta: Static, *, Tidx: torch.dtype) -> Tensor:
    return torch.arange(start, limit, delta, dtype=Tidx)


@lowers("Tile")
def tile(x: Tensor, multiples: Static) -> Tensor:
    only_broadcasts = all(size == 1 or times == 1 for size, times in zip(x.shape, multiples, strict=True))
    if only_broadcasts:  # as in the gradient of every sum
        return x.expand([size * times for size, times in zip(x.shape, multiples, strict=True)])
    return x.repeat(multiples)


@lowers("ConcatV2")
def concatenate(parts: list[Tensor], axis: Static) -> Tensor:
    return torch.cat(parts, axis)


@lowers("Pack")
def stack(parts: list[Tensor], *, axis: int) -> Tensor:
    return torch.stack(parts, axis)


@lowers("Unpack")
def unstack(x: Tensor, *, axis: int) -> tuple[Tensor, ...]:
    return x.unbind(axis)


@lowers("Split")
def split_evenly(axis: Static, x: Tensor, *, num_split: int) -> tuple[Tensor, ...]:
    return x.split([x.shape[axis] // num_split] * num_split, axis)


@lowers("SplitV")
def split(x: Tensor, sizes: Static, axis: Static) -> tuple[Tensor, ...]:
    rest = x.shape[axis] - sum(size for size in sizes if size != -1)
    return x.split([rest if size == -1 else size for size in sizes], axis)


@lowers("Pad", "PadV2")
def pad(x: Tensor, paddings: Static, value: Static = 0) -> Tensor:
    if isinstance(value, int) and float(value) != value:
        raise Unsupported("pads with an integer that the device's kernel would round")
    return F.pad(x, [amount for pair in reversed(paddings) for amount in pair], value=value)


@lowers("OneHot")
def one_hot(indices: Tensor, depth: Static, on: Tensor, off: Tensor, *, axis: int) -> Tensor:
    """An index out of range gives a row that is all `off`."""
    hot = indices.long().unsqueeze(-1) == torch.arange(depth)
    return torch.where(hot, on, off).movedim(-1, axis)


@lowers("Gather")
def gather_rows(table: Tensor, indices: Tensor) -> Tensor:
    return gather(table, indices, 0, batch_dims=0)


@lowers("ResourceGather")
def gather_from_variable(table: Read, indices: Tensor, *, batch_dims: int) -> Tensor:
    batch_dims += indices.dim() if batch_dims < 0 else 0
    return gather(table, indices, batch_dims, batch_dims=batch_dims)


@lowers("GatherV2")
def gather(table: Tensor, indices: Tensor, axis: Static, *, batch_dims: int) -> Tensor:
    """The first `batch_dims` axes of the table and the indices are the same, and each has a look-up of its own."""
    axis %= table.dim()
    batch_dims += indices.dim() if batch_dims < 0 else 0
    indices = indices.long()
    if axis == 0 and table.dim() == 2 and table.is_floating_point():
        return torch.embedding(table, indices)
    shape = [*table.shape[:axis], *indices.shape[batch_dims:], *table.shape[axis + 1 :]]
    if batch_dims == 0:
        return table.index_select(axis, indices.reshape(-1)).reshape(shape)
    batch = math.prod(table.shape[:batch_dims])
    before = math.prod(table.shape[batch_dims:axis])
    after = math.prod(table.shape[axis + 1 :])
    spread = indices.reshape(batch, 1, -1, 1).expand(-1, before, -1, after)
    return table.reshape(batch, before, table.shape[axis], after).gather(2, spread).reshape(shape)


@lowers("UnsortedSegmentSum")
def segment_sum(data: Tensor, segments: Tensor, count: Static) -> Tensor:
    """The rows of a negative segment are left out: they are summed in an extra first row, which is dropped."""
    row_shape = data.shape[segments.dim() :]
    rows = data.reshape([segments.numel(), *row_shape])
    places = segments.reshape(-1).long().clamp(min=-1) + 1
    return data.new_zeros([count + 1, *row_shape]).index_add_(0, places, rows)[1:]


@lowers("DynamicStitch")
def stitch(indices: Static, parts: list[Tensor]) -> Tensor:
    """Row `indices[m][i]` of the result is `parts[m][i]`. Of two for the same row, the later counts."""
    places = [torch.tensor(one, dtype=torch.int64) for one in indices]
    row_shape = parts[0].shape[places[0].dim() :]
    rows = torch.cat([part.reshape([place.numel(), *row_shape]) for place, part in zip(places, parts, strict=True)])
    sources = {place: source for source, place in enumerate(_flattened(indices))}
    return rows.index_select(0, torch.tensor([sources.get(place, 0) for place in range(max(sources) + 1)]))


def _flattened(nested: Static) -> list[int]:
    return [number for item in nested for number in _flattened(item)] if isinstance(nested, list) else [nested]
