"""Taking a model's adapters out again, with or without what they have learnt."""

from collections import Counter

import torch
from torch import nn

from modelzoo.common.pytorch.lora.adapters import adapters_of, detach


@torch.no_grad()
def merge_lora(model: nn.Module) -> list[str]:
    """Add each adapter's update to its layer's weight, in place, and remove the adapter.

    A layer that shares its weight with another gets a copy first. Returns the names of the weights so untied.
    """
    holders = Counter(weight for module in model.modules() for weight in module.parameters(recurse=False))
    untied = []
    for adapter in adapters_of(model):
        site = adapter.site
        weight = site.owner.get_parameter(site.attribute)
        if holders[weight] > 1:
            holders[weight] -= 1
            weight = nn.Parameter(weight.clone(), weight.requires_grad)
            site.owner.register_parameter(site.attribute, weight)
            untied.append(site.weight_name)
        weight[site.rows or slice(None)] += adapter.update.as_weight(adapter.a, adapter.b)
        detach(site)
    return untied


def remove_lora(model: nn.Module) -> None:
    """Leave the base model as it was before the adapters."""
    for adapter in adapters_of(model):
        detach(adapter.site)
