"""The process's cores and memory. The settings are process-wide, so they are for entry points: never on import."""

import atexit
import ctypes
import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def is_only_rank() -> bool:
    return os.environ.get("WORLD_SIZE", "1") == "1"


def is_first_rank() -> bool:
    """By torchrun's variable, so also before the ranks have met. A single process is."""
    return os.environ.get("RANK", "0") == "0"


def _mallopt(setting: int, value: int) -> None:
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt and not any(name.startswith("MALLOC_") for name in os.environ):  # the user's own setting wins
        mallopt(setting, value)


def keep_freed_memory() -> None:
    """Stop glibc from handing large blocks back between steps, only to fault them in again page by page.

    Huge pages on top of this gain no speed, and take more memory.
    """
    _mallopt(_M_MMAP_THRESHOLD, 1 << 30)
    _mallopt(_M_TRIM_THRESHOLD, (1 << 31) - 1)


def spare_memory() -> None:
    """The opposite, for runs that trade speed for memory: passing copies of weights would riddle the heap with holes."""
    _mallopt(_M_MMAP_THRESHOLD, 1 << 20)


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """For imports and tracing, which make a million objects that all stay: Python would search them again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        # Freezing and thawing makes them all old at once, without the search that their number would now set off.
        gc.freeze()
        gc.unfreeze()
        if was_enabled:
            gc.enable()


def exit_quickly() -> None:
    """Spare Python its last search for garbage, which takes a third of a second once torch is loaded."""
    atexit.register(gc.freeze)


def return_freed_memory() -> None:
    """Have glibc hand back the free pages in the middle of its heap. This changes no setting."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)
