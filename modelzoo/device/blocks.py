"""A model's repeated blocks, which FSDP shards and `torch.compile` compiles one at a time."""

from collections import Counter
from collections.abc import Iterator

from torch import nn


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """The members of the model's outermost lists, but for those that share a weight with anything outside them."""
    return list(_blocks(model, _uses(model)))


def _uses(module: nn.Module) -> Counter[nn.Parameter]:
    return Counter(weight for _, weight in module.named_parameters(remove_duplicate=False))


def _blocks(module: nn.Module, uses: Counter[nn.Parameter]) -> Iterator[nn.Module]:
    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    for child in module.children():
        own = _uses(child)
        is_member = is_list and not isinstance(child, nn.ModuleList | nn.ModuleDict)
        if is_member and own and all(uses[weight] == times for weight, times in own.items()):
            yield child
        else:
            yield from _blocks(child, uses)
