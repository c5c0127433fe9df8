"""Seeing one of this package's objects as the plain class that it extends."""

from typing import Any


def plain_twin(one: Any, plain: type) -> Any:
    """An instance of `plain` that shares all the attributes of `one`. The device, and a server, know only that class."""
    twin: Any = object.__new__(plain)
    twin.__dict__ = one.__dict__
    return twin
