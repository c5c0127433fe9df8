"""`cstorch.compile`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from modelzoo.common.cstorch import session
from modelzoo.errors import InputError


def compile(model: nn.Module, backend: session.Backend | str | None = None) -> Callable[..., Any]:
    """Give the model to the backend. The result calls it, and has its public methods and `device`."""
    if not isinstance(model, nn.Module):
        raise InputError(f"cstorch.compile takes a torch.nn.Module, not {type(model).__name__}.")
    if isinstance(backend, str) or not session.current_backend():
        session.backend(backend if isinstance(backend, str) else "CPU")
    own = session.backend()
    model.to(own.torch_device)
    if not isinstance(inspect.getattr_static(model, "device", None), property):
        model.device = own.torch_device  # type: ignore[assignment]
    if model not in own.models:
        own.models.append(model)

    @functools.wraps(model.forward)
    def compiled(*args: Any, **kwargs: Any) -> Any:
        return model(*args, **kwargs)

    for name in dir(type(model)):
        if not name.startswith("_") and inspect.isfunction(inspect.getattr_static(type(model), name)):
            setattr(compiled, name, getattr(model, name))
    compiled.device = own.torch_device  # type: ignore[attr-defined]
    return compiled
