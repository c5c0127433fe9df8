"""A model's weights as the vendor's code has them, so that its filters select the same here."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn

from modelzoo.common.model_spec import ModelOffer
from modelzoo.common.pytorch.layers import MultiheadAttention, TransformerDecoderLayer, TransformerEncoderLayer
from modelzoo.common.pytorch.lora import is_adapter_weight

_DENSE_BY_DEFAULT = ("embedding", "norm", "lm_head", "pe_helper")

_ATTENTION = {
    **{f"in_proj_{leaf}": [f"proj_{x}_dense_layer.{leaf}" for x in "qkv"] for leaf in ("weight", "bias")},
    **{f"{x}_proj_weight": [f"proj_{x}_dense_layer.weight"] for x in "qkv"},
    **{f"out_proj.{leaf}": [f"proj_output_dense_layer.{leaf}"] for leaf in ("weight", "bias")},
}
_FEED_FORWARD = {
    f"{ours}.{leaf}": [f"ffn.ffn.{theirs}.{leaf}"]
    for ours, theirs in (
        ("linear1", "0.linear_layer"),
        ("linear_gate", "0.linear_layer_for_glu"),
        ("linear2", "1.linear_layer"),
    )
    for leaf in ("weight", "bias")
}


class Candidate(NamedTuple):
    """One tensor of the vendor's model: a weight of ours, or some of its rows."""

    name: str  # of our weight
    weight: Tensor
    start: int
    stop: int
    vendor_names: list[str]  # in each of their spellings, today's first

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.stop - self.start, *self.weight.shape[1:])

    @property
    def is_default(self) -> bool:
        """Whether the default filter selects it."""
        return (
            len(self.shape) > 1 and not is_dense_by_default(self.vendor_names[0]) and not is_adapter_weight(self.name)
        )


def is_dense_by_default(vendor_name: str) -> bool:
    return any(word in vendor_name.lower() for word in _DENSE_BY_DEFAULT)


def candidates(model: nn.Module) -> Iterator[Candidate]:
    """A tied weight comes once, under its first name. One that `requires_dense`, or is in a module that does, does not."""
    conversion = ModelOffer.of(model).conversion
    of_layers = dict(_layer_api_names(model))
    modules = [module for module in model.modules() if getattr(module, "requires_dense", False)]
    dense = {weight for module in modules for weight in module.parameters()}
    for name, weight in model.named_parameters():
        if weight in dense or getattr(weight, "requires_dense", False):
            continue
        if not (weight.dim() and weight.numel() and weight.is_floating_point()):
            continue
        theirs = (conversion.vendor.their_names(name) if conversion else None) or of_layers.get(name, [name])
        rows = len(weight) // len(theirs)
        for place, their_name in enumerate(theirs):
            spellings = conversion.vendor.spellings(their_name) if conversion else [their_name]
            wrapped = [f"model.{spelling}" for spelling in spellings]  # as their Trainer holds a model
            yield Candidate(name, weight, place * rows, (place + 1) * rows, [*wrapped, *spellings])


def _layer_api_names(model: nn.Module) -> Iterator[tuple[str, list[str]]]:
    """For a model that has no table of its own: the vendor's names inside our attention layers and blocks."""
    for path, module in model.named_modules():
        prefix = f"{path}." if path else ""
        is_block = isinstance(module, TransformerEncoderLayer | TransformerDecoderLayer)
        table = _ATTENTION if isinstance(module, MultiheadAttention) else _FEED_FORWARD if is_block else {}
        yield from ((prefix + ours, [prefix + name for name in theirs]) for ours, theirs in table.items())
