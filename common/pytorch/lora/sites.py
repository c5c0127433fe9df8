"""The places in a model where an adapter can go."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from torch import nn

from modelzoo.common.pytorch.heads import VocabularyHead
from modelzoo.common.pytorch.layers import MultiheadAttention
from modelzoo.common.pytorch.layers.attention import PROJECTIONS
from modelzoo.common.pytorch.layers.feed_forward import Linear
from modelzoo.common.pytorch.lora.updates import Convolution

Attention = nn.MultiheadAttention | MultiheadAttention
# `other` is any layer with a matrix called `weight`. Only `fan_in_fan_out` can say that it is a linear one.
Kind = Literal["linear", "head", "projection", "embedding", "convolution", "other"]

# The layers whose output is known to be linear in their weight, which is what makes merging exact.
_KNOWN_LAYERS = (nn.Linear, Linear, nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d)


@dataclass(frozen=True)
class Site:
    """One matrix of a model: a layer's weight, or the rows of an attention layer's that make its queries, keys or values."""

    path: str  # of the layer; a projection's is that of its attention layer, and then `q_proj`, `k_proj` or `v_proj`
    kind: Kind
    owner: nn.Module  # the module that has the weight
    owner_path: str
    attribute: str = "weight"
    rows: slice | None = None  # None is all of them
    obstacle: str | None = None  # why it cannot be adapted

    @property
    def weight_name(self) -> str:
        return joined(self.owner_path, self.attribute)

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]


def joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def sites_of(model: nn.Module) -> Iterator[Site]:
    """A module that the model holds twice comes once, under its first path."""
    inherited: dict[nn.Module, str | None] = {}
    for path, module in model.named_modules():
        if isinstance(module, Attention):
            obstacle = None if type(module) is nn.MultiheadAttention else _own_forward(module, (MultiheadAttention,))
            inherited[module.out_proj] = obstacle  # torch's attention does not call that layer
            yield from _projections(module, path, obstacle)
        elif kind := _kind_of(module):
            yield Site(path, kind, module, path, obstacle=inherited.get(module) or _obstacle(module, kind))


def _projections(attention: Attention, path: str, obstacle: str | None) -> Iterator[Site]:
    for index, name in enumerate(PROJECTIONS):
        if attention.in_proj_weight is None:
            attribute, rows = f"{name}_weight", None
        else:
            size = len(attention.in_proj_weight) // len(PROJECTIONS)
            attribute, rows = "in_proj_weight", slice(index * size, (index + 1) * size)
        yield Site(joined(path, name), "projection", attention, path, attribute, rows, obstacle)


def _kind_of(module: nn.Module) -> Kind | None:
    if isinstance(module, VocabularyHead):
        return "head"
    if isinstance(module, nn.Linear):
        return "linear"
    if isinstance(module, nn.Embedding):
        return "embedding"
    if isinstance(module, Convolution):
        return "convolution"
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    return "other" if weight is not None and not nn.parameter.is_lazy(weight) and weight.dim() == 2 else None


def _obstacle(layer: nn.Module, kind: Kind) -> str | None:
    weight = dict(layer.named_parameters(recurse=False)).get("weight")
    if weight is None or nn.parameter.is_lazy(weight):
        return "its weight is computed, or has no shape yet"
    if isinstance(layer, Convolution) and (layer.groups != 1 or layer.padding_mode != "zeros"):
        return "it has groups, or pads with other values than zeros"
    if isinstance(layer, nn.Embedding) and layer.max_norm is not None:
        return "it rescales its rows to max_norm"
    return None if kind in ("head", "other") else _own_forward(layer, _KNOWN_LAYERS)


def _own_forward(module: nn.Module, known: tuple[type[nn.Module], ...]) -> str | None:
    is_known = any(type(module).forward is kind.forward for kind in known)
    return None if is_known else f"{type(module).__name__} may compute something of its own"
