"""Ways to tell attention where a token is. `offset` is always the position of the first query."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from modelzoo.common.pytorch.layers import checks
from modelzoo.common.pytorch.layers.initializers import Initializer, initialize
from modelzoo.errors import ArgumentError


def sinusoids(positions: Tensor, width: int, min_timescale: float, max_timescale: float) -> Tensor:
    """[..., width]: sines in the even columns, cosines in the odd, and a last column of zeros if the width is odd."""
    pairs = width // 2
    decay = math.log(max_timescale / min_timescale) / max(pairs - 1, 1)
    angles = positions[..., None] * (min_timescale * torch.exp(torch.arange(pairs, device=positions.device) * -decay))
    return nn.functional.pad(torch.stack([angles.sin(), angles.cos()], -1).flatten(-2), (0, width % 2))


def _distances(queries: int, keys: int, offset: int, device: torch.device) -> Tensor:
    """[queries, keys]: the key's position minus the query's."""
    return torch.arange(keys, device=device) - torch.arange(offset, offset + queries, device=device)[:, None]


class RelativePositionEmbeddingLayer(nn.Module):
    """T5's learned bias for each head and bucket of distance. Near buckets are exact, far ones logarithmic."""

    def __init__(
        self,
        num_heads: int,
        relative_attention_bias: nn.Embedding | None = None,
        num_relative_attention_buckets: int = 32,
        bidirectional_relative_attention: bool = False,
        relative_attn_bias_initializer: Initializer = "xavier_uniform",
        *,
        max_relative_positions: int = 128,
        device: Any = None,
    ) -> None:
        super().__init__()
        checks.positive(num_heads=num_heads, num_relative_attention_buckets=num_relative_attention_buckets)
        self.bidirectional = bidirectional_relative_attention
        self.buckets = num_relative_attention_buckets // (2 if self.bidirectional else 1)  # for each direction
        self.max_distance = max_relative_positions
        if not 0 < self.buckets // 2 < self.max_distance:
            raise ArgumentError(
                "num_relative_attention_buckets",
                "expected at least 2 for each direction, and fewer than twice "
                f"max_relative_positions ({self.max_distance}), got {num_relative_attention_buckets}",
            )
        if relative_attention_bias is None:
            relative_attention_bias = nn.Embedding(num_relative_attention_buckets, num_heads, device=device)
            initialize(relative_attention_bias.weight, relative_attn_bias_initializer)
        self.relative_attention_bias = relative_attention_bias

    def forward(self, seq_length: int, key_length: int, *, offset: int | None = None) -> Tensor:
        """[heads, seq_length, key_length]. By default the queries are the last of the keys, as with a cache."""
        offset = max(key_length - seq_length, 0) if offset is None else offset
        distance = _distances(seq_length, key_length, offset, self.relative_attention_bias.weight.device)
        size = distance.abs() if self.bidirectional else (-distance).clamp(min=0)
        exact = self.buckets // 2
        far = (size.clamp(min=1) / exact).log() / math.log(self.max_distance / exact) * (self.buckets - exact)
        bucket = torch.where(size < exact, size, (exact + far.long()).clamp(max=self.buckets - 1))
        if self.bidirectional:
            bucket = bucket + (distance > 0) * self.buckets
        return self.relative_attention_bias(bucket).permute(2, 0, 1).contiguous()


class AlibiPositionEmbeddingLayer(nn.Module):
    """ALiBi: each head's scores fall in proportion to distance, at a fixed slope of its own."""

    slopes: Tensor

    def __init__(self, num_heads: int, *, device: Any = None) -> None:
        super().__init__()
        checks.positive(num_heads=num_heads)
        base = 1 << int(math.log2(num_heads))  # heads past a power of two take the slopes in between
        steps = [*range(2, 2 * base + 1, 2), *range(1, 2 * (num_heads - base), 2)]
        slopes = torch.tensor([2 ** (-4 * step / base) for step in steps], device=device)
        self.register_buffer("slopes", slopes, persistent=False)

    def forward(self, seq_length: int, key_length: int, *, offset: int | None = None) -> Tensor:
        offset = max(key_length - seq_length, 0) if offset is None else offset
        return -self.slopes[:, None, None] * _distances(seq_length, key_length, offset, self.slopes.device).abs()


class RotaryPositionEmbeddingHelper:
    """Rotates neighbouring pairs among the first `rotary_dim` columns of each head, as GPT-J does."""

    def __init__(self, rotary_dim: int, *, base: float = 10_000.0) -> None:
        checks.positive(rotary_dim=rotary_dim)
        if rotary_dim % 2:
            raise ArgumentError("rotary_dim", f"expected an even number, got {rotary_dim}")
        self.rotary_dim, self.base = rotary_dim, base

    def __call__(self, x: Tensor, offset: int = 0) -> Tensor:
        """`x` is [..., length, head width]."""
        size = self.rotary_dim
        if size > x.shape[-1]:
            raise ArgumentError("rotary_dim", f"expected at most the head width, {x.shape[-1]}, got {size}")
        exact = torch.promote_types(x.dtype, torch.float32)
        rates = self.base ** (-torch.arange(0, size, 2, device=x.device, dtype=exact) / size)
        angles = torch.arange(offset, offset + x.shape[-2], device=x.device)[:, None] * rates
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        even, odd = x[..., :size].unflatten(-1, (-1, 2)).unbind(-1)
        turned = torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2)
        return turned if size == x.shape[-1] else torch.cat([turned, x[..., size:]], -1)
