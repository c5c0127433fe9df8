"""A seeded shuffle that can be read at any position, in constant time and memory."""

import numpy as np

_ROUNDS = 8


def _mix(x: np.ndarray) -> np.ndarray:
    """The finaliser of SplitMix64."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def permute(positions: np.ndarray, size: int, *key: int) -> np.ndarray:
    """Where a permutation of range(size) sends each position. A Feistel network, repeated until it lands in range."""
    half = np.uint64(max(2, ((size - 1).bit_length() + 1) // 2))
    low = (np.uint64(1) << half) - np.uint64(1)
    round_keys = np.random.SeedSequence(key).generate_state(_ROUNDS, np.uint64)
    values = np.array(positions, np.uint64)
    pending = np.arange(len(values))
    while len(pending):
        left, right = values[pending] >> half, values[pending] & low
        for round_key in round_keys:
            left, right = right, left ^ (_mix(right + round_key) & low)
        values[pending] = (left << half) | right
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)
