"""Putting off the import of Dynamo, torch's compiler, for a command that only compiles.

Fake tensors import it to read three settings and to tell it to leave them alone. That takes as long as importing torch
does. So a stand-in answers those requests, and at any other it imports the real package and steps aside. A release
of torch that asks for more therefore only makes compiling slower.
"""

import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch

from modelzoo.device.torch_internals import DYNAMO, DYNAMO_SETTINGS

_CONFIG = f"{DYNAMO}.config"
_ATTRIBUTE = DYNAMO.removeprefix("torch.")


class _StandIn(ModuleType):
    def __init__(self, name: str, answers: dict[str, Any]) -> None:
        super().__init__(name)
        vars(self).update(answers, __spec__=ModuleSpec(name, loader=None))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name not in ("__path__", "__all__"):  # `inspect` asks every module for its file
            raise AttributeError(name)
        return getattr(self._real(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._real(), name, value)

    def _real(self) -> ModuleType:
        _step_aside()
        return importlib.import_module(self.__name__)


def _step_aside() -> None:
    if isinstance(sys.modules.get(DYNAMO), _StandIn):
        del sys.modules[DYNAMO], sys.modules[_CONFIG], vars(torch)[_ATTRIBUTE]


def _disable(function: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Dynamo's `disable`. While the package is not imported, there is nothing to keep from a function."""

    @cache
    def disabled() -> Callable[..., Any]:
        _step_aside()
        return importlib.import_module(DYNAMO).disable(function, *args, **kwargs)

    if kwargs.get("wrapping", True):  # only torch's own decorator passes False
        return disabled()

    def call(*call_args: Any, **call_kwargs: Any) -> Any:
        is_imported = type(sys.modules.get(DYNAMO)) is ModuleType
        return (disabled() if is_imported else function)(*call_args, **call_kwargs)

    return call


@contextmanager
def lazy_dynamo() -> Iterator[None]:
    if DYNAMO not in sys.modules:
        config = sys.modules[_CONFIG] = _StandIn(_CONFIG, DYNAMO_SETTINGS)
        vars(torch)[_ATTRIBUTE] = sys.modules[DYNAMO] = _StandIn(DYNAMO, {"config": config, "disable": _disable})
    try:
        yield
    finally:
        _step_aside()
