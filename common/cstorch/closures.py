"""Closures: the calls by which values leave a step. They are queued, and run when the step is over."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from modelzoo.common.cstorch import results
from modelzoo.common.cstorch.session import Backend, current_backend
from modelzoo.device import on_host
from modelzoo.device.emulator.findings import Finding
from modelzoo.device.torch_internals import tree_leaves, tree_map_only


def step_closure(function: Callable[..., Any]) -> Callable[..., None]:
    """A call returns nothing. The function runs before the loop gets its next batch, on CPU copies of the tensors."""
    return _closure(function, is_for_checkpoints=False)


def checkpoint_closure(function: Callable[..., Any]) -> Callable[..., None]:
    """The same, but only in an executor's checkpoint steps, and before its first step."""
    return _closure(function, is_for_checkpoints=True)


def _closure(function: Callable[..., Any], is_for_checkpoints: bool) -> Callable[..., None]:
    def enqueue(backend: Backend, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        executor = backend.executors[-1] if backend.executors else None
        if executor and not (executor.is_checkpoint_step if is_for_checkpoints else executor.is_activation_step):
            return
        if is_for_checkpoints and backend.wafer:
            backend.wafer.sync()
        args, kwargs = tree_map_only(Tensor, _copy, (args, kwargs))
        backend.closures.append(functools.partial(function, *args, **kwargs))

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> None:
        backend = current_backend()
        if backend is None:
            function(*args, **kwargs)
            return
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if backend.wafer and backend.executors:
            backend.executors[-1].has_fetched |= bool(tensors) or is_for_checkpoints
            if not is_for_checkpoints and any(isinstance(tensor, nn.Parameter) for tensor in tensors):
                message = "A weight is passed to a step closure, and the device gives weights only at a checkpoint."
                fix = "Use @cstorch.checkpoint_closure, or pass a value that the step computes from it."
                backend.wafer.report(Finding.at(results.callers_line(), "host-read", message, fix))
        if backend.is_tracing:
            on_host(lambda args, kwargs: enqueue(backend, args, kwargs), args, kwargs)
        else:
            enqueue(backend, args, kwargs)

    call.is_closure = True  # type: ignore[attr-defined]
    return call


def _copy(tensor: Tensor) -> Tensor:
    return results.on_host(tensor).detach().to("cpu", copy=True)


def run_closures(backend: Backend) -> None:
    """In the order of their calls. One that a closure calls joins the end."""
    while backend.closures:
        closure = backend.closures.pop(0)
        if backend.is_e2e_execution:
            closure()
