"""Writing a model's LoRA adapters as a folder that peft loads onto the Hugging Face base.

Their layers may be split, fused or ordered otherwise than ours. So each row of our weights gets a number, and the numbers
go through the ordinary export in place of the weights. Where they come out says which rows each of their layers has.
"""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from modelzoo.common.checkpoints.base import WithBase, location_of
from modelzoo.common.checkpoints.conversion import Conversion, Converted
from modelzoo.common.checkpoints.stored_model import StoredModel
from modelzoo.common.pytorch.lora import Adapter, adapters_of, is_adapter_weight, merge_lora, remove_lora
from modelzoo.console import log
from modelzoo.errors import InputError
from modelzoo.files import write_json
from modelzoo.models.exported_weights import their_weights
from modelzoo.models.loading import Opened
from modelzoo.models.saving import export_conversion, new_folder, write_hugging_face, write_tokenizer

_PREFIX = "base_model.model."  # of every name in peft's file
# peft's other task types expect a head in the file, whether or not it was trained.
_TASK_TYPES = {"ForCausalLM": "CAUSAL_LM", "LMHeadModel": "CAUSAL_LM", "ForConditionalGeneration": "SEQ_2_SEQ_LM"}
# Layers that newer releases of transformers call otherwise than their files do. peft would pass over the name that
# it does not find, so they are written under both.
_RENAMED = {"embed_out": "lm_head"}


class TheirAdapter(NamedTuple):
    """The adapter of one of transformers' layers."""

    factors: dict[str, Tensor]  # by peft's names for them
    rank: int
    alpha: float


def write_peft(opened: Opened, assets: dict[str, str], folder: Path) -> None:
    """The opened model is used up. If no stored model can serve as the base, that is written too, to `base` inside."""
    model, source = opened.model, opened.weights
    if not (adapters := adapters_of(model)):
        raise InputError(f"{source.path} has no LoRA adapters. Leave out --format peft to write the whole model.")
    conversion = export_conversion(model)
    joined = source if isinstance(source, WithBase) and not any(map(is_adapter_weight, source.base.shapes)) else None

    rows = _Rows(model, conversion)
    whole = rows.layers_with(_changed_weights(model, joined) if joined else [])
    theirs = {
        layer: _their_adapter(parts, rows.count(layer))
        for layer, parts in rows.layers_of(adapters).items()
        if layer not in whole
    }
    if not theirs:
        raise InputError(
            f"Each layer with an adapter in {source.path} was also trained whole, or pruned. Leave out --format peft."
        )
    theirs |= {new: theirs[old] for old, new in _RENAMED.items() if old in theirs}
    whole += [new for old, new in _RENAMED.items() if old in whole]
    tensors = {f"{layer}.{name}": value for layer, one in theirs.items() for name, value in one.factors.items()}
    config = _adapter_config(theirs, whole, rows, dropout=max(adapter.update.dropout.p for adapter in adapters))

    with new_folder(folder) as partial:
        if joined:
            config["base_model_name_or_path"] = _name_base(joined, model)
            tensors |= _whole_layers(model, conversion, whole)
        else:
            remove_lora(model)
            write_hugging_face(opened, assets, partial / "base")
            config["base_model_name_or_path"] = str(folder / "base")
            log.info("The frozen weights are stored nowhere else on their own, so they go to %s.", folder / "base")
        if "tokenizer.json" in assets:  # it may have tokens or a chat template that the base's lacks
            write_tokenizer(
                assets, {"model_type": conversion.model_type, "architectures": [rows.architecture]}, partial
            )
        write_json(partial / "adapter_config.json", config)
        stored = {_PREFIX + name: value.detach().contiguous().clone() for name, value in tensors.items()}
        save_file(stored, partial / "adapter_model.safetensors", {"format": "pt"})


class _Part(NamedTuple):
    """Some rows of one of our adapters, and where they are in one of their layers."""

    adapter: Adapter
    own_rows: Tensor
    their_rows: Tensor


class _Rows:
    """Where each row of the model's weights goes in transformers' model."""

    def __init__(self, model: nn.Module, conversion: Conversion) -> None:
        assert conversion.to_config and conversion.hugging_face
        self._numbers: dict[str, Tensor] = {}
        start = 0
        for name, weight in _base_weights(model).items():
            self._numbers[name] = torch.arange(start, start + len(weight)).view(-1, *[1] * (weight.dim() - 1))
            start += len(weight)
        own_first = {name: self._numbers[name] for name, _ in model.named_parameters() if name in self._numbers}
        _, refusal = their_weights(model, conversion, own_first)
        tensors, _ = their_weights(model, conversion, self._numbers)  # a tied weight's further names may have no place
        numbered = {id(tensor): tensor for tensor in tensors.values()}
        self.architecture: str = conversion.to_config(model, tensors)["architectures"][0]  # which may rename them
        if refusal:
            raise refusal
        self._theirs = {name: tensor.flatten() for name, tensor in tensors.items() if id(tensor) in numbered}
        self._transposed = conversion.hugging_face.transposed
        paths = Counter(module for _, module in model.named_modules(remove_duplicate=False))
        self._used_twice = {path for path, module in model.named_modules(remove_duplicate=False) if paths[module] > 1}

    def count(self, layer: str) -> int:
        return len(self._theirs[f"{layer}.weight"])

    def is_transposed(self, layer: str) -> bool:
        return bool(re.search(self._transposed, f"{layer}.weight"))

    def layers_of(self, adapters: Collection[Adapter]) -> dict[str, list[_Part]]:
        parts: dict[str, list[_Part]] = {}
        for adapter in adapters:
            for layer, own_rows, their_rows in self._places(adapter.site.weight_name, adapter.site.rows):
                parts.setdefault(layer, []).append(_Part(adapter, own_rows, their_rows))
        return parts

    def layers_with(self, weights: Collection[str]) -> list[str]:
        layers: dict[str, None] = {}
        for weight in weights:
            for layer, _, _ in self._places(weight, None):
                if any(name.rpartition(".")[0].startswith(f"{layer}.") for name in self._theirs):
                    raise _inexpressible(weight, f"transformers keeps it in {layer}, which holds other layers too")
                layers[layer] = None
        return list(layers)

    def _places(self, weight: str, rows: slice | None) -> list[tuple[str, Tensor, Tensor]]:
        """Each of their layers that has some of these rows, with which they are and where."""
        if weight.rpartition(".")[0] in self._used_twice:
            raise _inexpressible(weight, "transformers has a layer of its own for each place that uses it")
        numbers = self._numbers[weight].flatten()[rows or slice(None)]
        first, last = int(numbers[0]), int(numbers[-1])
        places = []
        for name, theirs in self._theirs.items():
            their_rows = ((theirs >= first) & (theirs <= last)).nonzero().flatten()
            if len(their_rows):
                places.append((name.rpartition(".")[0], theirs[their_rows] - first, their_rows))
        if not places:
            raise _inexpressible(weight, "transformers stores that weight in another form")
        return places


def _inexpressible(weight: str, reason: str) -> InputError:
    return InputError(
        f"peft cannot express what was learnt for {weight}: {reason}. Leave out --format peft to write the merged "
        "model, or train with target_modules that leave that layer out."
    )


def _base_weights(model: nn.Module) -> dict[str, Tensor]:
    """Under all their names."""
    weights = model.named_parameters(remove_duplicate=False)
    return {name: weight.detach() for name, weight in weights if not is_adapter_weight(name)}


def _changed_weights(model: nn.Module, checkpoint: WithBase) -> list[str]:
    """Those of the layers that differ from the base's, apart from their adapters. peft replaces whole layers."""
    names = _base_weights(model).keys()
    in_base = {name for name, stored in checkpoint.header["weights"].items() if stored in checkpoint.in_base}
    layers = {name.rpartition(".")[0] for name in names if name not in in_base}
    return [name for name in names if name.rpartition(".")[0] in layers]


def _their_adapter(parts: list[_Part], rows: int) -> TheirAdapter:
    """Several adapters on one layer are one whose rank is the sum of theirs: the As are stacked, and the Bs side by side."""
    first = parts[0].adapter
    if first.site.kind == "embedding":
        factors = {"lora_embedding_A": first.a, "lora_embedding_B": first.b}
        return TheirAdapter(factors, first.update.rank, first.update.alpha)
    blocks = []
    for adapter, own_rows, their_rows in parts:
        block = adapter.b.new_zeros(rows, adapter.update.rank)
        block[their_rows] = adapter.b.detach()[own_rows] * (adapter.update.scale / first.update.scale)
        blocks.append(block)
    a = torch.cat([part.adapter.a.detach() for part in parts])
    factors = {"lora_A.weight": a, "lora_B.weight": torch.cat(blocks, 1)}
    return TheirAdapter(factors, len(a), first.update.alpha * len(a) / first.update.rank)


def _whole_layers(model: nn.Module, conversion: Conversion, layers: Collection[str]) -> dict[str, Tensor]:
    """Their tensors for these layers, with any adapters on them merged."""
    assert conversion.to_config
    if not layers:
        return {}
    merge_lora(model)
    tensors, _ = their_weights(model, conversion, _base_weights(model))
    conversion.to_config(model, tensors)
    found = {}
    for name, tensor in tensors.items():
        layer, _, part = name.rpartition(".")
        if layer in layers:
            found[name] = found[f"{_RENAMED.get(layer, layer)}.{part}"] = tensor
    return found


def _adapter_config(
    theirs: Mapping[str, TheirAdapter], whole: list[str], rows: _Rows, dropout: float
) -> dict[str, Any]:
    (rank, alpha), _ = Counter((one.rank, one.alpha) for one in theirs.values()).most_common(1)[0]
    return {
        "peft_type": "LORA",
        "task_type": next((task for end, task in _TASK_TYPES.items() if rows.architecture.endswith(end)), None),
        "auto_mapping": {"base_model_class": rows.architecture, "parent_library": "transformers"},
        "base_model_name_or_path": None,
        "r": rank,
        "lora_alpha": alpha,
        "lora_dropout": dropout,
        "rank_pattern": {re.escape(layer): one.rank for layer, one in theirs.items() if one.rank != rank},
        "alpha_pattern": {re.escape(layer): one.alpha for layer, one in theirs.items() if one.alpha != alpha},
        "target_modules": list(theirs),
        "modules_to_save": whole or None,
        "fan_in_fan_out": any(map(rows.is_transposed, theirs)),
        "bias": "none",
        "inference_mode": True,
    }


def _name_base(checkpoint: WithBase, model: Any) -> str | None:
    """What transformers calls the base, if it can load it. Whatever the user must do to the base first is said."""
    base, architecture = checkpoint.base, model.conversion.architecture
    foreign = base.foreign if isinstance(base, Converted) else None
    if architecture:
        stored = StoredModel.of(base.foreign if isinstance(base, Converted) else base, model.conversion).settings
        for key in filter(None, (*architecture.keys, architecture.vocabulary, *architecture.class_keys)):
            own = getattr(model.config, key, None)
            if None not in (own, stored.get(key)) and model.config.model_dump(include={key}).get(key) != stored[key]:
                fix = "Call resize_token_embeddings on it" if key == architecture.vocabulary else "Load it with that"
                log.warning("model.%s is %s, and %s in the base. %s before peft adapts it.", key, own, stored[key], fix)
    if foreign and foreign.kind == "hugging_face":
        location = Path(location_of(base))
        return str(location.parent if location.is_file() else location)
    log.info("To get the base as transformers loads it: modelzoo convert %s DIR", base.path)
    return None
