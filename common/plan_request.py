"""The question of `modelzoo plan`.

The command runs the user's own script. Where that would start to train, it finds the request here, and plans instead.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import NamedTuple


class PlanRequest(NamedTuple):
    """The command's flags. Whatever is left out is as the params have it."""

    model_dir: str | None = None
    tokens: int | None = None
    samples: int | None = None
    systems: Sequence[str] = ()
    num_csx: Sequence[int] = ()
    batch_sizes: Sequence[int] = ()
    sparsities: Sequence[float] = ()
    checkpoint_seconds: float | None = None
    when_done: Callable[[], None] = lambda: None  # the command ends the user's script here


requested: ContextVar[PlanRequest | None] = ContextVar("plan", default=None)
