"""Rotary position embeddings, and the ways of scaling their frequencies to a longer context."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from modelzoo.common.pytorch.layers import checks
from modelzoo.errors import ArgumentError

Pairing = Literal["adjacent", "halves"]


def _interpolated(frequencies: Tensor, factor: float, kept: Tensor) -> Tensor:
    """Each frequency divided by `factor`, but for the share of it that is `kept` as it was."""
    return (1 - kept) * frequencies / factor + kept * frequencies


@dataclass(frozen=True)
class LinearScaling:
    """Position interpolation: every pair turns `factor` times more slowly."""

    factor: float
    attention_factor = 1.0

    def frequencies(self, plain: Tensor, theta: float) -> Tensor:
        return plain / self.factor


@dataclass(frozen=True)
class Llama3Scaling:
    """Llama 3.1's. A pair that made fewer than `low_freq_factor` turns in the original context is slowed by `factor`.

    One that made more than `high_freq_factor` is left alone, and those between are blended.
    """

    factor: float
    original_max_position_embeddings: int = 8192
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    attention_factor = 1.0

    def frequencies(self, plain: Tensor, theta: float) -> Tensor:
        if self.high_freq_factor <= self.low_freq_factor:
            raise ArgumentError("scaling", "expected high_freq_factor to be above low_freq_factor")
        turns = self.original_max_position_embeddings * plain / (2 * math.pi)
        kept = (turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)
        return _interpolated(plain, self.factor, kept.clamp(0, 1))


@dataclass(frozen=True)
class YarnScaling:
    """YaRN. It blends over the pairs' indices, from the one that made `beta_fast` turns to the one that made `beta_slow`.

    It also sharpens attention, by lengthening the rotated vectors.
    """

    factor: float
    original_max_position_embeddings: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    extrapolation_factor: float = 1.0
    mscale_a: float = 0.1
    mscale_b: float = 1.0
    truncate: bool = True  # widen the blended range to whole indices

    @property
    def attention_factor(self) -> float:
        return self.mscale_a * math.log(self.factor) + self.mscale_b if self.factor > 1 else 1.0

    def frequencies(self, plain: Tensor, theta: float) -> Tensor:
        pairs = len(plain)

        def index_with(turns: float) -> float:
            return pairs * math.log(self.original_max_position_embeddings / (2 * math.pi * turns)) / math.log(theta)

        first, last = index_with(self.beta_fast), index_with(self.beta_slow)
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        slowed = ((torch.arange(pairs, device=plain.device) - first) / (last - first or 0.001)).clamp(0, 1)
        return _interpolated(plain, self.factor, self.extrapolation_factor * (1 - slowed))


@dataclass(frozen=True)
class LongRopeScaling:
    """LongRoPE: each pair is slowed by a factor of its own.

    `long_factor` takes the place of `short_factor` in a batch with a position beyond the original context.
    """

    short_factor: Sequence[float]
    long_factor: Sequence[float]
    original_max_position_embeddings: int
    attention_factor: float = 1.0

    def frequencies(self, plain: Tensor, theta: float) -> Tensor:
        """[2, pairs]: for short sequences, and for long ones."""
        if not len(self.short_factor) == len(self.long_factor) == len(plain):
            raise ArgumentError("scaling", f"expected {len(plain)} short and long factors, one for each rotated pair")
        return plain / plain.new_tensor([self.short_factor, self.long_factor])


Scaling = LinearScaling | Llama3Scaling | YarnScaling | LongRopeScaling


@dataclass(frozen=True)
class Rotation:
    """Turns queries or keys, [batch, heads, length, head width], by the angles of their positions."""

    cos: Tensor  # [batch or 1, 1, length, rotated width]
    sin: Tensor  # negated for the first element of each pair
    pairing: Pairing

    def __call__(self, x: Tensor) -> Tensor:
        width = self.cos.shape[-1]
        if width > x.shape[-1]:
            raise ArgumentError("rotary_dim", f"expected at most the head width, {x.shape[-1]}, got {width}")
        if width < x.shape[-1]:
            rotated, rest = x.split([width, x.shape[-1] - width], -1)
            return torch.cat([self(rotated), rest], -1)
        return torch.addcmul(x * self.cos.to(x.dtype), self._partners(x), self.sin.to(x.dtype))

    def _partners(self, x: Tensor) -> Tensor:
        """`x` with the two elements of each pair swapped."""
        if self.pairing == "halves":
            return x.roll(x.shape[-1] // 2, -1)
        return x.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)


class Rotary(nn.Module):
    """Encodes position by rotating pairs among the first `rotary_dim` elements of each query and key head.

    Pair i turns by `theta ** (-2i / rotary_dim)` radians for each position, so a score depends only on the distance
    between two tokens. A pair is two `adjacent` elements, as in GPT-J, or one from each of two `halves`, as in
    transformers' Llama and NeoX. Call it once with the positions, and give the result to every `Attention`.
    """

    def __init__(
        self, rotary_dim: int, *, theta: float = 10_000.0, pairing: Pairing = "adjacent", scaling: Scaling | None = None
    ) -> None:
        super().__init__()
        checks.positive(rotary_dim=rotary_dim)
        checks.one_of("pairing", pairing, ("adjacent", "halves"))
        if rotary_dim % 2:
            raise ArgumentError("rotary_dim", f"expected an even number, got {rotary_dim}")
        if theta <= 1:
            raise ArgumentError("theta", f"expected a number above 1, got {theta}")
        self.pairing: Pairing = pairing
        self.scaling = scaling or LinearScaling(1.0)
        plain = 1 / theta ** (torch.arange(0, rotary_dim, 2, dtype=torch.float32, device="cpu") / rotary_dim)
        # A list and not a buffer, which `model.bfloat16()` would round.
        self.frequencies = self.scaling.frequencies(plain, theta).tolist()

    def forward(self, positions: Tensor) -> Rotation:
        """`positions` is [length] or [batch, length]."""
        # Made directly on a GPU, it would have the host wait for the copy.
        frequencies = torch.tensor(self.frequencies, dtype=torch.float32).to(positions.device, non_blocking=True)
        if isinstance(self.scaling, LongRopeScaling):
            is_long = positions.amax() >= self.scaling.original_max_position_embeddings
            frequencies = torch.where(is_long, frequencies[1], frequencies[0])
        angles = positions.reshape(-1, 1, positions.shape[-1], 1) * frequencies
        cos, sin = angles.cos() * self.scaling.attention_factor, angles.sin() * self.scaling.attention_factor
        axis = -2 if self.pairing == "halves" else -1
        cos, sin = torch.stack([cos, cos], axis), torch.stack([-sin, sin], axis)
        return Rotation(cos.flatten(-2), sin.flatten(-2), self.pairing)
