"""Sorting a model's parameters into optimizer groups, and building the optimizer on them."""

import copy
import inspect
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from modelzoo.common.pytorch.optim.from_params import OPTIMIZERS, Recipe
from modelzoo.common.pytorch.optim.lr_scheduler import LRScheduler, ScalePerParamLR
from modelzoo.device.optimizing import make_optimizer
from modelzoo.errors import InputError

_NORMS = (nn.LayerNorm, nn.RMSNorm, nn.GroupNorm, nn.modules.batchnorm._NormBase)


def _matching(names: Iterable[str], globs: str | Iterable[str]) -> set[str]:
    patterns = [globs] if isinstance(globs, str) else list(globs)
    return {name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)}


def parameter_groups(model: nn.Module, recipe: Recipe) -> list[dict[str, Any]]:
    """Biases and norms are not decayed.

    A model may name groups in `lr_groups` (name to globs), and set factors for them in `lr_factors`, as muP does.
    """
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    if not weights:
        raise InputError("The model has no trainable parameters. Hold layers in attributes or an nn.ModuleList.")
    in_norms = {
        id(weight) for module in model.modules() if isinstance(module, _NORMS) for weight in module.parameters()
    }
    named_groups: dict[str, list[str]] = getattr(model, "lr_groups", {})

    def members(key: str, globs: str | list[str]) -> set[str]:
        if found := _matching(weights, globs):
            return found
        groups = f" The model's groups are {', '.join(named_groups)}." if named_groups else ""
        raise InputError(
            f"optimizer.{key}: {globs!r} matches no parameter; one is named {next(iter(weights))}.{groups}"
        )

    factors = dict.fromkeys(weights, 1.0)
    for group, factor in [*getattr(model, "lr_factors", {}).items(), *recipe.config.adjust_learning_rate.items()]:
        factors |= dict.fromkeys(members("adjust_learning_rate", named_groups.get(group, group)), factor)
    tagged = [(entry.tag, members("params", entry.params)) for entry in recipe.config.params]

    groups: dict[tuple[bool, float, tuple[str, ...]], dict[str, Any]] = {}
    for name, weight in weights.items():
        exempt = "bias" in name or id(weight) in in_norms
        tags = tuple(sorted({tag for tag, names in tagged if name in names}))
        settings = {"params": [], "adjust_learning_rate": factors[name], "tags": tags}
        if exempt and "weight_decay" in recipe.arguments:
            settings["weight_decay"] = 0.0
        groups.setdefault((exempt, factors[name], tags), settings)["params"].append(weight)
    return [groups[key] for key in sorted(groups, key=lambda key: key[0])]


def build_optimizer(model: nn.Module, recipe: Recipe) -> tuple[Optimizer, list[LRScheduler]]:
    kind, groups = OPTIMIZERS[recipe.name], parameter_groups(model, recipe)
    takes = {name for owner in kind.__mro__[:2] for name in inspect.signature(owner.__init__).parameters}
    sparse = any(getattr(module, "sparse", False) is True for module in model.modules())
    dense_floats = not sparse and all(weight.is_floating_point() for group in groups for weight in group["params"])
    sharded = any(type(weight) is not nn.Parameter for weight in model.parameters())  # torch fuses only Adam for these
    fits = recipe.name.startswith("Adam") if sharded else not recipe.arguments.get("dampening")
    fused = {"fused": True} if "fused" in takes and dense_floats and fits else {}
    optimizer = make_optimizer(kind, groups, lr=recipe.schedules[0].lr_at(0) or 0.1, **recipe.arguments, **fused)
    # Fused SGD needs all weights to get their first gradients together. Without dampening, zeros are the same start.
    for weight in (weight for group in groups for weight in group["params"] if fused and group.get("momentum")):
        optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
    schedules = copy.deepcopy(recipe.schedules)
    return optimizer, [ScalePerParamLR(optimizer, one, param_group_tags=one.param_group_tags) for one in schedules]
