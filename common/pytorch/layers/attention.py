"""`torch.nn.MultiheadAttention`, with opt-in extras."""

import math
from collections.abc import Iterable
from typing import Any, TypedDict, Unpack

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from modelzoo.common.pytorch.layers import checks
from modelzoo.common.pytorch.layers.cache import KVCache
from modelzoo.common.pytorch.layers.feed_forward import Linear
from modelzoo.common.pytorch.layers.initializers import Initializer, initialize
from modelzoo.common.pytorch.layers.positions import RotaryPositionEmbeddingHelper
from modelzoo.device import kernels
from modelzoo.device.host import readable_copy
from modelzoo.device.kernels.attention import causal_mask
from modelzoo.errors import ArgumentError

PROJECTIONS = ("q_proj", "k_proj", "v_proj")


class AttentionScale(TypedDict, total=False):
    attention_type: str  # "scaled_dot_product", or "dot_product" for no scaling
    scale_qk_dot_by_d: bool  # muP: divide by the head width instead of its root
    attention_logits_alpha: float


class AttentionExtras(AttentionScale, total=False):
    inner_dim: int | None  # the width of all heads together
    use_projection_bias: bool  # on q, k and v
    use_ffn_bias: bool  # on the output projection
    attention_initializer: Initializer | None
    attention_q_initializer: Initializer | None
    output_layer_initializer: Initializer | None
    bias_initializer: Initializer | None


class MultiheadAttention(nn.Module):
    """Unlike torch's, `is_causal` needs no mask beside it, and a query with every key masked gives no NaN."""

    adapted: tuple[str, ...] = ()  # those of `PROJECTIONS` for which LoRA has added a child of that name

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: Any = None,
        dtype: Any = None,
        **extras: Unpack[AttentionExtras],
    ) -> None:
        super().__init__()
        checks.keywords(self, extras, AttentionExtras.__annotations__)
        self.embed_dim, self.num_heads, self.dropout = embed_dim, num_heads, dropout
        self.kdim, self.vdim = embed_dim if kdim is None else kdim, embed_dim if vdim is None else vdim
        self.add_zero_attn, self.batch_first, self.extras = add_zero_attn, batch_first, extras
        inner = self.inner_dim = extras.get("inner_dim") or embed_dim
        checks.positive(embed_dim=embed_dim, num_heads=num_heads, kdim=self.kdim, vdim=self.vdim, inner_dim=inner)
        checks.probability(dropout=dropout)
        if inner % num_heads:
            name = "inner_dim" if extras.get("inner_dim") else "embed_dim"
            raise ArgumentError(name, f"expected a multiple of num_heads ({num_heads}), got {inner}")
        self.head_dim = inner // num_heads
        kind = extras.get("attention_type", "scaled_dot_product")
        checks.one_of("attention_type", kind, ("scaled_dot_product", "dot_product"))
        power = 0 if kind == "dot_product" else 1 if extras.get("scale_qk_dot_by_d") else 0.5
        self.scale = extras.get("attention_logits_alpha", 1.0) / self.head_dim**power

        def parameter(wanted: bool, *shape: int) -> Any:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype)) if wanted else None

        packed = self._qkv_same_embed_dim = self.kdim == self.vdim == embed_dim
        self.in_proj_weight = parameter(packed, 3 * inner, embed_dim)
        self.q_proj_weight = parameter(not packed, inner, embed_dim)
        self.k_proj_weight = parameter(not packed, inner, self.kdim)
        self.v_proj_weight = parameter(not packed, inner, self.vdim)
        self.in_proj_bias = parameter(extras.get("use_projection_bias", bias), 3 * inner)
        self.out_proj = Linear(inner, embed_dim, extras.get("use_ffn_bias", bias), device, dtype)
        self.bias_k, self.bias_v = parameter(add_bias_kv, 1, 1, inner), parameter(add_bias_kv, 1, 1, inner)
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        """Without initializers this draws what torch's layer draws, so the same seed gives the same weights."""
        extras, general = self.extras, self.extras.get("attention_initializer")
        q, k, v = self._weights()
        if general is None:
            for weight in (self.in_proj_weight,) if self._qkv_same_embed_dim else (q, k, v):
                nn.init.xavier_uniform_(weight)
        initialize(q, extras.get("attention_q_initializer") or general)
        initialize(k, general)
        initialize(v, general)
        initialize(self.out_proj.weight, extras.get("output_layer_initializer") or general)
        for bias in (self.in_proj_bias, self.out_proj.bias):
            initialize(bias, extras.get("bias_initializer") or "zeros")
        for bias in (self.bias_k, self.bias_v):
            initialize(bias, "xavier_normal")

    def _weights(self) -> tuple[Tensor, ...]:
        if self._qkv_same_embed_dim:
            return self.in_proj_weight.chunk(3)
        return self.q_proj_weight, self.k_proj_weight, self.v_proj_weight

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
        *,
        position_bias: Tensor | None = None,
        rotary_position_embedding_helper: RotaryPositionEmbeddingHelper | None = None,
        past_kv: KVCache | None = None,
        past_kv_self_attn: bool = True,
    ) -> tuple[Tensor, Tensor | None]:
        self._check_inputs(query, key, value)
        batched = query.dim() == 3
        remembered = past_kv.fixed.get(self) if past_kv and not past_kv_self_attn else None
        q, k, v = self._project(query, key, value, remembered)  # [batch, heads, length, head width]

        # Caching comes after rotation, so earlier keys are not rotated again.
        rotate, growing = rotary_position_embedding_helper, past_kv if past_kv_self_attn else None
        past = growing.seen_by(self) if growing else 0
        if rotate:
            q, k = rotate(q, past), k if remembered else rotate(k, past)
        if growing:
            k, v = growing.extend(self, k, v)
        elif past_kv:
            past_kv.fixed[self] = k, v

        # As in torch, `is_causal` beside a mask is a promise about that mask, which lets the kernel skip it.
        causal = is_causal and not past and key_padding_mask is None and position_bias is None
        causal = causal and not need_weights and (attn_mask is not None or not self._appends_keys)
        mask = self._merge_masks(q, k, attn_mask, key_padding_mask, position_bias, batched)
        if causal:
            mask = None
        elif is_causal and attn_mask is None and k.shape[2] > past + 1:
            future = causal_mask(q.shape[2], k.shape[2], q, past)
            mask = future if mask is None else mask + future
        if self._appends_keys:
            k, v, mask = self._append_keys(k, v, mask)

        arguments = (q, k, v, mask, self.dropout if self.training else 0.0, causal, self.scale)
        out, weights = kernels.plain_attention(*arguments) if need_weights else (kernels.attention(*arguments), None)
        out = out.transpose(1, 2) if self.batch_first or not batched else out.permute(2, 0, 1, 3)
        out = self.out_proj(out.flatten(2))
        if weights is not None:
            weights = weights.mean(1) if average_attn_weights else weights
            weights = weights if batched else weights[0]
        return out if batched else out[0], weights

    def _check_inputs(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        checks.sequence("query", query, self.embed_dim)
        if not (query is key is value and self._qkv_same_embed_dim):
            checks.sequence("key", key, self.kdim)
            checks.sequence("value", value, self.vdim)
            expected, axis = [*query.shape[:-1], self.kdim], -2 if self.batch_first else 0
            expected[axis] = key.shape[axis]
            checks.shape("key", key, tuple(expected))
            checks.shape("value", value, (*key.shape[:-1], self.vdim))

    def _project(
        self, query: Tensor, key: Tensor, value: Tensor, remembered: tuple[Tensor, Tensor] | None
    ) -> tuple[Tensor, ...]:
        def heads(x: Tensor) -> Tensor:
            x = x[None] if x.dim() == 2 else x if self.batch_first else x.transpose(0, 1)
            return x.unflatten(-1, (self.num_heads, self.head_dim)).transpose(1, 2)

        def adapt(name: str, x: Tensor, output: Tensor) -> Tensor:
            return getattr(self, name)(x, output) if name in self.adapted else output

        inputs = (query,) if remembered else (query, key, value)
        outputs: Iterable[Tensor]
        if query is key is value and not remembered:
            outputs = kernels.linear(query, self.in_proj_weight, self.in_proj_bias).chunk(3, -1)
        else:
            biases = (None,) * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
            outputs = map(kernels.linear, inputs, self._weights(), biases)
        return *map(heads, map(adapt, PROJECTIONS, inputs, outputs)), *(remembered or ())

    def _merge_masks(
        self, q: Tensor, k: Tensor, attn_mask: Tensor | None, padding: Tensor | None, bias: Tensor | None, batched: bool
    ) -> Tensor | None:
        """One mask to add to the scores, with 2 or 4 axes."""
        batch, heads, queries, _ = q.shape
        size = (queries, k.shape[2])
        four_axes = [(rows, columns, *size) for rows in (batch, 1) for columns in (heads, 1)]
        parts = []
        if attn_mask is not None:
            checks.shape("attn_mask", attn_mask, size, (batch * heads, *size), *four_axes)
            attn_mask = _additive("attn_mask", attn_mask, q)
            parts.append(attn_mask.unflatten(0, (batch, heads)) if attn_mask.dim() == 3 else attn_mask)
        if padding is not None:
            checks.shape("key_padding_mask", padding, (batch, size[1]) if batched else size[1:])
            parts.append(_additive("key_padding_mask", padding, q).reshape(batch, 1, 1, size[1]))
        if bias is not None:
            checks.shape("position_bias", bias, (heads, *size), *four_axes)
            parts.append((bias[None] if bias.dim() == 3 else bias).to(q.dtype))
        return sum(parts[1:], parts[0]) if parts else None

    @property
    def _appends_keys(self) -> bool:
        return self.bias_k is not None or self.add_zero_attn

    def _append_keys(self, k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
        before = k.shape[2]
        if self.bias_k is not None:
            k, v = (
                torch.cat([x, bias.to(x.dtype).view(1, self.num_heads, 1, -1).expand(len(x), -1, -1, -1)], 2)
                for x, bias in ((k, self.bias_k), (v, self.bias_v))
            )
        if self.add_zero_attn:
            k, v = F.pad(k, (0, 0, 0, 1)), F.pad(v, (0, 0, 0, 1))
        return k, v, None if mask is None else F.pad(mask, (0, k.shape[2] - before))


def padding_mask(attention_mask: Tensor) -> Tensor | None:
    """A `key_padding_mask` from a batch's mask, whose 1 is a real token.

    It is None if the batch is known to have no padding, since any mask keeps a GPU from its flash kernel.
    """
    known = readable_copy(attention_mask)
    return None if known is not None and known.all() else attention_mask == 0


def _additive(name: str, mask: Tensor, like: Tensor) -> Tensor:
    if mask.dtype == torch.bool:
        return like.new_zeros(mask.shape).masked_fill(mask, -math.inf)
    if not mask.is_floating_point():  # a batch's 1 means "real" and torch's True means "blocked": do not guess
        raise ArgumentError(
            name,
            f"expected bool (True is blocked) or floats to add, got {mask.dtype}. "
            "For a mask where 1 marks real tokens, pass `mask == 0`.",
        )
    return mask.to(like.dtype)
