"""The reference models, and loading any of them with its weights."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import nn

__all__ = ["load"]


def load(
    source: str | os.PathLike[str],
    params: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    *,
    model_fn: Callable[[Any], nn.Module] | None = None,
    lora_base: str | os.PathLike[str] | None = None,
) -> nn.Module:
    """A model in eval mode, whose `forward(batch)` gives the loss.

    `source` is one of our checkpoints or model directories, a Cerebras Model Zoo checkpoint, or a Hugging Face
    folder or name. `params`, a dict or a file, replaces keys of the stored ones. `model_fn` builds a fork's model.
    `lora_base` says where the base of a LoRA checkpoint now is, if it has moved.
    """
    from modelzoo.models.loading import open_model

    return open_model(os.fspath(source), params, model_fn, os.fspath(lora_base) if lora_base else None).model
