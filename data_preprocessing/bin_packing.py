"""Choosing which pieces share a row, so that little of it is padding."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import TypeVar

import numpy as np

WINDOW = 1 << 16  # pieces that are arranged together, which bounds the memory
CLOSE_ENOUGH = 1 / 1024  # the share of a row that may stay empty without a further search

Piece = TypeVar("Piece")


def pack(pieces: Iterable[Piece], length_of: Callable[[Piece], int], capacity: int) -> Iterator[list[Piece]]:
    """Rows that hold every piece once. Each length must be from 1 to `capacity`.

    The pieces are arranged a window at a time. The emptiest row of a window is not given out: its pieces join the next
    window, so that there is only one leftover row, at the very end.
    """
    upcoming = iter(pieces)
    leftover: list[Piece] = []
    while fresh := list(islice(upcoming, WINDOW)):
        window = leftover + fresh
        lengths = [length_of(piece) for piece in window]
        rows = _arrange(lengths, capacity)
        filled = [sum(lengths[index] for index in row) for row in rows]
        emptiest = min(reversed(range(len(rows))), key=filled.__getitem__)
        leftover = [window[index] for index in rows.pop(emptiest)]
        for row in rows:
            yield [window[index] for index in row]
    if leftover:
        yield leftover


def _arrange(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """The indices of each row's pieces, by the minimum-slack heuristic.

    A row takes the longest piece that is left, and then the set of others that fills it best. Best-fit decreasing, the
    usual choice, leaves several times the padding where a row holds only a few pieces of similar length.
    """
    waiting: dict[int, deque[int]] = defaultdict(deque)  # the indices of each length, longest first
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        waiting[lengths[index]].append(index)
    rows = []
    while waiting:
        pattern = _fullest_row(waiting, capacity)
        repeats = min(len(waiting[length]) // copies for length, copies in pattern.items())
        for _ in range(repeats):
            rows.append(sorted(waiting[length].popleft() for length in pattern.elements()))
        for length in pattern:
            if not waiting[length]:
                del waiting[length]
    return sorted(rows)  # by their first piece, or else a run would see the long documents first


def _fullest_row(waiting: dict[int, deque[int]], capacity: int) -> Counter[int]:
    """How many pieces of each length go with the longest one. This is subset sum, by dynamic programming.

    Long pieces are tried first, and the search ends once the row is full. That saves short ones for later gaps.
    """
    longest = next(iter(waiting))
    room = capacity - longest
    enough = max(0, room - int(capacity * CLOSE_ENOUGH))
    is_reached = np.zeros(room + 1, bool)  # for each total, whether some of the pieces so far add up to it
    is_reached[0] = True
    last_added = np.zeros(room + 1, np.int32)  # the length of the piece that first reached each total

    for length in (length for length in waiting if length <= room):
        if is_reached[enough:].any():
            break
        for _ in range(len(waiting[length]) - (length == longest)):
            totals = length + np.flatnonzero(is_reached[:-length] & ~is_reached[length:])
            if not len(totals):
                break
            is_reached[totals] = True
            last_added[totals] = length

    pattern = Counter([longest])
    total = int(np.flatnonzero(is_reached)[-1])
    while total:
        length = int(last_added[total])
        pattern[length] += 1
        total -= length
    return pattern
