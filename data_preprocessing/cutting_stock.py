"""The fewest rows that hold given numbers of pieces, by Gilmore and Gomory's column generation."""

from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np

PIVOTS_PER_SIZE = 20  # bounds the time; every step leaves a valid plan
_TOLERANCE = 1e-9


def plan_rows(demand: Mapping[int, int], capacity: int) -> Iterator[tuple[Counter[int], int]]:
    """Patterns, each the number of pieces of every size in a row, and how many rows to make of each.

    This is the simplex method on the linear program in which a pattern may be used a fraction of a time. The uses are
    then rounded down, so up to a row of each pattern is left for the caller to place. No sum goes through BLAS, whose
    rounding varies between machines.
    """
    sizes = np.array(sorted(demand))
    copies = capacity // sizes
    patterns = np.diag(copies)  # the basis, a pattern to a column; at first each has only one size
    inverse = np.diag(1 / copies)
    uses = np.array([demand[size] for size in sizes.tolist()]) / copies

    for _ in range(PIVOTS_PER_SIZE * len(sizes)):
        prices = inverse.sum(0)  # what one more piece of each size would cost, in rows
        entering = _dearest_pattern(sizes, prices, capacity)
        if (prices * entering).sum() <= 1 + _TOLERANCE:
            break
        direction = (inverse * entering).sum(1)
        shrinking = np.flatnonzero(direction > _TOLERANCE)
        leaving = shrinking[np.argmin(uses[shrinking] / direction[shrinking])]

        step, pivot_row = uses[leaving] / direction[leaving], inverse[leaving] / direction[leaving]
        uses -= step * direction
        inverse -= np.outer(direction, pivot_row)
        uses[leaving], inverse[leaving], patterns[:, leaving] = step, pivot_row, entering

    for pattern, rows in zip(patterns.T, uses, strict=True):
        yield Counter(np.repeat(sizes, pattern).tolist()), int(rows + _TOLERANCE)


def _dearest_pattern(sizes: np.ndarray, prices: np.ndarray, capacity: int) -> np.ndarray:
    """The copies of each size that fit a row and are worth most: the unbounded knapsack. `sizes` are in rising order."""
    worth = np.zeros(capacity + 1)  # the most that each amount of room can hold
    last_added = np.full(capacity + 1, -1)
    for room in range(sizes[0], capacity + 1):
        fitting = np.searchsorted(sizes, room, "right")
        options = worth[room - sizes[:fitting]] + prices[:fitting]
        if options[best := options.argmax()] > 0:
            worth[room], last_added[room] = options[best], best

    pattern, room = np.zeros_like(sizes), capacity
    while (index := last_added[room]) >= 0:
        pattern[index] += 1
        room -= sizes[index]
    return pattern
