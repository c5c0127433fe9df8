"""What release 2.10 of the Cerebras Model Zoo makes of a model, as far as an export must know it."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from modelzoo.errors import InputError

ACTIVATIONS = (
    *("gelu", "gelu_new", "gelu_fast", "quick_gelu", "relu", "leaky_relu", "relu6", "silu", "swish", "tanh", "sigmoid"),
    *("mish", "linear", "geglu", "reglu", "swiglu", "liglu"),
)

# The order in which the vendor's blocks make their weights.
_PROJECTIONS = [f"proj_{x}_dense_layer." for x in ("q", "k", "v", "output")]
_SELF_ATTENTION, _CROSS_ATTENTION = (
    [f"{kind}.{one}" for one in _PROJECTIONS] for kind in ("self_attn", "multihead_attn")
)
_FEED_FORWARD = ["ffn.0.linear_layer.", "ffn.0.linear_layer_for_glu.", "ffn.1.linear_layer."]
_BLOCKS = {
    "encoder": [*_SELF_ATTENTION, *_FEED_FORWARD, "norm1.", "norm2."],
    "decoder": [*_SELF_ATTENTION, "norm1.", "norm3.", *_CROSS_ATTENTION, "norm2.", *_FEED_FORWARD],
}
_LEAVES = ["weight", "bias", "lora_A", "lora_B"]


@dataclass(frozen=True)
class VendorModel:
    """One configuration of a model of ours, in the vendor's terms. Names here lack their Trainer's `model.`."""

    name: str  # as `model.name`
    order: Sequence[str]  # how its weights' names start, in its order, on which the optimizer's state depends
    processor: str  # its loader, where the params name none
    settings: Mapping[str, Any] = field(default_factory=dict)  # keys that must be written out
    own_keys: Sequence[str] = ()  # ours alone, and without effect on training
    respelt: Mapping[str, str] = field(default_factory=dict)  # substitutions from the names of `Conversion.vendor`
    copies: Mapping[str, str] = field(default_factory=dict)  # substitutions that give a weight's second name
    has_constants: bool = False  # whether its checkpoints hold tables that ours compute, as for sinusoids
    reorder: Callable[[Any, str, Tensor], Tensor] = field(
        default=lambda model, name, tensor: tensor
    )  # as `export_weight`
    remark: str = ""  # what the user should know

    def names(self, name: str) -> list[str]:
        for pattern, replacement in self.respelt.items():
            name = re.sub(pattern, replacement, name)
        return [
            name,
            *(re.sub(pattern, copy, name) for pattern, copy in self.copies.items() if re.search(pattern, name)),
        ]

    def place_of(self, name: str) -> tuple[int, ...] | None:
        """A key that sorts weights into the vendor's order, or None for one whose place is not known."""
        starts = [place for place, start in enumerate(self.order) if name.startswith(start)]
        leaf = name.rpartition(".")[2]
        if not starts or leaf not in _LEAVES:
            return None
        layer, inner = re.search(r"layers\.(\d+)\.", name), [0]
        if block := re.search(r"(encoder|decoder)\.layers\.", name):
            inner = [place for place, part in enumerate(_BLOCKS[block[1]]) if f".{part}" in name]
        return (starts[0], int(layer[1]) if layer else 0, inner[0], _LEAVES.index(leaf)) if inner else None


def refuse_for_vendor(config: Any, needed: Mapping[str, tuple[Any, ...]]) -> None:
    """Each key must have one of the values with which the vendor's model computes the same."""
    if wrong := [
        f"{key}: {getattr(config, key)}" for key, values in needed.items() if getattr(config, key) not in values
    ]:
        raise InputError(f"The Cerebras Model Zoo cannot express {', '.join(wrong)}. Train a model without that.")
