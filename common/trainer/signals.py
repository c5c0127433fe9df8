"""Requests to stop. Training notes them, so that the step can finish and be saved. Other work has nothing to save."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from modelzoo.device.ranks import Ranks

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)  # the last is what a Slurm job is warned with

_received: ContextVar[list[int] | None] = ContextVar("stop signals", default=None)


class Stopped(KeyboardInterrupt):
    """A stop signal has ended work that had nothing to save. Like Ctrl-C, it passes `except Exception`."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.number = number


@contextmanager
def stop_requests(*, at_once: bool = False) -> Iterator[list[int]]:
    """Yield a list that gains each stop signal, and that nested blocks share. A second Ctrl-C interrupts at once.

    With `at_once` the first signal raises `Stopped`. That is for a single process: ranks must stop at the same point.
    """
    received = requests_so_far()

    def note(number: int, frame: Any) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)
        if at_once and len(received) == 1:
            raise Stopped(number)

    wanted = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, note) for number in wanted}
    token = _received.set(received)
    try:
        yield received
    finally:
        _received.reset(token)
        for number, handler in previous.items():
            signal.signal(number, handler)


def requests_so_far() -> list[int]:
    """The list of the enclosing `stop_requests`, or else a new one."""
    received = _received.get()
    return [] if received is None else received


def stop_if_asked(ranks: Ranks) -> None:
    """Raise `Stopped` on every rank if any has had a signal."""
    if number := ranks.max(next(iter(requests_so_far()), 0)):
        raise Stopped(number)
