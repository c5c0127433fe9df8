"""Opening weights of any format as a model."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from modelzoo.common.checkpoints.base import WithBase, with_base
from modelzoo.common.checkpoints.conversion import Converted, converted
from modelzoo.common.checkpoints.file import Checkpoint
from modelzoo.common.checkpoints.foreign import Foreign, open_foreign
from modelzoo.common.checkpoints.stored_model import StoredModel
from modelzoo.common.checkpoints.weights import WeightsDiffer, load_weights
from modelzoo.common.model_spec import ModelFn, ModelOffer, ModelSpec
from modelzoo.common.params import Params, load_params
from modelzoo.common.params.load import Source, as_params
from modelzoo.common.params.lora import LORA_KEY, over_stored, read_lora
from modelzoo.common.params.view import plain
from modelzoo.common.pytorch.lora import add_lora
from modelzoo.common.pytorch.undrawn import SkipDraws
from modelzoo.common.trainer.starting import start_at
from modelzoo.console import log
from modelzoo.errors import InputError
from modelzoo.models.catalog import model_folder
from modelzoo.models.own_code import model_fn_in
from modelzoo.models.recognition import model_name


@dataclass
class Opened:
    """A model with its weights loaded, the params that built it, and where the weights came from."""

    model: nn.Module
    params: dict[str, Any]
    weights: Checkpoint | Converted


def open_source(source: str) -> Checkpoint | Foreign:
    found = start_at(source, set()).source
    return found if isinstance(found, Checkpoint) else open_foreign(source)


def open_model(
    source: str, params: Source | None = None, model_fn: ModelFn | str | None = None, lora_base: str | None = None
) -> Opened:
    """A `model_fn` that is text names the user's folder or script."""
    stored, given = open_source(source), _given_params(params)
    if isinstance(model_fn, str):
        model_fn = model_fn_in(model_fn)
    base = _stored_params(stored, has_others=bool(given))
    merged = {**base, **plain(given)}
    merged["model"] = {**base.get("model", {}), **plain(given.get("model", {}))}
    if stored_lora := base.get("model", {}).get(LORA_KEY):
        merged["model"][LORA_KEY], contradicted = over_stored(merged["model"][LORA_KEY], stored_lora)
        for key, (own, trained_with) in contradicted.items():
            log.warning("%s is %s, but %s was trained with %s.", key, own, stored.path, trained_with)

    name = None if model_fn else model_name(stored, merged["model"])
    spec = ModelSpec.of(model_fn or model_folder(str(name)).module("model").build_model)
    if isinstance(stored, Foreign) and stored.kind == "hugging_face":
        merged["model"] = _hugging_face_keys(spec, stored) | merged["model"]
    lora = read_lora(merged["model"], given.problems)
    given.problems.raise_errors()
    with torch.random.fork_rng(devices=[]):
        # A user's model may draw tensors that its checkpoint does not hold, so only ours skip their draws.
        with SkipDraws() if name else torch.device("cpu"):
            model = spec.build(Params(merged | (_without_data(base, given) if name else {}), given.problems))
        add_lora(model, lora, ModelOffer.of(model).vendor_classes)

    convert = partial(_without_other_heads, model)
    weights = with_base(stored, convert, lora_base) if isinstance(stored, Checkpoint) else convert(stored)
    if lora_base and not isinstance(weights, WithBase):
        log.info("%s has no LoRA base, so lora_base has no effect.", stored.path)
    try:
        load_weights(model, weights)
    except WeightsDiffer as error:
        fix = (
            "Give params that fit them." if given else "The weights do not match their own settings: fetch them again."
        )
        fix = "Name the code that made them." if model_fn else fix
        raise InputError(f"{error.problem} {fix}") from error
    return Opened(model.eval(), merged, weights)


def verify_base(checkpoint: Checkpoint, lora_base: str | None = None) -> bool:
    """Check a LoRA checkpoint's base against its fingerprint. False if that needs the user's own code."""
    try:
        spec = ModelSpec.of(model_folder(model_name(checkpoint, {})).module("model").build_model)
    except InputError:
        spec = None

    def convert(foreign: Foreign) -> Converted:
        if spec is None:
            raise _NeedsOwnCode
        return converted(foreign, str(spec.class_name), spec.conversion, None)

    try:
        with_base(checkpoint, convert, lora_base).verify()
    except _NeedsOwnCode:
        return False
    return True


class _NeedsOwnCode(Exception):
    """Only a model's code says what its weights are called in other formats."""


def _given_params(params: Source | None) -> Params:
    if params is None:
        return Params()
    return as_params(params, "model") if isinstance(params, Mapping) else load_params(params)


def _without_data(stored: Mapping[str, Any], given: Params) -> dict[str, Any]:
    """The stored data sections without their folders, whose content today must not change the model."""
    names = [name for name in stored if name.endswith("_input") and name not in given]
    sections = {name: stored[name][0] if isinstance(stored[name], list) else stored[name] for name in names}
    return {name: section | {"data_dir": None, "mixture": None} for name, section in sections.items()}


def _stored_params(stored: Checkpoint | Foreign, has_others: bool) -> dict[str, Any]:
    if isinstance(stored, Checkpoint):
        return stored.params
    if stored.kind == "hugging_face":
        return {}
    if not (stored.config or has_others):
        raise InputError(
            f"{stored.path} does not hold its params, as no 1.x checkpoint does. Pass the params file too."
        )
    return plain(load_params(stored.config))


def _hugging_face_keys(spec: ModelSpec, stored: Foreign) -> dict[str, Any]:
    if not (theirs := StoredModel.of(stored, spec.conversion).settings):
        folder = Path(inspect.getfile(spec.model_fn)).parent
        raise InputError(f"{folder} cannot take the Hugging Face model {stored.path}.")
    return {key: value for key, value in theirs.items() if spec.config is None or key in spec.config.model_fields}


def _without_other_heads(model: nn.Module, stored: Foreign) -> Converted:
    """Another task's head may come along, and is not needed."""
    offer = ModelOffer.of(model)
    weights = converted(stored, type(model).__name__, offer.conversion, offer.config)
    own = model.state_dict().keys()
    weights.shapes = {
        name: shape for name, shape in weights.shapes.items() if name in own or not name.startswith(offer.head_prefixes)
    }
    return weights
