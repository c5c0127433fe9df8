"""Choosing which pieces share a row, so that little of it is padding."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import TypeVar

import numpy as np

from modelzoo.data_preprocessing.cutting_stock import plan_rows

WINDOW = 1 << 16  # pieces that are arranged together, which bounds the memory
CLOSE_ENOUGH = 1 / 1024  # the share of a row that may stay empty without a further search
SEARCHED_PIECES = 16
ACCEPTED_PADDING = 0.02  # above this share, the greedy rows are compared with planned ones
PLANNED_SIZES = 256

Piece = TypeVar("Piece")
Waiting = dict[int, deque[int]]  # for each length, the indices of the pieces that have no row yet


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
    """The indices of each row's pieces.

    The greedy rows are nearly full unless each holds only a few pieces. Then it matters which rows get the short ones,
    and a plan for the whole window is worth its time: chats of about 77 tokens in rows of 256 go from 5.4% padding to 2.4%.
    """
    rows = _greedy_rows(range(len(lengths)), lengths, capacity)
    if sum(lengths) < (1 - ACCEPTED_PADDING) * capacity * (len(rows) - 1):
        rows = min(rows, _planned_rows(lengths, capacity), key=len)
    return sorted(map(sorted, rows))  # by their first piece, or else a run would see the long documents first


def _greedy_rows(indices: Iterable[int], lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """The minimum-slack heuristic: a row takes the longest piece that is left, and the others that fill it best."""
    waiting: Waiting = defaultdict(deque)
    for index in sorted(indices, key=lambda index: -lengths[index]):
        waiting[lengths[index]].append(index)
    rows = []
    while waiting:
        pattern = _fullest_row(waiting, capacity)
        rows += _take_rows(waiting, pattern, len(lengths))
    return rows


def _planned_rows(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """Rows from a linear program, for which lengths are rounded up to a few sizes. What it leaves is placed greedily."""
    unit = -(-capacity // PLANNED_SIZES)
    room = capacity // unit
    waiting: Waiting = defaultdict(deque)
    for index, length in enumerate(lengths):
        waiting[min(-(-length // unit), room)].append(index)  # a piece of the greatest size has a row to itself
    rows = []
    for pattern, most in plan_rows({size: len(indices) for size, indices in waiting.items()}, room):
        rows += _take_rows(waiting, pattern, most)
    return rows + _greedy_rows(chain(*waiting.values()), lengths, capacity)


def _take_rows(waiting: Waiting, pattern: Counter[int], most: int) -> list[list[int]]:
    """Remove from `waiting` as many rows of this pattern as it has pieces for, up to `most`."""
    repeats = min(most, *(len(waiting[length]) // copies for length, copies in pattern.items()))
    rows = [[waiting[length].popleft() for length in pattern.elements()] for _ in range(repeats)]
    for length in pattern:
        if not waiting[length]:
            del waiting[length]
    return rows


def _fullest_row(waiting: Waiting, capacity: int) -> Counter[int]:
    """How many pieces of each length fill a row best. This is subset sum, by dynamic programming.

    `waiting` has the longest first. The search ends once the row is full. That saves short pieces for later gaps.
    """
    pattern = _start_of_row(waiting, capacity)
    room = capacity - sum(pattern.elements())
    enough = max(0, room - int(capacity * CLOSE_ENOUGH))
    is_reached = np.zeros(room + 1, bool)  # for each total, whether some of the pieces so far add up to it
    is_reached[0] = True
    last_added = np.zeros(room + 1, np.int32)  # the length of the piece that first reached each total

    for length in (length for length in waiting if length <= room):
        if is_reached[enough:].any():
            break
        for _ in range(len(waiting[length]) - pattern[length]):
            totals = length + np.flatnonzero(is_reached[:-length] & ~is_reached[length:])
            if not len(totals):
                break
            is_reached[totals] = True
            last_added[totals] = length

    total = int(np.flatnonzero(is_reached)[-1])
    while total:
        length = int(last_added[total])
        pattern[length] += 1
        total -= length
    return pattern


def _start_of_row(waiting: Waiting, capacity: int) -> Counter[int]:
    """The longest piece and, in a row of very many, the next longest too. Only the last few need a search."""
    pattern: Counter[int] = Counter()
    room = capacity
    for length in (length for length, indices in waiting.items() for _ in indices):
        if pattern and room < SEARCHED_PIECES * length:
            break
        pattern[length] += 1
        room -= length
    return pattern
