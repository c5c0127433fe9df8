"""The vocabulary loss for a GPU and for 16 bits: a few thousand rows of logits at a time, with the softmax in float32.

Nothing here reads a tensor's value, so the host never waits.
"""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
import torch.nn.functional as F
from torch import Tensor

LOGITS_AT_ONCE = {"cuda": 1 << 27, "cpu": 1 << 24}  # each takes 8 bytes at the peak
ALIGNMENT = 64  # tensor cores want every side to be a multiple of this, and GPT-2's 50,257 tokens are not

_compiles: ContextVar[bool] = ContextVar("compiles the loss", default=False)


@contextmanager
def compiling_loss() -> Iterator[None]:
    """Inside, `torch.compile` fuses the passes over each chunk's logits."""
    token = _compiles.set(True)
    try:
        yield
    finally:
        _compiles.reset(token)


def rows_at_once(hidden: Tensor, vocabulary: int) -> int:
    return max(1, LOGITS_AT_ONCE[hidden.device.type] // vocabulary // ALIGNMENT) * ALIGNMENT


def product_dtype(hidden: Tensor) -> torch.dtype:
    kind = hidden.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else hidden.dtype


def chunked_step(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    shares: Tensor,
    smoothing: float,
    appended: Tensor | None = None,
    frozen: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The arguments and the results are those of `linear_cross_entropy_step`. Sums over chunks are in float32."""
    vocabulary, narrow, wide = len(weight), product_dtype(hidden), shares.dtype
    padding = -vocabulary % ALIGNMENT
    table = weight.to(narrow) if appended is None else torch.cat([weight.to(narrow), appended.to(narrow)], 1)
    table = F.pad(table, (0, 0, 0, padding))
    offsets = table.new_zeros(vocabulary) if bias is None else bias.to(narrow)
    offsets = F.pad(offsets, (0, padding), value=-math.inf)  # so that the softmax gives the padding nothing
    labels = labels.masked_fill(shares == 0, 0)

    loss, dhidden = shares.new_zeros(()), hidden.new_empty(hidden.shape)
    dweight = table.new_zeros(len(table), table.shape[1] - frozen, dtype=wide)
    dbias = table.new_zeros(0 if bias is None else len(table), dtype=wide)
    loss_and_gradient = _compiled() if _compiles.get() else _loss_and_gradient
    size = rows_at_once(hidden, vocabulary)
    for rows in (slice(start, start + size) for start in range(0, len(hidden), size)):
        h = hidden[rows].to(narrow)
        logits = F.linear(h, table, offsets)
        own_loss, dlogits = loss_and_gradient(logits, labels[rows], shares[rows], vocabulary, smoothing)
        loss += own_loss
        dhidden[rows] = dlogits @ table
        dweight += dlogits.T @ h[:, frozen:]
        if bias is not None:
            dbias += dlogits.sum(0, dtype=wide)
    return loss, dhidden, dweight[:vocabulary], dbias[:vocabulary]


def _loss_and_gradient(
    logits: Tensor, labels: Tensor, shares: Tensor, vocabulary: int, smoothing: float
) -> tuple[Tensor, Tensor]:
    """The gradient is the softmax less the target distribution, and it overwrites the logits."""
    labels, shares = labels[:, None], shares[:, None]
    logs = logits.log_softmax(-1, dtype=shares.dtype)
    losses = (smoothing - 1) * logs.gather(1, labels)
    if smoothing:
        losses -= smoothing * logs[:, :vocabulary].mean(-1, keepdim=True)
    gradient = logs.exp_().scatter_add_(1, labels, torch.full_like(shares, smoothing - 1))
    if smoothing:
        gradient[:, :vocabulary] -= smoothing / vocabulary
    return (losses * shares).sum(), logits.copy_(gradient.mul_(shares))


@functools.cache
def _compiled() -> Callable[..., tuple[Tensor, Tensor]]:
    return torch.compile(_loss_and_gradient)
