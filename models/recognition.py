"""Telling which reference model a source of weights belongs to."""

import re
from collections.abc import Mapping
from typing import Any

from modelzoo.common.checkpoints.file import Checkpoint
from modelzoo.common.checkpoints.foreign import Foreign
from modelzoo.common.checkpoints.stored_model import StoredModel
from modelzoo.errors import InputError
from modelzoo.models.catalog import CATALOG, model_folder


def model_name(source: Checkpoint | Foreign, section: Mapping[str, Any]) -> str:
    """The reference model that these weights belong to. `section` is their `model` section."""
    if isinstance(source, Checkpoint):
        code = source.state("run", "code") or ""
        if not code.startswith("modelzoo.models."):
            raise InputError(f"{source.path} was made by your own code. Name it: model_fn= in Python, or --model DIR.")
        return code.removeprefix("modelzoo.models.").removesuffix(".model").replace(".", "/")
    return _hugging_face_name(source) if source.kind == "hugging_face" else _vendor_name(source, section)


def _hugging_face_name(source: Foreign) -> str:
    model_type = source.config.get("model_type")
    conversions = {
        name: model_folder(name).module("model").build_model.conversion
        for name, entry in CATALOG.items()
        if entry.hugging_face
    }
    takers = [name for name, conversion in conversions.items() if conversion.for_model_type(model_type)]
    if not takers:
        types = (one.model_type for conversion in conversions.values() for one in (conversion, *conversion.relatives))
        supported = ", ".join(dict.fromkeys(types))
        raise InputError(f"{source.path} is a {model_type} model. Of Hugging Face's, {supported} are supported.")
    # Older configs do not name the class. A conversion with several tasks tells it from the weights.
    saved_class = StoredModel.of(source, conversions[takers[0]]).settings.get("saved_class", source.architecture)
    for name in takers:
        if not saved_class or re.fullmatch(CATALOG[name].hugging_face or "", saved_class):
            return name
    raise InputError(
        f"{source.path} is a {source.architecture}, which is unsupported. To start a run from the weights that it shares "
        f"with {takers[0]}, pass it as --checkpoint_path with --disable_strict_checkpoint_loading."
    )


def _vendor_name(source: Foreign, section: Mapping[str, Any]) -> str:
    named = str(section.get("name")).lower().removesuffix("model")
    if named in CATALOG:
        # The vendor's Llama is its GPT-2 with other keys, so a file that sets no rotary positions means GPT-2.
        is_gpt2 = named in ("llama", "mistral") and str(section.get("position_embedding_type")).lower() != "rotary"
        return "gpt2" if is_gpt2 else named
    weights = " ".join(source.shapes)
    signs = {name: entry.vendor for name, entry in CATALOG.items() if entry.vendor}
    keys = {
        name: key
        for name, (part, key) in signs.items()
        if part in weights and (not key or any(re.fullmatch(key, own) for own in section))
    }
    if not keys:
        raise InputError(
            f"{source.path} is none of the reference models. Name its code: model_fn= in Python, or --model DIR."
        )
    return max(keys, key=lambda name: bool(keys[name]))
