"""Ops that put the state of a random generator into the graph. Importing this module registers them.

Activation checkpointing saves and rewinds torch's generator; left out of the graph, that would give silently wrong
gradients. The seeded ops leave that generator alone: their draws follow from a tensor of integers.
"""

import hashlib
from typing import Any

import numpy as np
import torch
from numpy.random.bit_generator import ISeedSequence
from torch import Tensor

from modelzoo.device.kernels.registry import kernel

_STATE_BYTES = len(torch.get_rng_state())


@kernel(lambda anchor: anchor.new_empty(_STATE_BYTES, dtype=torch.uint8))
def get_random_state(anchor: Tensor) -> Tensor:
    return torch.default_generator.get_state()


@kernel(lambda state: state.new_empty(0))
def set_random_state(state: Tensor) -> Tensor:
    torch.default_generator.set_state(state.cpu())
    return state.new_empty(0)


class _HashedSeed(ISeedSequence):
    """NumPy's own `SeedSequence` takes longer to make than a small layer's dropout does to draw."""

    def __init__(self, seed: Tensor) -> None:
        self._hash = hashlib.shake_128(str(seed.tolist()).encode())

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> np.ndarray:
        return np.frombuffer(self._hash.digest(n_words * np.dtype(dtype).itemsize), dtype)


def _generator(seed: Tensor) -> np.random.Generator:
    return np.random.Generator(np.random.SFC64(_HashedSeed(seed)))  # type: ignore[arg-type]


@kernel(lambda seed, size: seed.new_empty(size, dtype=torch.float32))
def seeded_uniform(seed: Tensor, size: list[int]) -> Tensor:
    return torch.from_numpy(_generator(seed).random(size, dtype=np.float32))


@kernel(lambda seed, size: seed.new_empty(size, dtype=torch.float32))
def seeded_normal(seed: Tensor, size: list[int]) -> Tensor:
    return torch.from_numpy(_generator(seed).standard_normal(size, dtype=np.float32))
