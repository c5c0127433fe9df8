"""Turning a built model into one that is fine-tuned with LoRA."""

from collections.abc import Sequence

import torch
from torch import nn

from modelzoo.common.params.lora import LoraConfig
from modelzoo.common.pytorch.layers import MultiheadAttention
from modelzoo.common.pytorch.lora.adapters import Adapter, adapters_of, attach
from modelzoo.common.pytorch.lora.bypass import direct_reads
from modelzoo.common.pytorch.lora.selection import Selector, VendorClasses, has_name
from modelzoo.common.pytorch.lora.sites import Site
from modelzoo.console import log
from modelzoo.errors import InputError, count, suggest

_KEY = "model.lora_params"


def add_lora(model: nn.Module, configs: Sequence[LoraConfig], vendor_classes: VendorClasses = {}) -> None:
    """Freeze every weight but those of `modules_to_save`, and give the selected layers adapters. It works in place."""
    if not configs:
        return
    whole = _trained_whole(model, [name for config in configs for name in config.modules_to_save])
    chosen = _choose(Selector(model, vendor_classes), configs)
    for weight in model.parameters():
        if weight.requires_grad != (weight in whole):
            weight.requires_grad = weight in whole
    chosen = [(site, config) for site, config in chosen if site.owner.get_parameter(site.attribute) not in whole]
    _replace_torch_attention(model, {site.owner for site, _ in chosen})
    present = _present_adapters(model, chosen)
    for site, config in chosen:
        if adapter := present.get(site.path):
            adapter.a.requires_grad = adapter.b.requires_grad = True
            adapter.update.dropout.p = config.dropout
        else:
            attach(site, config)
    for name, method in dict(direct_reads(model, (site for site, _ in chosen))).items():
        log.warning(
            "%s reads %s itself. The adapter acts only where the layer is called, so a merged model would compute "
            "something else. Call the layer, or leave it out of target_modules.",
            method,
            name,
        )


def _present_adapters(model: nn.Module, chosen: Sequence[tuple[Site, LoraConfig]]) -> dict[str, Adapter]:
    """Those that the model has from an earlier run or from `load`, by path. They are kept, and must be what is asked for."""
    present = {adapter.site.path: adapter for adapter in adapters_of(model)}
    wanted = {site.path: (config.r, config.alpha) for site, config in chosen}
    for path, adapter in present.items():
        if wanted.get(path) != (adapter.update.rank, adapter.update.alpha):
            raise InputError(
                f"The model already has an adapter on {path}, with r {adapter.update.rank} and alpha "
                f"{adapter.update.alpha:g}, and {_KEY} asks for something else. Give the same keys, or a new model."
            )
    return present


def _choose(selector: Selector, configs: Sequence[LoraConfig]) -> list[tuple[Site, LoraConfig]]:
    """The sites in the model's order, each with the first mapping that selects it."""
    first: dict[str, LoraConfig] = {}
    idle: list[str] = []
    for config in configs:
        sites = selector.select(config)
        idle += selector.unknown(config) if sites else config.target_modules or []
        first = dict.fromkeys((site.path for site in sites), config) | first
    if not first:
        raise InputError(f"{_KEY}.target_modules selects no layer with [{', '.join(idle)}]. {selector.advice(idle)}")
    if idle:
        log.warning("%s.target_modules selects no layer with [%s]. %s", _KEY, ", ".join(idle), selector.advice(idle))

    chosen = [(site, first[path]) for path, site in selector.sites.items() if path in first and first[path].r]
    for site, config in chosen:
        if config.fan_in_fan_out and site.kind in ("linear", "head", "projection"):
            raise InputError(
                f"{_KEY}.fan_in_fan_out is true, but {site.path} stores its weight as [out, in]. Leave it out."
            )
    if blocked := [site for site, _ in chosen if site.obstacle]:
        others = f", nor {count(len(blocked) - 1, 'other layer')}" if blocked[1:] else ""
        problem = f"LoRA cannot adapt {blocked[0].path} ({blocked[0].obstacle}){others}."
        fix = f"To train such a layer whole, name it in {_KEY}.modules_to_save."
        if len(blocked) == len(chosen):
            raise InputError(f"{problem} Select other layers. {fix}")
        log.warning("%s %s", problem, fix)
    return [(site, config) for site, config in chosen if not site.obstacle]


def _trained_whole(model: nn.Module, names: Sequence[str]) -> set[nn.Parameter]:
    weights = dict(model.named_parameters(remove_duplicate=False))
    whole = set()
    for name in names:
        named = {weight for path, weight in weights.items() if has_name(path, name)}
        if not named:
            choices = dict.fromkeys(part for path in weights for part in path.split(".") if not part.isdigit())
            raise InputError(f"{_KEY}.modules_to_save: the model has no {name!r}. {suggest(name, choices)}")
        whole |= named
    return whole


def _replace_torch_attention(model: nn.Module, adapted: set[nn.Module]) -> None:
    """torch's attention hands its weights to one function, where no update can be added. Our twin computes the same."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder):  # its path for nested tensors would pass the adapters by
            module.use_nested_tensor = False
        if isinstance(module, nn.MultiheadAttention) and adapted & {module, module.out_proj}:
            _become_twin(module)


def _become_twin(attention: nn.MultiheadAttention) -> None:
    """In place, so that the weights, the hooks and every reference to the layer stay."""
    with torch.device("meta"):
        twin = MultiheadAttention(attention.embed_dim, attention.num_heads)
    for name in vars(twin).keys() - vars(attention).keys():
        if not hasattr(attention, name):
            setattr(attention, name, getattr(twin, name))
    attention.__class__ = MultiheadAttention  # type: ignore[assignment]
