"""Sorting a model's parameters into optimizer groups, and building the optimizer on them."""

import copy
import inspect
import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from modelzoo.common.pytorch.heads import VocabularyHead
from modelzoo.common.pytorch.lora import is_adapter_weight
from modelzoo.common.pytorch.optim.from_params import OPTIMIZERS, Recipe
from modelzoo.common.pytorch.optim.lr_scheduler import LRScheduler, ScalePerParamLR
from modelzoo.console import log
from modelzoo.device.blocks import blocks_of
from modelzoo.device.optimizing import make_optimizer
from modelzoo.device.torch_internals import NormBase
from modelzoo.errors import InputError

_NORMS = (nn.LayerNorm, nn.RMSNorm, nn.GroupNorm, NormBase)

Group = dict[str, Any]  # one of torch's parameter groups


class RateGroups(NamedTuple):
    """A model's names for sets of its parameters, and its own factors on their learning rate, as muP has."""

    globs: Mapping[str, list[str]] = {}
    factors: Mapping[str, float] = {}


def undecayed_weights(model: nn.Module) -> set[nn.Parameter]:
    """Biases, and the weights of norms."""
    norms = [module for module in model.modules() if isinstance(module, _NORMS)]
    biases = {weight for name, weight in model.named_parameters() if "bias" in name}
    return biases | {weight for norm in norms for weight in norm.parameters()}


_OUTPUT_NAME = re.compile(r"(head|classifier|(^|\.)output(_layer)?)$")


def table_weights(model: nn.Module) -> set[nn.Parameter]:
    """Embeddings and output layers, whose rows are tokens or classes, so that Muon leaves them to AdamW.

    An output layer is a `VocabularyHead`, or a linear layer in no block that is named as one. If there is neither, it is the
    last module with weights, if that is linear and in no block.
    """
    tables: list[nn.Module] = [
        module for module in model.modules() if isinstance(module, nn.Embedding | VocabularyHead)
    ]
    blocks = blocks_of(model)
    in_blocks = {module for block in blocks for module in block.modules()}
    tables += [
        module
        for path, module in model.named_modules()
        if isinstance(module, nn.Linear) and module not in in_blocks and _OUTPUT_NAME.search(path)
    ]
    has_output = not all(isinstance(table, nn.Embedding) for table in tables)
    last = [module for module in model.modules() if list(module.parameters(recurse=False))][-1]
    if not has_output and isinstance(last, nn.Linear) and (last in blocks or last not in in_blocks):
        tables.append(last)
    return {weight for table in tables for weight in table.parameters(recurse=False)}


def parameter_groups(model: nn.Module, recipe: Recipe, rate_groups: RateGroups) -> list[Group]:
    """The trainable parameters, grouped by weight decay, factor on the rate, and tags."""
    weights = dict(model.named_parameters())
    if not any(weight.requires_grad for weight in weights.values()):
        raise InputError("The model has no trainable parameters. Hold layers in attributes or an nn.ModuleList.")
    without_decay = undecayed_weights(model)
    tables = table_weights(model) if recipe.name == "Muon" else set()

    def members(key: str, globs: str | list[str]) -> set[str]:
        patterns = [globs] if isinstance(globs, str) else globs
        if found := {name for name in weights if any(fnmatchcase(name, pattern) for pattern in patterns)}:
            return found
        known = f" The model's groups are {', '.join(rate_groups.globs)}." if rate_groups.globs else ""
        raise InputError(f"optimizer.{key}: {globs!r} matches no parameter; one is named {next(iter(weights))}.{known}")

    factors = dict.fromkeys(weights, 1.0)
    for group, factor in [*rate_groups.factors.items(), *recipe.config.adjust_learning_rate.items()]:
        factors |= dict.fromkeys(members("adjust_learning_rate", rate_groups.globs.get(group, group)), factor)
    tagged = [(entry.tag, members("params", entry.params)) for entry in recipe.config.params]
    if adapters := [name for name in weights if is_adapter_weight(name)]:
        named = [(group, rate_groups.globs.get(group, group)) for group in recipe.config.adjust_learning_rate]
        for label, globs in (*named, *((entry.tag, entry.params) for entry in recipe.config.params)):
            if not any(weights[name].requires_grad for name in members("params", globs)):
                log.warning("The optimizer's group %s has only frozen weights. An adapter's is %s.", label, adapters[0])

    groups: dict[tuple[bool, float, tuple[str, ...], bool], Group] = {}
    for name, weight in weights.items():
        if not weight.requires_grad:
            continue
        undecayed = weight in without_decay
        tags = tuple(sorted({tag for tag, names in tagged if name in names}))
        factor = factors[name] * recipe.config.learning_rate_scale
        settings = {"params": [], "adjust_learning_rate": factor, "tags": tags}
        if undecayed and "weight_decay" in recipe.arguments:
            settings["weight_decay"] = 0.0
        if weight in tables:
            settings["is_table"] = True
        groups.setdefault((undecayed, factors[name], tags, weight in tables), settings)["params"].append(weight)
    return [groups[key] for key in sorted(groups, key=lambda key: key[0])]


def build_optimizer(
    model: nn.Module, recipe: Recipe, rate_groups: RateGroups | None = None
) -> tuple[Optimizer, list[LRScheduler]]:
    """The optimizer that the params name, and their schedules bound to it."""
    groups = parameter_groups(model, recipe, rate_groups or RateGroups())
    fused = {"fused": True} if _can_fuse(model, recipe) else {}
    rate = recipe.schedules[0].lr_at(0) or 0.1  # some optimizers refuse 0; the schedule replaces it anyway
    optimizer = make_optimizer(OPTIMIZERS[recipe.name], groups, lr=rate, **recipe.arguments, **fused)
    start_momentum(optimizer)
    schedules = copy.deepcopy(recipe.schedules)
    return optimizer, [ScalePerParamLR(optimizer, one, param_group_tags=one.param_group_tags) for one in schedules]


def start_momentum(optimizer: Optimizer) -> None:
    """Fused SGD needs all weights to get their first gradients together. Without dampening, zeros are the same start."""
    for group in optimizer.param_groups:
        if group.get("fused") and group.get("momentum") and not group.get("dampening"):
            for weight in group["params"]:
                if "momentum_buffer" not in optimizer.state[weight]:
                    optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)


def _can_fuse(model: nn.Module, recipe: Recipe) -> bool:
    owners = OPTIMIZERS[recipe.name].__mro__[:2]
    has_kernel = any("fused" in inspect.signature(owner.__init__).parameters for owner in owners)
    sparse = any(getattr(module, "sparse", False) is True for module in model.modules())
    floats = all(weight.is_floating_point() for weight in model.parameters() if weight.requires_grad)
    if not has_kernel or sparse or not floats:
        return False
    sharded = any(type(weight) is not nn.Parameter for weight in model.parameters())
    return recipe.name.startswith("Adam") if sharded else not recipe.arguments.get("dampening")  # torch's limits
