"""Steps, and the one way for values to leave one: a call that the host makes when they are ready."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from modelzoo.device.torch_internals import tree_map_only, write_count

Step = Callable[..., Any]  # step(model, *inputs): takes and returns tensors, or nests of them
Inputs = tuple[Any, ...]  # the batch first


class HostCall(NamedTuple):
    """A call of `on_host` that waits for the graph to have run."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


_deferred: ContextVar[list[HostCall] | None] = ContextVar("deferred", default=None)


def on_host(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Call `function` with the real values of the tensors in `args` and `kwargs`, once per step.

    The CPU and GPU call it at once; the emulator calls it after the graph has run. Inside it, reading or printing
    a tensor is allowed on every device.
    """
    if torch.compiler.is_compiling():  # or each change in the function's Python state would compile the model again
        return torch.compiler.disable(on_host)(function, *args, **kwargs)
    calls = _deferred.get()
    args, kwargs = tree_map_only(Tensor, Tensor.detach, (args, kwargs))
    if calls is None:
        function(*args, **kwargs)
    else:
        # A copy, since the rest of the step may write to the original.
        calls.append(HostCall(function, *tree_map_only(Tensor, Tensor.clone, (args, kwargs))))


def with_original(tensor: Tensor, original: Tensor) -> Tensor:
    """Note which tensor of the host's a GPU's was copied from, for `readable_copy`."""
    vars(tensor)["original_on_host"] = original, write_count(tensor)
    return tensor


def readable_copy(tensor: Tensor) -> Tensor | None:
    """A batch's tensor where the host can read it without waiting. None while a step is captured or compiled."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or type(tensor) is not Tensor:
        return None
    if tensor.is_cpu:
        return tensor
    original, writes = vars(tensor).get("original_on_host", (None, None))
    return original if original is not None and writes == write_count(tensor) else None


@contextmanager
def deferred_host_calls() -> Iterator[list[HostCall]]:
    calls: list[HostCall] = []
    token = _deferred.set(calls)
    try:
        yield calls
    finally:
        _deferred.reset(token)


def discarding_host_calls(discard: bool) -> AbstractContextManager[Any]:
    """For a step that runs only to keep in time with other ranks: its metrics and summaries must not count."""
    return deferred_host_calls() if discard else nullcontext()
