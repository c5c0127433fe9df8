"""Random numbers. They follow from TensorFlow's seeds, but are not the numbers that TensorFlow would draw."""

from typing import Annotated

import torch
from torch import Tensor

from modelzoo.device.emulator.random_state import seeded_normal, seeded_uniform
from modelzoo.estimator.ops.registry import AsGiven, Static, lowers

FreshSeed = Annotated[Tensor, "no input of the op, but integers that differ with its seeds and from step to step"]


@lowers("RandomUniform")
def uniform(shape: Static, seed: FreshSeed, *, dtype: torch.dtype) -> Tensor:
    draws = seeded_uniform(seed, shape)
    if torch.finfo(dtype).bits < 32:  # rounding to nearest could give 1
        spacing = torch.finfo(dtype).eps
        draws = (draws / spacing).floor() * spacing
    return draws.to(dtype)


@lowers("RandomStandardNormal")
def normal(shape: Static, seed: FreshSeed, *, dtype: torch.dtype) -> Tensor:
    return seeded_normal(seed, shape).to(dtype)


@lowers("StatelessRandomGetKeyCounter")
def key_and_counter(seed: Tensor) -> tuple[Tensor, Tensor]:
    """TensorFlow scrambles the seed here. The device's generator does that itself."""
    seed = seed.long()
    return seed[:1], seed


@lowers("StatelessRandomUniformV2")
def stateless_uniform(shape: Static, key: Tensor, counter: Tensor, algorithm: AsGiven, *, dtype: torch.dtype) -> Tensor:
    return uniform(shape, torch.cat([key, counter]), dtype=dtype)


@lowers("StatelessRandomNormalV2")
def stateless_normal(shape: Static, key: Tensor, counter: Tensor, algorithm: AsGiven, *, dtype: torch.dtype) -> Tensor:
    return normal(shape, torch.cat([key, counter]), dtype=dtype)
