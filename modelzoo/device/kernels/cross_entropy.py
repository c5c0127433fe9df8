"""A vocabulary projection and its cross-entropy in one kernel.

The logits exist only as cache-sized tiles for one block of rows. The gradients are made in the forward pass, while
the tiles are there, so nothing is stored or computed twice.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from modelzoo.device.kernels.registry import Rounder, kernel

ROWS, COLUMNS = 512, 2048


def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, shares: Tensor, smoothing: float = 0.0
) -> Tensor:
    """The sum over positions of `shares` times the cross-entropy of `linear(hidden, weight, bias)` with `labels`.

    `hidden` is [..., width]; `labels` and `shares` are [...]. Where the share is 0 the label may be anything.
    """
    if not hidden.is_cpu or torch.is_autocast_enabled("cpu") or not torch.is_grad_enabled():
        return plain_linear_cross_entropy(hidden, weight, bias, labels, shares, smoothing)
    shares = shares.flatten().to(hidden.dtype)
    return _LinearCrossEntropy.apply(hidden.flatten(0, -2), weight, bias, labels.flatten().long(), shares, smoothing)


def plain_linear_cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, shares: Tensor, smoothing: float = 0.0
) -> Tensor:
    logits = F.linear(hidden, weight, bias).flatten(0, -2)
    labels = labels.long().masked_fill(shares == 0, 0).flatten()
    return (F.cross_entropy(logits, labels, reduction="none", label_smoothing=smoothing) * shares.flatten()).sum()


def _shapes(hidden: Tensor, weight: Tensor, bias: Tensor | None, *_: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    bias_size = 0 if bias is None else len(bias)
    return (
        hidden.new_zeros(()),
        hidden.new_zeros(hidden.shape),
        weight.new_empty(weight.shape),
        weight.new_zeros(bias_size),
    )


@kernel(_shapes)
def linear_cross_entropy_step(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, shares: Tensor, smoothing: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the loss and its gradients for `hidden`, `weight` and `bias`."""
    loss, dhidden, dweight, dbias = _shapes(hidden, weight, bias)
    dweight.zero_()
    vocabulary = len(weight)
    counted = shares.nonzero().flatten()  # padding costs nothing
    if not len(counted):
        return loss, dhidden, dweight, dbias
    columns = [slice(start, start + COLUMNS) for start in range(0, vocabulary, COLUMNS)]

    for rows in counted.split(ROWS):
        h, label, share = hidden[rows], labels[rows], shares[rows]
        tiles, peaks, sums = [], [], []
        for part in columns:
            tile = F.linear(h, weight[part], None if bias is None else bias[part])
            peaks.append(tile.amax(1))
            tiles.append(tile.sub_(peaks[-1][:, None]).exp_())
            sums.append(tile.sum(1))
        peak = torch.stack(peaks)
        normaliser = (peak + torch.stack(sums).log()).logsumexp(0)

        # A tile times its row factors is the softmax times the share. The factors go on the small operands.
        dh = torch.zeros_like(h)
        for part, tile, factor in zip(columns, tiles, (peak - normaliser).exp_().mul_(share), strict=True):
            dh.addcmul_(tile @ weight[part], factor[:, None])
            dweight[part].add_(tile.T @ (h * factor[:, None]))  # not addmm_, which fast_products cannot take
            if bias is not None:
                dbias[part].addmv_(tile.T, factor)

        # What remains is the target distribution: the label, and with smoothing a little of every class.
        target, on_label = weight.index_select(0, label), share * (1 - smoothing)
        loss += share @ normaliser - on_label @ (h * target).sum(1)
        dh.addcmul_(target, on_label[:, None], value=-1)
        dweight.index_add_(0, label, h * on_label[:, None], alpha=-1)
        if bias is not None:
            loss -= on_label @ bias[label]
            dbias.index_add_(0, label, on_label, alpha=-1)
        if smoothing:
            spread, mean = share * smoothing, weight.mean(0)
            loss -= spread @ (h @ mean + (0 if bias is None else bias.mean()))
            dh -= spread[:, None] * mean
            dweight -= spread @ h / vocabulary
            dbias -= spread.sum() / vocabulary
        dhidden[rows] = dh
    return loss, dhidden, dweight, dbias


def rounded_linear_cross_entropy_step(
    rounder: Rounder,
    scale: float,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    shares: Tensor,
    smoothing: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The same for the emulator, which rounds the logits, and their gradient at the loss `scale`."""
    loss, dhidden, dweight, dbias = _shapes(hidden, weight, bias)
    dweight.zero_()
    counted = shares.nonzero().flatten()
    for rows in counted.split(ROWS) if len(counted) else ():
        h, label, share = hidden[rows], labels[rows, None], shares[rows, None]
        logits = h @ weight.T
        for part in (slice(start, start + 8) for start in range(0, len(rows), 8)):  # few enough to stay in cache
            rounder(logits[part] if bias is None else logits[part].add_(bias), "forward")
            logs = logits[part].log_softmax(-1)
            spread = smoothing * logs.mean(-1, keepdim=True) if smoothing else 0
            loss -= (share[part] * ((1 - smoothing) * logs.gather(1, label[part]) + spread)).sum()
            gradient = torch.exp(logs, out=logits[part]).scatter_add_(
                1, label[part], torch.full_like(share[part], smoothing - 1)
            )
            rounder(
                (gradient.sub_(smoothing / len(weight)) if smoothing else gradient).mul_(share[part] * scale),
                "backward",
            )
        dhidden[rows] = logits @ weight / scale
        dweight.add_(logits.T @ h, alpha=1 / scale)
        if bias is not None:
            dbias += logits.sum(0) / scale
    return loss, dhidden, dweight, dbias


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        loss, *gradients = linear_cross_entropy_step(*args)
        ctx.save_for_backward(*gradients)
        return loss

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        wanted = zip(ctx.saved_tensors, ctx.needs_input_grad, strict=False)
        return *(saved * grad if needed else None for saved, needed in wanted), None, None, None
