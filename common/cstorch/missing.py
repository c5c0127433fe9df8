"""The error for a name of the vendor's package that is not here."""

from collections.abc import Callable, Iterable
from typing import NoReturn

from modelzoo.errors import nearest


def explain_missing(module: str, names: Iterable[str]) -> Callable[[str], NoReturn]:
    """A module's `__getattr__`."""
    public = module.replace("modelzoo.common.cstorch", "cerebras.pytorch")

    def missing(name: str) -> NoReturn:
        match = nearest(name, names)
        hint = f"Did you mean '{match}'?" if match else "docs/cluster.md lists what is."
        raise AttributeError(f"{public}.{name} is not available in modelzoo. {hint}", name=name)

    return missing
