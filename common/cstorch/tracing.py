"""`cstorch.trace`."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from modelzoo.common.cstorch.session import current_backend, required_backend
from modelzoo.errors import RunError


def trace(function: Callable[..., Any]) -> Callable[..., Any]:
    """Marks the step. A CPU or GPU runs its body at every call; CSX runs it once for each executor, and replays that."""

    if made := current_backend():
        made.traced_functions.append(function)

    @functools.wraps(function)
    def traced(*args: Any, **kwargs: Any) -> Any:
        backend = required_backend(f"The traced function {function.__name__}")
        if not backend.executors:
            raise RunError(f"{function.__name__} is traced, so it can be called only in the loop over a DataExecutor.")
        if not backend.is_csx or backend.is_tracing:
            return function(*args, **kwargs)

        from modelzoo.common.cstorch.replaying import step_for

        steps = backend.executors[-1].steps
        if function not in steps:
            steps[function] = step_for(function, backend, args, kwargs, sys._getframe(1))
        return steps[function](args, kwargs)

    return traced
