"""Span corruption: 15% of the tokens, in spans of 3 on average, are replaced by sentinels and become the target."""

from collections.abc import Sequence

import numpy as np

NOISE, MEAN_SPAN = 0.15, 3


def noise_of(length: int) -> tuple[int, int]:
    """How many tokens are masked, and in how many spans."""
    masked = min(max(1, round(length * NOISE)), length - 1)
    return masked, max(1, round(masked / MEAN_SPAN))


def raw_length(source_length: int) -> int:
    """The shortest text that fills the source row, but for one place, once it is corrupted."""
    length = source_length
    while length - noise_of(length)[0] + noise_of(length)[1] + 1 < source_length:
        length += 1
    return length


def corrupt(tokens: np.ndarray, sentinels: Sequence[int], random: np.random.Generator) -> tuple[list[int], list[int]]:
    """Kept and masked spans alternate. Each side gets a sentinel where the other has a span."""
    masked, spans = noise_of(len(tokens))

    def lengths(total: int) -> np.ndarray:
        return np.diff([0, *np.sort(random.choice(total - 1, spans - 1, replace=False) + 1), total])

    pieces = np.split(tokens, np.cumsum(np.stack([lengths(len(tokens) - masked), lengths(masked)], 1))[:-1])
    source: list[int] = []
    target: list[int] = []
    for sentinel, kept, hidden in zip(sentinels, pieces[::2], pieces[1::2], strict=False):
        source += [*kept.tolist(), sentinel]
        target += [sentinel, *hidden.tolist()]
    return source, target
