"""Attaching an adapter to a layer, and finding it again.

The layer keeps its class and its weights' names. It gains the parameters `lora_A` and `lora_B`, a child `lora` that
computes the update from them, and a forward hook that adds the update to its output.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from modelzoo.common.params.lora import LoraConfig
from modelzoo.common.pytorch.heads import VocabularyHead
from modelzoo.common.pytorch.layers import MultiheadAttention
from modelzoo.common.pytorch.lora.sites import Site, sites_of
from modelzoo.common.pytorch.lora.updates import (
    Convolution,
    ConvolutionUpdate,
    EmbeddingUpdate,
    LinearUpdate,
    TransposedUpdate,
)

FACTORS = ("lora_A", "lora_B")


def is_adapter_weight(name: str) -> bool:
    return name.rpartition(".")[2] in FACTORS


@dataclass(frozen=True)
class Adapter:
    """An adapter of a model: where it is, what it computes, and its two factors."""

    site: Site
    update: LinearUpdate
    a: Tensor
    b: Tensor


def adapters_of(model: nn.Module) -> list[Adapter]:
    modules: dict[str, Any] = dict(model.named_modules())
    layers = ((site, modules.get(site.path)) for site in sites_of(model))
    return [
        Adapter(site, layer.lora, layer.lora_A, layer.lora_B)
        for site, layer in layers
        if layer is not None and isinstance(getattr(layer, "lora", None), LinearUpdate)
    ]


class Projection(nn.Module):
    """Stands for the queries', keys' or values' part of an attention layer, which has no module to hold an adapter."""

    def forward(self, x: Tensor, projected: Tensor) -> Tensor:
        return projected


def attach(site: Site, config: LoraConfig) -> None:
    layer: Any = site.owner
    if isinstance(layer, MultiheadAttention):
        layer.adapted += (site.name,)
        layer = Projection().train(layer.training)
        site.owner.add_module(site.name, layer)

    update = layer.lora = _update_for(site, config).train(layer.training)
    weight = site.owner.get_parameter(site.attribute)
    shape = weight.shape if site.rows is None else (site.rows.stop - site.rows.start, *weight.shape[1:])
    dtype = torch.promote_types(weight.dtype, torch.float32)  # in 16 bits, a small step would round to nothing
    a, b = (nn.Parameter(torch.empty(size, dtype=dtype, device=weight.device)) for size in update.shapes(shape))
    update.initialize(a, b)
    layer.lora_A, layer.lora_B = a, b

    if isinstance(layer, VocabularyHead):  # it returns the loss, so the update has to go inside
        layer.low_rank = partial(_head_factors, layer)
    else:
        layer.lora_hook = layer.register_forward_hook(_add_update, with_kwargs=True, prepend=True)


def detach(site: Site) -> None:
    layer: Any = site.owner
    if isinstance(layer, MultiheadAttention):
        layer.adapted = tuple(name for name in layer.adapted if name != site.name)
        delattr(layer, site.name)
        return
    if isinstance(layer, VocabularyHead):
        layer.low_rank = None
    else:
        layer.lora_hook.remove()
        del layer.lora_hook
    del layer.lora, layer.lora_A, layer.lora_B


def _update_for(site: Site, config: LoraConfig) -> LinearUpdate:
    if isinstance(site.owner, nn.Embedding):
        return EmbeddingUpdate(config, site.owner.padding_idx)
    if isinstance(site.owner, Convolution):
        return ConvolutionUpdate(config, site.owner)
    return TransposedUpdate(config) if site.kind == "other" else LinearUpdate(config)


def _add_update(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Tensor) -> Tensor:
    x, *_ = (*args, *kwargs.values())
    return output + layer.lora(x, layer.lora_A.to(output.dtype), layer.lora_B.to(output.dtype))


def _head_factors(head: Any, hidden: Tensor) -> tuple[Tensor, Tensor]:
    return head.lora.reduce(hidden, head.lora_A.to(hidden.dtype)), head.lora_B.to(hidden.dtype)
