"""Translating weights and settings between a model of ours and other formats, by the model's own tables."""

import re
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from modelzoo.common.checkpoints.foreign import Foreign
from modelzoo.common.checkpoints.vendor_model import VendorModel
from modelzoo.common.params import Section
from modelzoo.common.pytorch.layers.activations import PLAIN
from modelzoo.console import log
from modelzoo.errors import InputError

_ACTIVATION_SPELLINGS = {"gelu_python": "gelu"} | dict.fromkeys(
    ("gelu_pytorch_tanh", "gelu_python_tanh", "gelu_accurate"), "gelu_new"
)


def _rename(name: str, source: str, target: str) -> str | None:
    """In a pattern, `#` is a layer's number and `*` is the rest of the name."""
    match = re.fullmatch(re.escape(source).replace(r"\#", r"(\d+)").replace(r"\*", r"(.+)"), name)
    parts = iter(match.groups() if match else ())
    return re.sub(r"[#*]", lambda _: next(parts), target) if match else None


@dataclass
class Names:
    """`table` maps each of our names to theirs; several of theirs are stacked into one of ours. The first match wins.

    With `heads`, several of ours may also map to one of theirs, which then has one head of each of them in turn.
    """

    table: Mapping[str, str | tuple[str, ...]]
    transposed: str = "$^"  # a regular expression over their names
    tidy: Mapping[str, str] = field(default_factory=dict)  # substitutions that bring their spellings to one
    ignored: str = "$^"  # their copies and constants
    heads: str | None = None  # the key in their config.json that counts those heads
    also: Mapping[str, str] = field(default_factory=dict)  # substitutions that give other spellings of their names

    def _rows(self) -> Iterator[tuple[str, tuple[str, ...]]]:
        return ((ours, (theirs,) if isinstance(theirs, str) else theirs) for ours, theirs in self.table.items())

    def _tidied(self, name: str) -> str:
        for pattern, replacement in self.tidy.items():
            name = re.sub(pattern, replacement, name)
        return name

    def interleaved_in(self, name: str) -> list[str]:
        """Our names for the weights that this one of theirs interleaves. For most there are none."""
        found = [_rename(self._tidied(name), theirs[0], ours) for ours, theirs in self._rows()] if self.heads else []
        ours = list(filter(None, found))
        return ours if len(ours) > 1 else []

    def ours(self, name: str) -> tuple[str, int, bool] | None:
        """Our name, the place in the stack, and whether to transpose. An unknown name is kept."""
        name = self._tidied(name)
        if re.search(self.ignored, name):
            return None
        found = (
            (_rename(name, pattern, ours), place)
            for ours, theirs in self._rows()
            for place, pattern in enumerate(theirs)
        )
        ours, place = next(((ours, place) for ours, place in found if ours), (name, 0))
        return ours, place, bool(re.search(self.transposed, name))

    def theirs(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        """One of our weights under their names, as views of it."""
        if not (names := self.their_names(name)):
            raise InputError(
                f"The weight {name} has no counterpart in transformers. Add it to the table in convert.py."
            )
        parts = zip(names, tensor.chunk(len(names)), strict=True)
        return {key: part.T if re.search(self.transposed, key) else part for key, part in parts}

    def their_names(self, name: str) -> list[str]:
        """For one of our weights: one name, several if it stacks theirs, or none if the table lacks it."""
        for ours, theirs in self._rows():
            if names := [renamed for pattern in theirs if (renamed := _rename(name, ours, pattern))]:
                return names
        return []

    def spellings(self, their_name: str) -> list[str]:
        """The name, and then each that `also` makes of it."""
        names = [their_name]
        for pattern, replacement in self.also.items():
            names += [re.sub(pattern, replacement, name) for name in names if re.search(pattern, name)]
        return names


@dataclass(frozen=True)
class Architecture:
    """Which of a model's keys belong to its weights, so that a run from stored weights takes them from there."""

    keys: tuple[str, ...] = ()  # those that size the weights, or change what they compute
    defaults: tuple[str, ...] = ()  # those that a Hugging Face model suggests, and any params file may change
    vocabulary: str | None = None  # the key that counts tokens
    spare_rows: str | None = None  # a key that adds further rows after theirs
    token_tables: tuple[str, ...] = ()  # how the names start of the weights with a row for each token
    class_keys: tuple[str, ...] = ()  # the key that counts classes; each task that shares the weights has its own
    class_layer: tuple[str, ...] = ()  # how the names start of the weights with a row for each class
    head_keys: tuple[str, ...] = ()  # those that come with a head that is kept
    input_keys: tuple[str, ...] = ()  # those of the data sections that say how the model's input is prepared
    # From a stored `model` section, the keys that it leaves unset and whose default differs between tasks.
    implied: Callable[[Mapping[str, Any]], dict[str, Any]] | None = None
    off_when_null: tuple[str, ...] = ()  # those of `keys` whose null is a setting, and does not follow other keys

    def class_key(self, keys: Container[str]) -> str | None:
        """The one that a model with these keys has. It tells one task's head from another's."""
        return next((key for key in self.class_keys if key in keys), None)


@dataclass
class Conversion:
    """What a model's `convert.py` provides, as the model's attribute `conversion`."""

    vendor: Names
    hugging_face: Names | None = None
    model_type: str | None = None  # in Hugging Face's config.json
    from_config: Callable[[dict[str, Any], Mapping[str, Any]], dict[str, Any]] | None = None  # and weight names
    # Takes the model and its exported tensors, to which it may add; returns config.json, or refuses.
    to_config: Callable[[Any, dict[str, Tensor]], dict[str, Any]] | None = None
    architecture: Architecture | None = None
    relatives: Sequence["Conversion"] = ()  # for other model types that are the same network
    exported_type: Callable[[Any], str] | None = None  # from the model's config, which of them it is written as
    # From the model and one of its weights, by our name: that weight with its rows in the order that they need.
    export_weight: Callable[[Any, str, Tensor], Tensor] = field(default=lambda model, name, tensor: tensor)
    to_vendor: Callable[[Any], VendorModel] | None = None  # from the model's config; it refuses what cannot go

    def for_model_type(self, model_type: str | None) -> "Conversion | None":
        """This conversion, or the relative, that reads and writes that type of Hugging Face model."""
        return next((one for one in (self, *self.relatives) if one.hugging_face and one.model_type == model_type), None)


class Converted:
    """Foreign weights under our names."""

    def __init__(self, foreign: Foreign, names: Names) -> None:
        self.foreign, self.path = foreign, foreign.path
        self._parts: dict[str, list[tuple[int, bool, str]]] = {}
        self._interleaved: dict[str, tuple[str, int, int]] = {}  # their name, our place in it, and how many share it
        for name in foreign.shapes:
            if sharers := names.interleaved_in(name):
                self._interleaved |= {ours: (name, place, len(sharers)) for place, ours in enumerate(sharers)}
            elif found := names.ours(name):
                self._parts.setdefault(found[0], []).append((*found[1:], name))
        self.shapes: dict[str, tuple[int, ...]] = {}
        for ours, parts in self._parts.items():
            parts[:] = sorted({part[0]: part for part in parts}.values())  # copies of a tied weight count once
            shapes = [foreign.shapes[name][:: -1 if transposed else 1] for _, transposed, name in parts]
            self.shapes[ours] = (sum(shape[0] for shape in shapes), *shapes[0][1:]) if len(shapes) > 1 else shapes[0]
        for ours, (name, _, shares) in self._interleaved.items():
            self.shapes[ours] = (foreign.shapes[name][0] // shares, *foreign.shapes[name][1:])
        self._heads = foreign.config.get(names.heads or "")

    @property
    def assets(self) -> dict[str, str]:
        return self.foreign.assets

    def weight(self, name: str) -> Tensor:
        read = self.foreign.readers
        if name in self._interleaved:
            theirs, place, shares = self._interleaved[name]
            return read[theirs]().unflatten(0, (self._heads, shares, -1))[:, place].flatten(0, 1)
        parts = [read[theirs]().T if transposed else read[theirs]() for _, transposed, theirs in self._parts[name]]
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    @property
    def masked_rows(self) -> dict[str, list[tuple[int, int]]]:
        """Of each of our weights that has masks, the start and the stop of the rows that each is for."""
        rows = {
            ours: [span for theirs, span in self._spans(ours) if theirs in self.foreign.masks] for ours in self._parts
        }
        return {ours: spans for ours, spans in rows.items() if spans}

    def mask(self, name: str) -> Tensor:
        mask = torch.ones(self.shapes[name], dtype=torch.bool)
        for theirs, (start, stop) in self._spans(name):
            if theirs in self.foreign.masks:
                mask[start:stop] = self.foreign.masks[theirs]()
        return mask

    def _spans(self, name: str) -> Iterator[tuple[str, tuple[int, int]]]:
        start = 0
        for _, _, theirs in self._parts[name]:
            rows = (*self.foreign.shapes[theirs], 1)[0]
            yield theirs, (start, start + rows)
            start += rows


def converted(foreign: Foreign, model_name: str, conversion: Conversion | None, config: Section | None) -> Converted:
    """The weights under the names of a model that has this conversion and config."""
    if foreign.kind == "vendor":
        own_model = Names({"*": "*"})  # a user's model keeps its own names
        return Converted(foreign, conversion.vendor if conversion else own_model)
    kind = foreign.config.get("model_type")
    matching = conversion.for_model_type(kind) if conversion else None
    if not (conversion and matching and matching.hugging_face and matching.from_config):
        raise InputError(f"{foreign.path} is a Hugging Face {kind} model, which {model_name} cannot take.")
    if config is not None and conversion.architecture is None:  # with one, the run has taken the settings already
        _compare_settings(config, matching.from_config(foreign.config, foreign.shapes), foreign.path)
    return Converted(foreign, matching.hugging_face)


def _compare_settings(config: Section, theirs: dict[str, Any], path: str) -> None:
    """Weights of the right shape can still be run with the wrong heads or activation."""
    for key, value in theirs.items():
        ours = getattr(config, key, value)
        if ours != value and key in config.fixed_on_resume:
            raise InputError(f"model.{key} is {ours}, but {path} has {value}. Set it to that.")
        if ours not in (value, None) and re.search("nonlinearity|epsilon|attention_type|scale", key):
            log.warning("model.%s is %s, but %s was trained with %s.", key, ours, path, value)


def refuse_unless(config: Any, needed: Mapping[str, Any], architecture: str) -> None:
    """For export: each key must have the value, or one of the tuple of values, that transformers assumes."""
    allowed = {key: value if isinstance(value, tuple) else (value,) for key, value in needed.items()}
    if wrong := [
        f"{key}: {getattr(config, key)}" for key, values in allowed.items() if getattr(config, key) not in values
    ]:
        raise InputError(
            f"transformers' {architecture} cannot express {', '.join(wrong)}. Keep this model as a .mdl file."
        )


def activation_from(config: Mapping[str, Any], key: str, default: Any) -> str:
    """Our name for the activation that a Hugging Face config has under `key`."""
    theirs = config.get(key, default)
    if (ours := _ACTIVATION_SPELLINGS.get(theirs, theirs)) not in PLAIN:
        raise InputError(
            f"The model's config.json has {key}: {theirs}, which is unsupported. Ours are {', '.join(PLAIN)}."
        )
    return ours


def refuse_settings(config: Mapping[str, Any], supported: Mapping[str, Any]) -> None:
    """For import: each key of a Hugging Face config must be absent, or have the value that our model assumes."""
    if wrong := [f"{key}: {config[key]}" for key, value in supported.items() if config.get(key, value) != value]:
        raise InputError(f"The model's config.json has {', '.join(wrong)}, which is unsupported. Use another model.")


def add_zero_biases(tensors: dict[str, Tensor], layers: str, axis: int = 0) -> None:
    """A layer without a bias is one whose bias is zero. `layers` is a regular expression over their weights' names."""
    for name, weight in list(tensors.items()):
        if re.search(layers, name) and name.endswith(".weight"):
            tensors.setdefault(name.removesuffix("weight") + "bias", weight.new_zeros(weight.shape[axis]))


def vendor_block(ours: str, theirs: str) -> dict[str, str | tuple[str, ...]]:
    """The rows for a stack of the layer API's blocks, which every transformer shares."""
    ours, theirs = f"{ours}.layers.#", f"{theirs}.layers.#"
    rows: dict[str, str | tuple[str, ...]] = {}
    for attention in ("self_attn", "multihead_attn"):
        for x in "qkv":  # each has a LoRA adapter of its own, though their weights are stacked
            rows[f"{ours}.{attention}.{x}_proj.lora_*"] = f"{theirs}.{attention}.proj_{x}_dense_layer.lora_*"
        rows[f"{ours}.{attention}.in_proj_*"] = tuple(f"{theirs}.{attention}.proj_{x}_dense_layer.*" for x in "qkv")
        rows[f"{ours}.{attention}.out_proj.*"] = f"{theirs}.{attention}.proj_output_dense_layer.*"
    return rows | {
        f"{ours}.linear1.*": f"{theirs}.ffn.ffn.0.linear_layer.*",
        f"{ours}.linear_gate.*": f"{theirs}.ffn.ffn.0.linear_layer_for_glu.*",
        f"{ours}.linear2.*": f"{theirs}.ffn.ffn.1.linear_layer.*",
        f"{ours}.norm#.*": f"{theirs}.norm#.*",
    }


# 2.x wraps the network in `model.` and its learned positions in `.embed`; 1.x does neither.
VENDOR_SPELLINGS = {r"^(model\.)+": "", r"position_embeddings\.embed\.": "position_embeddings."}
VENDOR_POSITIONS = {r"position_embeddings\.weight": "position_embeddings.embed.weight"}
