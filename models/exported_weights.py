"""A model's weights as transformers stores them: under its names, in one safetensors file or several with an index."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from modelzoo.common.checkpoints.conversion import Conversion
from modelzoo.errors import InputError
from modelzoo.files import write_json

MAX_SHARD_GB = 2.0


def their_weights(
    model: Any, conversion: Conversion, weights: Mapping[str, Tensor] | None = None
) -> tuple[dict[str, Tensor], InputError | None]:
    """The weights, and the error for the first that has no counterpart. Only those whose rows move are copies.

    `weights` take the place of the model's own, among which a tied one comes once, as transformers wants.
    """
    names = conversion.hugging_face
    assert names is not None
    tensors: dict[str, Tensor] = {}
    waiting: dict[str, list[Tensor]] = {}  # for the others that are interleaved with them
    refusal = None
    for name, weight in model.named_parameters() if weights is None else weights.items():
        try:
            renamed = names.theirs(name, conversion.export_weight(model, name, weight.detach()))
        except InputError as error:
            refusal = refusal or error
            continue
        for theirs, tensor in renamed.items():
            parts = waiting.setdefault(theirs, [])
            parts.append(tensor)
            if len(parts) >= len(names.interleaved_in(theirs)):
                tensors[theirs] = _interleaved(waiting.pop(theirs), model)
    return tensors, refusal


def _interleaved(parts: list[Tensor], model: Any) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    return torch.cat([part.unflatten(0, (model.config.num_heads, -1)) for part in parts], 1).flatten(0, 1)


def write_weights(tensors: dict[str, Tensor], folder: Path, dtype_name: str, max_shard_gb: float) -> None:
    """One shard after another, so that at most one is held in another dtype or layout."""
    dtype = getattr(torch, dtype_name)
    sizes = {name: tensor.numel() * dtype.itemsize for name, tensor in tensors.items()}
    shards = _shards(sizes, max_shard_gb * 1e9)
    file_of: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file = "model.safetensors" if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
        save_file({name: _stored(name, tensors[name], dtype) for name in names}, folder / file, {"format": "pt"})
        file_of |= dict.fromkeys(names, file)
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": file_of}
        write_json(folder / "model.safetensors.index.json", index)


def _shards(sizes: dict[str, int], limit: float) -> list[list[str]]:
    """The names in order. A weight above the limit has a shard to itself."""
    shards: list[list[str]] = []
    room = 0.0
    for name, size in sizes.items():
        if size > room or not shards:
            shards.append([])
            room = limit
        shards[-1].append(name)
        room -= size
    return shards


def _stored(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    stored = tensor.to(dtype).contiguous()
    if dtype == torch.float16 and stored.isinf().any():
        raise InputError(f"{name} has values that float16 cannot hold. Use --dtype bfloat16.")
    return stored
