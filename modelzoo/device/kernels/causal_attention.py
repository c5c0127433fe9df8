"""A decoder's self-attention: grouped queries, a sliding window, sinks and packed documents.

`q` is [batch, heads, queries, width]. `k` and `v` have fewer heads or as many, and neighbouring query heads share one.
The queries are the last of the keys' positions, as they are with a cache.

The kernel takes a tile of queries at a time, with only the keys that some query of the tile can see. So no mask is
larger than one tile's, the keys are never repeated for each head, and a window or short documents save work.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from modelzoo.device.kernels.attention import (
    attention_backward,
    attention_forward,
    flash_fits,
    heads_inside,
    plain_attention,
)
from modelzoo.device.kernels.choice import kernels_for
from modelzoo.device.kernels.registry import kernel

TILE = 256  # queries
MASKED_TILE = 2048  # queries, where torch's kernel gets a mask


def causal_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    spans: Tensor | None,
    window: int | None,
    sinks: int,
    dropout_p: float,
    scale: float,
) -> Tensor:
    """Each query attends to its own key and to earlier ones.

    `spans` is [batch, keys]: for each key, how many later positions belong to its document. With a `window`, a query
    sees only that many keys, and the first `sinks` of its document.
    """
    if window is not None and window >= k.shape[2]:
        window = None
    if spans is None and window is None and q.shape[2] == 1:  # one step of decoding, which sees every key
        return F.scaled_dot_product_attention(_grouped(q, k), k, v, dropout_p=dropout_p, scale=scale).reshape(q.shape)
    kernel = CausalAttention.apply if kernels_for(q).key_tiles else _by_torch
    return kernel(q, k, v, spans, window, sinks, dropout_p, scale)


def _by_torch(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    spans: Tensor | None,
    window: int | None,
    sinks: int,
    dropout_p: float,
    scale: float,
) -> Tensor:
    """With SDPA alone, on shapes that no tensor's value decides."""
    past = k.shape[2] - q.shape[2]
    is_plainly_causal = spans is None and window is None and not past
    # Only flash takes grouped keys, and it takes neither float32 nor a mask. Without it torch would store the scores.
    if k.shape[1] != q.shape[1] and not (is_plainly_causal and q.element_size() == 2):
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    if is_plainly_causal:
        is_grouped = k.shape[1] != q.shape[1]
        return F.scaled_dot_product_attention(q, k, v, None, dropout_p, True, scale=scale, enable_gqa=is_grouped)

    last_queries, positions = _last_queries(k, spans, window, sinks), torch.arange(k.shape[2], device=k.device)
    tiles = []
    for start in range(past, k.shape[2], MASKED_TILE):
        end = start + MASKED_TILE
        keys = slice(max(0, start - window) if window and not sinks else 0, end)
        mask = _mask(positions[start:end], positions[keys], last_queries[:, keys], q)
        inputs = q[:, :, start - past : end - past], k[:, :, keys], v[:, :, keys]
        tiles.append(F.scaled_dot_product_attention(*inputs, mask, dropout_p, scale=scale))
    return tiles[0] if len(tiles) == 1 else torch.cat(tiles, 2)


def plain_causal_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    spans: Tensor | None,
    window: int | None,
    sinks: int,
    dropout_p: float,
    scale: float,
) -> Tensor:
    """The same with repeated keys and one whole mask."""
    keys = torch.arange(k.shape[2], device=q.device)
    mask = _mask(keys[-q.shape[2] :], keys, _last_queries(k, spans, window, sinks), q)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    return plain_attention(q, k, v, mask, dropout_p, False, scale)[0]


def _grouped(x: Tensor, k: Tensor) -> Tensor:
    """[batch, heads, queries, ...] as [batch, key heads, more queries, ...]: the heads that share keys, end to end."""
    return x.unflatten(1, (k.shape[1], -1)).flatten(2, 3)


def _last_queries(k: Tensor, spans: Tensor | None, window: int | None, sinks: int) -> Tensor:
    """[batch or 1, keys]: the position of the last query that sees each key."""
    keys = torch.arange(k.shape[2], device=k.device)[None]
    document_ends = torch.full_like(keys, k.shape[2] - 1) if spans is None else keys + spans.clamp(min=0)
    if window is None:
        return document_ends
    starts_document = F.pad(document_ends[:, :-1] < keys[:, 1:], (1, 0), value=True)
    position_in_document = keys - (keys * starts_document).cummax(1).values
    return torch.where(position_in_document < sinks, document_ends, document_ends.minimum(keys + window - 1))


def _mask(queries: Tensor, keys: Tensor, last_queries: Tensor, like: Tensor) -> Tensor:
    """[batch or 1, 1, queries, keys], to add to the scores."""
    hidden = (queries[:, None] < keys) | (queries[:, None] > last_queries[:, None, None])
    return like.new_zeros(hidden.shape).masked_fill_(hidden, -math.inf)


class _Tile(NamedTuple):
    queries: slice
    keys: Tensor  # the indices of those that any of the queries sees
    mask: Tensor  # for the grouped queries


def _tiles(q: Tensor, k: Tensor, spans: Tensor | None, window: int | None, sinks: int) -> Iterator[_Tile]:
    past, heads_per_key = k.shape[2] - q.shape[2], q.shape[1] // k.shape[1]
    last_queries = _last_queries(k, spans, window, sinks)
    last_in_any_row = last_queries.amax(0)
    for start in range(0, q.shape[2], TILE):
        end = min(start + TILE, q.shape[2])
        keys = (last_in_any_row[: past + end] >= past + start).nonzero().flatten()
        queries = torch.arange(past + start, past + end, device=q.device).repeat(heads_per_key)
        yield _Tile(slice(start, end), keys, _mask(queries, keys, last_queries[:, keys], q))


def _needs_no_tiles(q: Tensor, k: Tensor, spans: Tensor | None, window: int | None, dropout_p: float) -> bool:
    """torch's flash kernel takes grouped keys, and skips the future by itself."""
    return spans is None and window is None and q.shape[2] == k.shape[2] and flash_fits(q, k, dropout_p, False)


def _forward_shapes(q: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    sums = q.new_empty(q.shape[:3], dtype=torch.promote_types(q.dtype, torch.float32))
    return heads_inside(q), sums, q.new_zeros(math.ceil(q.shape[2] / TILE), dtype=torch.int64)


@kernel(_forward_shapes)
def causal_attention_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    spans: Tensor | None,
    window: int | None,
    sinks: int,
    dropout_p: float,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the output, and for the backward pass the softmax's row sums and each tile's dropout seed."""
    out, sums, seeds = _forward_shapes(q)
    if _needs_no_tiles(q, k, spans, window, dropout_p):
        out, flash_sums, _ = attention_forward(q, k, v, None, 0.0, True, scale, False)
        return out, sums.copy_(flash_sums), seeds
    for index, (queries, keys, mask) in enumerate(_tiles(q, k, spans, window, sinks)):
        inputs = _grouped(q[:, :, queries], k), k.index_select(2, keys), v.index_select(2, keys)
        tile_out, tile_sums, seeds[index] = attention_forward(*inputs, mask, dropout_p, False, scale, False)
        out[:, :, queries] = tile_out.reshape_as(out[:, :, queries])
        sums[:, :, queries] = tile_sums.reshape_as(sums[:, :, queries])
    return out, sums, seeds


def _backward_shapes(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return heads_inside(q), heads_inside(k).zero_(), heads_inside(v).zero_()


@kernel(_backward_shapes)
def causal_attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    spans: Tensor | None,
    out: Tensor,
    sums: Tensor,
    seeds: Tensor,
    window: int | None,
    sinks: int,
    dropout_p: float,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    if _needs_no_tiles(q, k, spans, window, dropout_p):
        return attention_backward(grad, q, k, v, None, out, sums, seeds[0], 0.0, True, scale, False)[:3]
    dq, dk, dv = _backward_shapes(grad, q, k, v)
    for seed, (queries, keys, mask) in zip(seeds, _tiles(q, k, spans, window, sinks), strict=True):
        tile_grad, tile_q, tile_out, tile_sums = (_grouped(x[:, :, queries], k) for x in (grad, q, out, sums))
        inputs = tile_q, k.index_select(2, keys), v.index_select(2, keys)
        tile_dq, tile_dk, tile_dv, _ = attention_backward(
            tile_grad, *inputs, mask, tile_out, tile_sums, seed, dropout_p, False, scale, False
        )
        dq[:, :, queries] = tile_dq.reshape_as(dq[:, :, queries])
        dk.index_add_(2, keys, tile_dk)
        dv.index_add_(2, keys, tile_dv)
    return dq, dk, dv


class CausalAttention(torch.autograd.Function):
    """One op forward and one backward, so that a graph has a single node for each and holds no mask."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, spans: Tensor | None, *options: Any) -> Tensor:
        out, sums, seeds = causal_attention_forward(q, k, v, spans, *options)
        ctx.save_for_backward(q, k, v, spans, out, sums, seeds)
        ctx.options = options
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gradients = causal_attention_backward(grad, *ctx.saved_tensors, *ctx.options)
        return *gradients, None, *[None] * len(ctx.options)
