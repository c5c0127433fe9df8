"""A vocabulary projection and its cross-entropy in one kernel.

On a CPU the logits exist only as cache-sized tiles for one block of rows. The gradients are made in the forward pass, while
the tiles are there, so nothing is stored or computed twice. A frozen weight gets none, which saves a third of the work.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from modelzoo.device.host import readable_copy
from modelzoo.device.kernels.choice import kernels_for
from modelzoo.device.kernels.chunked_loss import chunked_step, product_dtype, rows_at_once
from modelzoo.device.kernels.products import add_product
from modelzoo.device.kernels.registry import Rounder, kernel

# Of a tile. Fewer rows slow the products down, and more take memory for little gain.
ROWS, COLUMNS = 512, 2048

LowRank = tuple[Tensor, Tensor]  # inputs [..., rank] and a weight [vocabulary, rank], whose product joins the logits


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    shares: Tensor,
    smoothing: float = 0.0,
    low_rank: LowRank | None = None,
) -> Tensor:
    """The sum over positions of `shares` times the cross-entropy of `linear(hidden, weight, bias)` with `labels`.

    `hidden` is [..., width]; `labels` and `shares` are [...]. Where the share is 0 the label may be anything.
    """
    choice = kernels_for(hidden)
    if choice.loss == "whole" or not torch.is_grad_enabled():
        return plain_linear_cross_entropy(hidden, weight, bias, labels, shares, smoothing, low_rank)
    in_tiles = choice.loss == "tiles" and not torch.is_autocast_enabled(hidden.device.type)
    if not in_tiles and product_dtype(hidden) == torch.float16:
        return _recomputing(hidden, weight, bias, labels, shares, smoothing, low_rank)
    appended = None
    if low_rank is not None:  # a sum of two products is one product of wider operands
        inputs, appended = low_rank
        hidden = torch.cat([hidden, inputs], -1)
    shares = shares.flatten().to(hidden.dtype if in_tiles else at_least_float32(hidden))
    step = linear_cross_entropy_step if in_tiles else chunked_step
    return _LinearCrossEntropy.apply(
        hidden.flatten(0, -2), weight, bias, labels.flatten().long(), shares, smoothing, appended, step
    )


def at_least_float32(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _recomputing(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    shares: Tensor,
    smoothing: float,
    low_rank: LowRank | None,
) -> Tensor:
    """Gradients in float16 need the loss scale, which only the backward pass has. So it makes each chunk's logits again."""
    hidden, labels, shares = hidden.flatten(0, -2), labels.flatten(), shares.flatten()
    size, losses = rows_at_once(hidden, len(weight)), []
    for rows in (slice(start, start + size) for start in range(0, len(hidden), size)):
        update = low_rank and (low_rank[0].flatten(0, -2)[rows], low_rank[1])
        inputs = hidden[rows], weight, bias, labels[rows], shares[rows], smoothing, update
        losses.append(checkpoint(plain_linear_cross_entropy, *inputs, use_reentrant=False, preserve_rng_state=False))
    return torch.stack(losses).sum()


def plain_linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    shares: Tensor,
    smoothing: float = 0.0,
    low_rank: LowRank | None = None,
) -> Tensor:
    logits = F.linear(hidden, weight, bias)
    if low_rank is not None:
        logits = logits + F.linear(*low_rank)
    logits = logits.flatten(0, -2).to(at_least_float32(logits))
    labels = labels.long().masked_fill(shares == 0, 0).flatten()
    return (F.cross_entropy(logits, labels, reduction="none", label_smoothing=smoothing) * shares.flatten()).sum()


def _shapes(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    shares: Tensor,
    smoothing: float,
    appended: Tensor | None = None,
    frozen: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    bias_size = 0 if bias is None else len(bias)
    return (
        hidden.new_zeros(()),
        hidden.new_zeros(hidden.shape),
        weight.new_empty(len(weight), hidden.shape[1] - frozen),
        weight.new_zeros(bias_size),
    )


@kernel(_shapes)
def linear_cross_entropy_step(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    shares: Tensor,
    smoothing: float,
    appended: Tensor | None = None,
    frozen: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the loss and its gradients for `hidden`, the weight and `bias`.

    The weight is `weight` with the columns of `appended` after its own. Its gradient leaves out the first `frozen`.
    """

    def weight_rows(index: slice | Tensor) -> Tensor:
        return weight[index] if appended is None else torch.cat([weight[index], appended[index]], 1)

    loss, dhidden, dweight, dbias = _shapes(hidden, weight, bias, labels, shares, smoothing, appended, frozen)
    vocabulary = len(weight)
    counted = shares.nonzero().flatten()  # padding costs nothing
    if not len(counted):
        return loss, dhidden, dweight.zero_(), dbias
    columns = [slice(start, start + COLUMNS) for start in range(0, vocabulary, COLUMNS)]

    for block, rows in enumerate(counted.split(ROWS)):
        h, label, share = hidden[rows], labels[rows], shares[rows]
        h_trained = h[:, frozen:]
        tiles, peaks, sums = [], [], []
        for part in columns:
            tile = F.linear(h, weight_rows(part), None if bias is None else bias[part])
            peaks.append(tile.amax(1))
            tiles.append(tile.sub_(peaks[-1][:, None]).exp_())
            sums.append(tile.sum(1))
        peak = torch.stack(peaks)
        normaliser = (peak + torch.stack(sums).log()).logsumexp(0)

        # A tile times its row factors is the softmax times the share. The factors go on the small operands.
        dh = torch.zeros_like(h)
        for part, tile, factor in zip(columns, tiles, (peak - normaliser).exp_().mul_(share), strict=True):
            dh.addcmul_(tile @ weight_rows(part), factor[:, None])
            add_product(dweight[part], tile.T, h_trained * factor[:, None], overwrite=not block)
            if bias is not None:
                dbias[part].addmv_(tile.T, factor)

        # What remains is the target distribution: the label, and with smoothing a little of every class.
        target, on_label = weight_rows(label), share * (1 - smoothing)
        loss += share @ normaliser - on_label @ (h * target).sum(1)
        dh.addcmul_(target, on_label[:, None], value=-1)
        dweight.index_add_(0, label, h_trained * on_label[:, None], alpha=-1)
        if bias is not None:
            loss -= on_label @ bias[label]
            dbias.index_add_(0, label, on_label, alpha=-1)
        if smoothing:
            spread, mean = share * smoothing, weight.mean(0)
            if appended is not None:
                mean = torch.cat([mean, appended.mean(0)])
            loss -= spread @ (h @ mean + (0 if bias is None else bias.mean()))
            dh -= spread[:, None] * mean
            dweight -= spread @ h_trained / vocabulary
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
    appended: Tensor | None = None,
    frozen: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The same for the emulator, which rounds the logits, and their gradient at the loss `scale`."""
    loss, dhidden, dweight, dbias = _shapes(hidden, weight, bias, labels, shares, smoothing, appended, frozen)
    dweight.zero_()
    if appended is not None:  # the emulator has rounded only the first three operands
        appended = appended.clone()
        rounder(appended, "weights")
        weight = torch.cat([weight, appended], 1)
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
        dweight.add_(logits.T @ h[:, frozen:], alpha=1 / scale)
        if bias is not None:
            dbias += logits.sum(0) / scale
    return loss, dhidden, dweight, dbias


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, *others: Any) -> Tensor:
        frozen = 0 if ctx.needs_input_grad[1] else weight.shape[1]
        ctx.trained_columns = weight.shape[1] - frozen
        *arguments, step = others
        loss, *gradients = step(hidden, weight, *arguments, frozen)
        ctx.save_for_backward(*gradients)
        return loss

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        dhidden, dweight, dbias = ctx.saved_tensors
        dappended = None
        if dweight.shape[1] > ctx.trained_columns:
            dweight, dappended = dweight[:, : ctx.trained_columns], dweight[:, ctx.trained_columns :]
        gradients = (dhidden, dweight, dbias, None, None, None, dappended, None)
        wanted = zip(gradients, ctx.needs_input_grad, strict=True)
        factor = readable_copy(grad)
        if factor is not None and factor == 1:  # as for a whole batch, which is spared a pass over the table
            return tuple(saved if needed else None for saved, needed in wanted)
        return tuple(saved * grad if needed and saved is not None else None for saved, needed in wanted)
