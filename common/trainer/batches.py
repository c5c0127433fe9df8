"""Cutting a step's batches into micro-batches, and weighting each so that their sum is the whole step's loss."""

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from modelzoo.common.model_spec import LossCount
from modelzoo.device.ranks import Ranks
from modelzoo.device.torch_internals import (
    MappingKey,
    deregister_pytree_node,
    is_pytree_node,
    register_pytree_node,
    tree_leaves,
    tree_map,
)
from modelzoo.errors import InputError

_registered: list[type] = []  # the users' classes that torch has been taught to look inside
_open_blocks: list[None] = []  # one entry for each `nestable_batches`, on any thread


class Batch(NamedTuple):
    """What a loader gave, or a part of it, and how many samples that is."""

    data: Any
    rows: int  # 0 marks a filler, which a rank without rows runs to keep in step with the others


@contextmanager
def nestable_batches() -> Iterator[None]:
    """When the last such block ends, torch forgets what `make_nestable` has taught it."""
    _open_blocks.append(None)
    try:
        yield
    finally:
        _open_blocks.pop()
        while _registered and not _open_blocks:
            deregister_pytree_node(_registered.pop())


def make_nestable(data: Any) -> None:
    """Teach torch to look inside the parts of a batch that are dataclasses, or mappings of their own kind."""
    for leaf in tree_leaves(data):
        if not isinstance(leaf, Tensor | type) and (dataclasses.is_dataclass(leaf) or isinstance(leaf, Mapping)):
            _register(type(leaf))
            make_nestable(leaf)


def _register(kind: Any) -> None:
    is_dataclass = dataclasses.is_dataclass(kind)

    def flatten(data: Any) -> tuple[list[Any], list[str]]:
        parts = vars(data) if is_dataclass else data
        return list(parts.values()), list(parts)

    def unflatten(values: Any, names: list[str]) -> Any:
        parts = dict(zip(names, values, strict=True))
        return kind(**parts) if is_dataclass else kind(parts)

    def flatten_with_names(data: Any) -> tuple[list[Any], list[str]]:
        values, names = flatten(data)
        return list(zip(map(MappingKey, names), values, strict=True)), names

    if not is_pytree_node(kind):
        register_pytree_node(kind, flatten, unflatten, flatten_with_keys_fn=flatten_with_names)
        _registered.append(kind)


def count_rows(data: Any) -> int:
    """The first axis of the batch's first tensor."""
    make_nestable(data)
    return next((len(leaf) for leaf in tree_leaves(data) if isinstance(leaf, Tensor) and leaf.dim()), 1)


def take_rows(batch: Batch, rows: slice) -> Batch:
    taken = len(range(batch.rows)[rows])
    if taken == batch.rows:
        return batch
    rows = rows if taken else slice(1)

    def is_column(item: Any) -> bool:
        if isinstance(item, list | tuple):
            return len(item) == batch.rows and all(isinstance(entry, str) for entry in item)
        return isinstance(item, Tensor) and item.dim() > 0 and len(item) == batch.rows

    if not any(map(is_column, tree_leaves(batch.data))) or count_rows(batch.data) != batch.rows:
        raise InputError("A batch can be split only if its tensors have one row per sample along their first axis.")
    return Batch(tree_map(lambda item: item[rows] if is_column(item) else item, batch.data, is_leaf=is_column), taken)


def split(batches: list[Batch], size: int | None) -> list[Batch]:
    if size is None:
        return batches
    return [
        take_rows(batch, slice(start, start + size)) for batch in batches for start in range(0, batch.rows or 1, size)
    ]


def loss_counts(loss_count: LossCount | None, batch: Batch) -> Tensor:
    """What the model's mean loss is a mean over: rows, unless it defines `loss_count(batch)`."""
    counts = loss_count(batch.data) if loss_count else None
    numbers = [float(count) for count in counts] if isinstance(counts, tuple) else counts
    counted = torch.as_tensor(batch.rows if numbers is None else numbers, dtype=torch.float64).cpu()
    return counted if batch.rows else torch.zeros_like(counted)


def count_shape(loss_count: LossCount | None, batch: Batch) -> tuple[int, ...]:
    """The shape of `loss_counts`, found without reading the batch, which may have no data."""
    counts = loss_count(batch.data) if loss_count else None
    return (len(counts),) if isinstance(counts, tuple) else ()


def weigh(loss_count: LossCount | None, pieces: list[Batch], ranks: Ranks) -> list[tuple[Batch, Tensor]]:
    """Each piece with its share of the step's loss, over all ranks.

    A piece's loss is a mean over its own tokens or rows. Weighted by its share of all of them, the pieces' losses and
    gradients sum to the whole batch's, however unevenly it was cut. Every rank gets as many pieces as the others,
    since each backward pass may wait for an all-reduce.
    """
    is_whole = len(pieces) == ranks.size == 1
    if is_whole and loss_count is None:
        return [(pieces[0], torch.ones(()))]
    counts = [loss_counts(loss_count, piece) for piece in pieces]
    own, counted_pieces = sum(counts[1:], counts[0]), sum(bool(count.any()) for count in counts)
    by_rank = ranks.rows(torch.cat([own.reshape(-1), own.new_tensor([counted_pieces])]))
    total, most_pieces = by_rank[:, :-1].sum(0).reshape(own.shape), int(by_rank[:, -1].max())
    weighed = [(piece, (count / total).nan_to_num(0).float()) for piece, count in zip(pieces, counts, strict=True)]
    if is_whole and total.all():
        return weighed

    # A piece with nothing to count would give 0/0, so it is left out, or a real one stands in for it at no weight.
    weighed = [(piece, share) for piece, share in weighed if share.any()]
    stand_in = weighed[0][0] if weighed else pieces[0]
    filler = Batch(stand_in.data, rows=0), torch.zeros(total.shape)
    return weighed + [filler] * (most_pieces - len(weighed))


def weighted_loss(model: nn.Module, data: Any, share: Tensor) -> Tensor:
    """The step that every device runs. A loss of several terms is given one share for each."""
    output = model(data, share) if share.dim() else model(data)
    loss = output.get("loss") if isinstance(output, Mapping) else output[0] if isinstance(output, tuple) else output
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        got = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise InputError(f"The model's forward(batch) must return the loss as one number in a tensor, not {got}.")
    if torch.is_grad_enabled() and not loss.requires_grad:
        raise InputError("The model's loss does not depend on any trainable weight. Look for detach() or item().")
    loss = loss.reshape(())
    return loss if share.dim() else loss * share
