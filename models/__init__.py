"""The reference models, and running or loading any of them from Python."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import nn

    from modelzoo.common.run_utils import Results

__all__ = ["load", "run"]


def run(
    name: str | os.PathLike[str], params: Mapping[str, Any] | str | os.PathLike[str] = "tiny", **flags: Any
) -> Results:
    """Run a reference model by its name, or a fork by its folder, as `modelzoo run` would.

    `params` is a shipped name, a file or a dict. For a fork, `tiny` is the `params.yaml` that it was made with. `flags` are
    `runconfig` keys, such as `model_dir` and `max_steps`, or `overrides` and `callbacks` as for `run_utils.run`.
    """
    from modelzoo.common import run_utils
    from modelzoo.models.catalog import MODELS, find_model, find_params

    folder = find_model(name)
    if not isinstance(params, Mapping):
        given = os.fspath(params)
        if isinstance(name, str) and name in MODELS:
            params = find_params(name, given)
        else:
            params = folder.path / "params.yaml" if given == "tiny" else given
    return run_utils.run(*folder.code(), params=params, **flags)


def load(
    source: str | os.PathLike[str],
    params: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    *,
    model_fn: Callable[[Any], nn.Module] | str | os.PathLike[str] | None = None,
    lora_base: str | os.PathLike[str] | None = None,
) -> nn.Module:
    """A model in eval mode, whose `forward(batch)` gives the loss.

    `source` is one of our checkpoints or model directories, a Cerebras Model Zoo checkpoint, or a Hugging Face
    folder or name. `params`, a dict or a file, replaces keys of the stored ones. `model_fn` builds your own model, or
    names its folder or script.
    `lora_base` says where the base of a LoRA checkpoint now is, if it has moved.
    """
    from modelzoo.models.loading import open_model

    code = os.fspath(model_fn) if isinstance(model_fn, os.PathLike) else model_fn
    return open_model(os.fspath(source), params, code, os.fspath(lora_base) if lora_base else None).model
