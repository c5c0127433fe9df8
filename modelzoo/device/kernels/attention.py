"""Scaled dot-product attention. Tensors are [batch, heads, length, width]; a mask is added to the scores.

torch's CPU flash kernel takes neither dropout nor a mask that needs a gradient. For those, this kernel works on a
few rows of the batch at a time and recomputes the weights in the backward pass, so it never stores them either.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from modelzoo.device.kernels.choice import kernels_for
from modelzoo.device.kernels.dropout import Masks, draw_seed, dropout
from modelzoo.device.kernels.registry import is_rounding, kernel, rounded
from modelzoo.device.torch_internals import cpu_flash_attention, cpu_flash_attention_backward

SCORES_AT_ONCE = 1 << 19  # 2 MB, which stays in cache


def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout_p: float, causal: bool, scale: float
) -> Tensor:
    """A query with every key masked gives zeros. `causal` lets query i see keys 0 to i, and excludes `mask`."""
    if kernels_for(q).attention:
        if torch.is_grad_enabled() and (dropout_p > 0 or (mask is not None and mask.requires_grad)):
            return FusedAttention.apply(q, k, v, mask, dropout_p, causal, scale)
        if dropout_p > 0:
            return attention_forward(q, k, v, mask, dropout_p, causal, scale, False)[0]
    return F.scaled_dot_product_attention(q, k, v, mask, dropout_p, causal, scale=scale)


def plain_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout_p: float, causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    """The same in ordinary ops, also returning the weights."""
    scores = (q * scale) @ k.mT
    if causal:
        mask = causal_mask(q.shape[-2], k.shape[-2], q)
    if mask is None:
        weights = scores.softmax(-1)
    else:
        blind = (mask == -math.inf).all(-1, keepdim=True)
        weights = (scores + mask.masked_fill(blind, 0)).softmax(-1).masked_fill(blind, 0)
    weights = dropout(weights, dropout_p)
    return weights @ v, weights


def causal_mask(queries: int, keys: int, like: Tensor, offset: int = 0) -> Tensor:
    """0 where query i may see key j, that is j <= i + offset, and -inf elsewhere."""
    return like.new_full((queries, keys), -math.inf).triu(1 + offset)


def heads_inside(like: Tensor, width: int | None = None) -> Tensor:
    """An empty tensor stored as [batch, length, heads, width], so that merging the heads copies nothing."""
    batch, heads, length, own_width = like.shape
    return like.new_empty(batch, length, heads, width or own_width).transpose(1, 2)


def _laid_out(x: Tensor) -> Tensor:
    return x.transpose(1, 2).contiguous().transpose(1, 2)


def flash_fits(q: Tensor, v: Tensor, dropout_p: float, mask_grad: bool) -> bool:
    plain = dropout_p == 0 and not mask_grad and not is_rounding()
    return q.is_cpu and plain and q.shape[-1] == v.shape[-1] and v.numel() > 0


def _dense_rows(*tensors: Tensor) -> list[Tensor]:
    return [x if x.stride(-1) == 1 else x.contiguous() for x in tensors]


def _weights(q: Tensor, k: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Iterator[tuple[slice, Tensor]]:
    """The softmax, in at least float32, for one slice of the batch after another."""
    batch, heads, queries, _ = q.shape
    keys = k.shape[2]
    if causal:
        mask = causal_mask(queries, keys, q)
    blind = None
    if mask is not None:
        mask = mask[(None,) * (4 - mask.dim())]
        rows = mask.amax(-1, keepdim=True) == -math.inf
        blind = rows.expand(batch, -1, -1, -1) if rows.any() else None
        mask = mask.expand(batch, -1, -1, -1)
    size = max(1, SCORES_AT_ONCE // max(1, heads * queries * keys))
    for start in range(0, batch, size):
        part = slice(start, start + size)
        scores = (q[part] * scale) @ k[part].mT
        if mask is not None:
            scores += mask[part]
        weights = rounded(scores, "scores").softmax(-1, dtype=torch.promote_types(q.dtype, torch.float32)).to(q.dtype)
        yield part, rounded(weights if blind is None else weights.masked_fill_(blind[part], 0), "weights")


def _forward_shapes(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    sums = q.new_empty(q.shape[:3], dtype=torch.promote_types(q.dtype, torch.float32))
    return heads_inside(q, v.shape[-1]), sums, q.new_empty((), dtype=torch.int64)


@kernel(_forward_shapes)
def attention_forward(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout_p: float, causal: bool, scale: float, mask_grad: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the output, and for the backward pass the flash kernel's row sums and the dropout seed."""
    seed = draw_seed() if dropout_p else torch.zeros((), dtype=torch.int64)
    if flash_fits(q, v, dropout_p, mask_grad):
        out, sums = cpu_flash_attention(*_dense_rows(q, k, v), 0.0, causal, attn_mask=mask, scale=scale)
        return _laid_out(out), sums, seed
    out, sums, _ = _forward_shapes(q, k, v)
    masks = Masks(seed, dropout_p)
    for part, weights in _weights(q, k, mask, causal, scale):
        if dropout_p:
            weights *= masks.next(weights.shape).to(weights)
        torch.mul(weights @ v[part], masks.scale, out=out[part])
    return out, sums.zero_(), seed


def _backward_shapes(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *rest: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    mask_shape = mask.shape if mask is not None and rest[-1] else (0,)
    return heads_inside(q), heads_inside(k), heads_inside(v), q.new_zeros(mask_shape)


@kernel(_backward_shapes)
def attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    out: Tensor,
    sums: Tensor,
    seed: Tensor,
    dropout_p: float,
    causal: bool,
    scale: float,
    mask_grad: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    if flash_fits(q, v, dropout_p, mask_grad):
        dq, dk, dv = cpu_flash_attention_backward(
            *_dense_rows(grad, q, k, v), out, sums, 0.0, causal, attn_mask=mask, scale=scale
        )
        return _laid_out(dq), _laid_out(dk), _laid_out(dv), q.new_zeros(0)
    dq, dk, dv, dmask = _backward_shapes(grad, q, k, v, mask, mask_grad)
    masks = Masks(seed, dropout_p)
    for part, weights in _weights(q, k, mask, causal, scale):
        kept = masks.next(weights.shape).to(weights).mul_(weights) if dropout_p else weights
        upstream = grad[part] * masks.scale
        dv[part] = kept.mT @ upstream
        mean = (grad[part] * out[part]).sum(-1, keepdim=True)
        dscores = rounded((upstream @ v[part].mT).mul_(kept).addcmul_(weights, mean, value=-1), "gradient")
        torch.mul(dscores @ k[part], scale, out=dq[part])
        torch.mul(dscores.mT @ q[part], scale, out=dk[part])
        if mask_grad:
            target = dmask[part] if dmask.dim() == 4 and len(dmask) > 1 else dmask
            target += dscores.sum_to_size(target.shape)
    return dq, dk, dv, dmask


class FusedAttention(torch.autograd.Function):
    """Attention as one op forward and one backward, so that a graph has a single node for each."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout_p: float, causal: bool, scale: float
    ) -> Tensor:
        ctx.options = (dropout_p, causal, scale, ctx.needs_input_grad[3])
        out, sums, seed = attention_forward(q, k, v, mask, *ctx.options)
        ctx.save_for_backward(q, k, v, mask, out, sums, seed)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        dq, dk, dv, dmask = attention_backward(grad, *ctx.saved_tensors, *ctx.options)
        return dq, dk, dv, dmask if ctx.options[-1] else None, None, None, None
