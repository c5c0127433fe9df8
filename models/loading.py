"""Opening weights of any format as a model."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from modelzoo.common.checkpoints.conversion import converted_for
from modelzoo.common.checkpoints.file import Checkpoint
from modelzoo.common.checkpoints.foreign import Foreign, open_foreign
from modelzoo.common.checkpoints.weights import load_weights
from modelzoo.common.params import Params, load_params
from modelzoo.common.params.load import as_params
from modelzoo.common.params.view import plain
from modelzoo.common.trainer.starting import start_at
from modelzoo.errors import InputError
from modelzoo.models.catalog import MODELS, model_folder

_HUGGING_FACE_HEADS = {
    "ForSequenceClassification": "bert/classifier",
    "ForTokenClassification": "bert/token_classifier",
    "ForQuestionAnswering": "bert/qa",
}
# A weight that only one model has, for files that do not say which model they are.
_TELLTALES = {
    "fc_layers": "fc_mnist",
    "transformer_decoder": "gpt2",
    "bert_encoder": "bert",
    "decoder_embeddings": "t5",
    "unet_blocks": "unet",
}


@dataclass
class Opened:
    model: nn.Module
    params: dict[str, Any]
    weights: Any  # a Checkpoint, or converted foreign weights; both have `assets`


def open_source(source: str) -> Checkpoint | Foreign:
    found = start_at(source, set()).source
    return found if isinstance(found, Checkpoint) else open_foreign(source)


def model_name(source: Checkpoint | Foreign, section: Mapping[str, Any]) -> str:
    if isinstance(source, Checkpoint):
        code = source.state("run", "code") or ""
        if not code.startswith("modelzoo.models."):
            raise InputError(f"{source.path} was made by your own code. Name it: model_fn= in Python, or --model DIR.")
        return code.removeprefix("modelzoo.models.").removesuffix(".model").replace(".", "/")
    if source.kind == "hugging_face":
        kind, architecture = source.config.get("model_type"), "".join(source.config.get("architectures") or ())
        if kind not in ("gpt2", "bert", "t5"):
            raise InputError(f"{source.path} is a {kind} model. Of Hugging Face's, gpt2, bert and t5 are supported.")
        heads = (
            name for ending, name in _HUGGING_FACE_HEADS.items() if kind == "bert" and architecture.endswith(ending)
        )
        return next(heads, kind)
    if section.get("name") in MODELS:
        return section["name"]
    names = " ".join(source.shapes)
    head = (
        "bert/classifier"
        if "num_labels" in section
        else "bert/token_classifier"
        if "num_classes" in section
        else "bert/qa"
    )
    if found := next((name for part, name in (_TELLTALES | {"bert.": head}).items() if part in names), None):
        return found
    raise InputError(
        f"{source.path} is none of the reference models. Name its code: model_fn= in Python, or --model DIR."
    )


class _SkipDraws(TorchFunctionMode):
    """Weights that are about to be overwritten need no random values."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in ("uniform_", "normal_", "erfinv_") and args:
            return args[0]
        return func(*args, **(kwargs or {}))


def open_model(source: str, params: Any = None, model_fn: Callable[[Any], nn.Module] | None = None) -> Opened:
    stored = open_source(source)
    given = {} if params is None else as_params(params, "model") if isinstance(params, Mapping) else load_params(params)
    if isinstance(stored, Checkpoint):
        base = stored.params
    elif stored.kind == "vendor" and not (stored.config or given):
        raise InputError(f"{source} does not hold its params, as no 1.x checkpoint does. Pass the params file too.")
    else:
        base = plain(load_params(stored.config)) if stored.kind == "vendor" else {}
    merged = {**base, **plain(given)} | {"model": {**base.get("model", {}), **plain(given.get("model", {}))}}

    name = None if model_fn else model_name(stored, merged["model"])
    build = model_fn or model_folder(str(name)).module("model").build_model
    if isinstance(stored, Foreign) and stored.kind == "hugging_face":
        conversion = getattr(build, "conversion", None)
        if conversion is None or conversion.model_type != stored.config.get("model_type"):
            raise InputError(f"{Path(inspect.getfile(build)).parent} cannot take the Hugging Face model {source}.")
        keys = getattr(getattr(build, "params_schema", None), "model_fields", None)
        theirs = conversion.from_config(stored.config, stored.shapes)
        merged["model"] = {key: value for key, value in theirs.items() if keys is None or key in keys} | merged["model"]

    with torch.random.fork_rng(devices=[]), _SkipDraws() if name else torch.device("cpu"):
        model = build(Params(merged, getattr(given, "problems", None)).for_section("model"))
    weights: Any = stored if isinstance(stored, Checkpoint) else converted_for(model, stored)
    own, heads = model.state_dict().keys(), tuple(getattr(model, "head_prefixes", ()))
    if isinstance(stored, Foreign):  # another task's head may come along, and is not needed
        weights.shapes = {
            key: shape for key, shape in weights.shapes.items() if key in own or not key.startswith(heads)
        }
    load_weights(model, weights)
    return Opened(model.eval(), merged, weights)
