"""What a model may do in one process, and FSDP would get wrong in silence."""

import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from modelzoo.device.ranks import Ranks
from modelzoo.device.torch_internals import gradient_hooks, has_post_accumulate_hooks, write_count
from modelzoo.errors import InputError, RunError

USE_DDP = "or set distributed_strategy to ddp."


def check_shardable(model: nn.Module) -> None:
    for name, weight in model.named_parameters():
        if not weight.dim():
            raise InputError(f"FSDP cannot shard {name}, which has no axis. Give it the shape [1], or use ddp.")
        if gradient_hooks(weight) or has_post_accumulate_hooks(weight):
            raise InputError(
                f"{name} has a gradient hook, which FSDP would never call. Edit the gradients in a callback's "
                f"on_before_update, {USE_DDP}"
            )


class ForwardGuard:
    """Watches the modules that FSDP gathers weights for.

    The ranks gather in the order of their calls, so they must call the same ones. And a module gets a passing copy of its
    weights, so what its `forward` writes into them is lost.
    """

    def __init__(self, root: nn.Module, gathering: Sequence[nn.Module]) -> None:
        self._paths = {module: path for path, module in root.named_modules()}
        self._called: list[str] = []
        self._writes: dict[nn.Module, list[int]] = {}
        self._places = {module: _weight_places(module, set(gathering)) for module in gathering}
        for module in gathering:  # inside FSDP's own hooks, and outside torch.compile's graphs
            module.register_forward_pre_hook(torch.compiler.disable(self._enter))
            module.register_forward_hook(torch.compiler.disable(self._leave), prepend=True)

    def _write_counts(self, module: nn.Module) -> list[int]:
        return [write_count(getattr(owner, name)) for owner, name in self._places[module]]

    def _enter(self, module: nn.Module, inputs: Any) -> None:
        self._called.append(self._paths[module])
        self._writes[module] = self._write_counts(module)

    def _leave(self, module: nn.Module, inputs: Any, output: Any) -> None:
        counts = zip(self._places[module], self._writes[module], self._write_counts(module), strict=True)
        for (owner, name), before, after in counts:
            if before != after:
                path = f"{self._paths[owner]}.{name}".removeprefix("model.")
                raise RunError(
                    f"The forward pass changes {path} in place, and under FSDP that is a passing copy. Change it in a "
                    f"callback's on_step_end, {USE_DDP}"
                )

    def begin(self) -> None:
        self._called.clear()

    def check_ranks_agree(self, ranks: Ranks) -> None:
        """After a forward pass, and before anything is made of it."""
        if len(ranks.rows(torch.tensor(zlib.crc32(" ".join(self._called).encode()))).unique()) > 1:
            raise RunError(
                "The ranks called different blocks of the model, so FSDP mixed their weights up. Call every block on "
                f"every rank, also one that has no rows there, {USE_DDP}"
            )


def _weight_places(module: nn.Module, gathering: set[nn.Module]) -> list[tuple[nn.Module, str]]:
    """Where its weights are, apart from those that a module inside it gathers for itself."""
    places = [(module, name) for name, _ in module.named_parameters(recurse=False)]
    for child in module.children():
        if child not in gathering:
            places += _weight_places(child, gathering)
    return places
