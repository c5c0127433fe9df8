"""Noticing a user's code that computes with an adapted layer's weight, in place of calling the layer."""

import inspect
import re
from collections.abc import Iterable, Iterator
from functools import cache

from torch import nn

from modelzoo.common.pytorch.lora.sites import Site


def direct_reads(model: nn.Module, sites: Iterable[Site]) -> Iterator[tuple[str, str]]:
    """Each weight that a method of a module above it names, with that method. It goes by the source, so it can miss some."""
    for site in sites:
        parts = site.weight_name.split(".")
        read = re.compile(rf"\.{re.escape('.'.join(parts[-2:]))}\b(?!\.(device|dtype|shape|size)\b)")
        for depth in range(len(parts) - 1):
            kind: type = type(model.get_submodule(".".join(parts[:depth])))
            methods = _own_methods(kind)
            yield from ((site.weight_name, method) for method, source in methods.items() if read.search(source))


@cache
def _own_methods(kind: type) -> dict[str, str]:
    """The source of the user's methods, but for those that only set the weights up."""
    sources = {}
    for name, method in inspect.getmembers_static(kind, inspect.isfunction):
        if str(method.__module__).startswith(("torch.", "modelzoo.")) or re.search("init|reset|tie", name):
            continue
        try:
            sources[method.__qualname__] = inspect.getsource(method)
        except OSError:  # typed at a prompt
            continue
    return sources
