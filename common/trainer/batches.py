"""Cutting a step's batches into micro-batches, and weighting each so that their sum is the whole step's loss."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from modelzoo.device.ranks import Ranks
from modelzoo.errors import InputError


class Batch(NamedTuple):
    data: Any
    rows: int  # 0 marks a filler, which a rank without rows runs to keep in step with the others


def make_nestable(data: Any) -> None:
    """Teach torch to look inside the parts of a batch that are dataclasses, or mappings of their own kind."""
    for leaf in pytree.tree_leaves(data):
        if not isinstance(leaf, Tensor | type) and (dataclasses.is_dataclass(leaf) or isinstance(leaf, Mapping)):
            _register(leaf)
            make_nestable(leaf)


def _register(data: Any) -> None:
    kind: Any = type(data)
    if kind in pytree.SUPPORTED_NODES:
        return
    if dataclasses.is_dataclass(data):
        pytree.register_pytree_node(
            kind,
            lambda x: (list(vars(x).values()), list(vars(x))),
            lambda xs, keys: kind(**dict(zip(keys, xs, strict=True))),
        )
    else:
        pytree.register_pytree_node(
            kind, lambda x: (list(x.values()), list(x)), lambda xs, keys: kind(dict(zip(keys, xs, strict=True)))
        )


def count_rows(data: Any) -> int:
    """The first axis of the batch's first tensor."""
    make_nestable(data)
    return next((len(leaf) for leaf in pytree.tree_leaves(data) if isinstance(leaf, Tensor) and leaf.dim()), 1)


def take_rows(batch: Batch, rows: slice) -> Batch:
    taken = len(range(batch.rows)[rows])
    if taken == batch.rows:
        return batch
    rows = rows if taken else slice(1)

    def is_column(item: Any) -> bool:
        if isinstance(item, list | tuple):
            return len(item) == batch.rows and all(isinstance(entry, str) for entry in item)
        return isinstance(item, Tensor) and item.dim() > 0 and len(item) == batch.rows

    if not any(map(is_column, pytree.tree_leaves(batch.data))) or count_rows(batch.data) != batch.rows:
        raise InputError("A batch can be split only if its tensors have one row per sample along their first axis.")
    return Batch(
        pytree.tree_map(lambda item: item[rows] if is_column(item) else item, batch.data, is_leaf=is_column), taken
    )


def split(batches: list[Batch], size: int | None) -> list[Batch]:
    if size is None:
        return batches
    return [
        take_rows(batch, slice(start, start + size)) for batch in batches for start in range(0, batch.rows or 1, size)
    ]


def loss_counts(model: nn.Module, batch: Batch) -> Tensor:
    """What the model's mean loss is a mean over: rows, unless it defines `loss_count(batch)`."""
    counter: Any = getattr(model, "loss_count", None)
    counts = counter(batch.data) if counter else None
    if isinstance(counts, tuple):
        counts = [float(count) for count in counts]
    return torch.as_tensor(batch.rows if counts is None else counts, dtype=torch.float64).cpu() * bool(batch.rows)


def count_shape(model: nn.Module, batch: Batch) -> tuple[int, ...]:
    """The shape of `loss_counts`, found without reading the batch, which may have no data."""
    counts = getattr(model, "loss_count", lambda data: None)(batch.data)
    return (len(counts),) if isinstance(counts, tuple) else ()


def weigh(model: nn.Module, pieces: list[Batch], ranks: Ranks) -> list[tuple[Batch, Tensor]]:
    """Each piece with its share of the step's loss, over all ranks. Every rank gets as many pieces as the others."""
    if len(pieces) == ranks.size == 1 and not hasattr(model, "loss_count"):
        return [(pieces[0], torch.ones(()))]
    counts = [loss_counts(model, piece) for piece in pieces]
    total = ranks.sum(sum(counts[1:], counts[0]))
    weighed = [(piece, (count / total).nan_to_num(0).float()) for piece, count in zip(pieces, counts, strict=True)]
    if len(weighed) == ranks.size == 1 and total.all():
        return weighed
    # A piece with nothing to count would give 0/0, so it is left out, or a real one stands in for it at no weight.
    weighed = [(piece, share) for piece, share in weighed if share.any()]
    most = max(int(length) for length in ranks.gather(str(len(weighed)).encode()))
    filler = Batch((weighed[0][0] if weighed else pieces[0]).data, 0), torch.zeros(total.shape)
    return weighed + [filler] * (most - len(weighed))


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
