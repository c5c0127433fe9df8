"""Turning an opened LoRA model into a plain one that computes the same."""

from dataclasses import replace
from typing import Any

from modelzoo.common.model_spec import ModelOffer
from modelzoo.common.params.lora import LORA_KEY
from modelzoo.common.pytorch.lora import adapters_of, merge_lora
from modelzoo.console import log
from modelzoo.errors import InputError, count
from modelzoo.models.loading import Opened


def merged(opened: Opened) -> Opened:
    """The model is changed in place. One without LoRA is returned as it is."""
    if not opened.params["model"].get(LORA_KEY):
        return opened
    model: Any = opened.model
    section = {key: value for key, value in opened.params["model"].items() if key != LORA_KEY}
    adapters = len(adapters_of(model))
    if untied := merge_lora(model):
        keys = _keys_that_untie(model, untied[0])
        section |= keys
        model.config = model.config.model_copy(update=keys)
        log.info("The token table and the head now differ, so the merged model has share_embedding_weights: false.")
    log.info("Merged %s into the weights.", count(adapters, "LoRA adapter"))
    return replace(opened, params=opened.params | {"model": section})


def _keys_that_untie(model: Any, weight: str) -> dict[str, bool]:
    offer = ModelOffer.of(model)
    config, conversion = offer.config, offer.conversion
    tables = conversion.architecture.token_tables if conversion and conversion.architecture else ()
    if not (weight.startswith(tables) and getattr(config, "share_embedding_weights", False)):
        raise InputError(
            f"{weight} is tied to another layer's weight, which merging its adapter would change too, and the model has "
            "no key that unties them. Use the checkpoint as it is: it needs no merging to be loaded."
        )
    # Left unset, T5's scaling of its outputs follows the tying.
    keeps_scale = {"scale_decoder_outputs": True} if getattr(config, "scale_decoder_outputs", False) is None else {}
    return {"share_embedding_weights": False} | keeps_scale
