"""Giving each kernel a rectangle of cores.

Kernels are stacked in columns, down one and up the next, so that each lies beside the one that feeds it.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Rectangle(NamedTuple):
    """The cores of the fabric that one kernel gets."""

    x: int
    y: int
    width: int
    height: int

    @property
    def cores(self) -> int:
        return self.width * self.height


def place(cores: Sequence[int], width: int, height: int) -> list[Rectangle] | None:
    """A rectangle of at least `cores[i]` for each kernel, or None if no layout was found. A compact one is preferred."""
    total = sum(cores)
    if total > width * height:
        return None
    for tall in (min(height, math.ceil(1.05 * math.sqrt(total * height / width))), height):
        for columns in (math.isqrt(len(cores)) or 1, 1, len(cores)):
            placed = _columns(cores, tall, total / columns)
            if placed[-1].x + placed[-1].width <= width:
                return placed
    return None


def _columns(cores: Sequence[int], height: int, column_cores: float) -> list[Rectangle]:
    placed: list[Rectangle] = []
    x, start, upward = 0, 0, False
    while start < len(cores):
        end, total = start, 0
        while end < len(cores) and total < column_cores and end - start < height:
            total += cores[end]
            end += 1
        stack = np.array(cores[start:end])
        width = math.ceil(total / height)
        while (heights := -(-stack // width)).sum() > height:
            width += 1 + width // 256
        y = 0
        for rows in heights.tolist():
            placed.append(Rectangle(x, height - y - rows if upward else y, width, rows))
            y += rows
        x, start, upward = x + width, end, not upward
    return placed


def balance(
    least: Sequence[int], most: Sequence[int], work: Sequence[float], width: int, height: int
) -> list[Rectangle] | None:
    """Each kernel gets its `least` cores, and beyond that, up to its `most`, cores in proportion to its work."""
    floor = np.array(least)
    ceiling, shares = np.maximum(most, floor), np.array(work) / max(*work, 1)

    def attempt(busiest: int) -> list[Rectangle] | None:
        return place(np.clip(np.ceil(shares * busiest), floor, ceiling).astype(int).tolist(), width, height)

    best, low, high = attempt(0), 0, width * height
    while best and low < high:
        middle = (low + high + 1) // 2
        if placed := attempt(middle):
            best, low = placed, middle
        else:
            high = middle - 1
    return best


def replicas(placed: list[Rectangle], width: int, height: int, most: int) -> list[tuple[int, int]]:
    """The offsets of as many copies of the layout as fit, up to `most`."""
    wide, tall = max(part.x + part.width for part in placed), max(part.y + part.height for part in placed)
    across = width // wide
    return [(index % across * wide, index // across * tall) for index in range(min(most, across * (height // tall)))]
