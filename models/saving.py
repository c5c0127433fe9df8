"""Writing an opened model as one of our checkpoints, or as a folder that transformers loads."""

import json
import shutil
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from modelzoo.common.checkpoints import file
from modelzoo.common.data.tokenizer import Tokenizer
from modelzoo.common.model_spec import ModelOffer
from modelzoo.console import log
from modelzoo.errors import InputError
from modelzoo.files import write_json, write_text
from modelzoo.models.loading import Opened


def write_checkpoint(opened: Opened, assets: dict[str, str], path: Path) -> None:
    """The weights alone: a run starts from them at step 0."""
    model = opened.model
    state = {"params": opened.params, "assets": file.pack_assets(assets), "run": {"code": type(model).__module__}}
    path.parent.mkdir(parents=True, exist_ok=True)
    file.write(path, *file.collect(model.state_dict(keep_vars=True), state))


def write_hugging_face(opened: Opened, assets: dict[str, str], folder: Path) -> None:
    model = opened.model
    conversion = ModelOffer.of(model).conversion
    if not (conversion and conversion.hugging_face and conversion.to_config):
        raise InputError(f"transformers has no counterpart of {type(model).__name__}. For our format, end DST in .mdl.")
    tensors: dict[str, Any] = {}
    refusal = None
    for name, weight in model.named_parameters():  # a tied weight comes once, as transformers wants
        try:
            tensors |= conversion.hugging_face.theirs(name, weight.detach().clone())
        except InputError as error:
            refusal = refusal or error
    config = conversion.to_config(model, tensors)  # its refusal names the key, so it goes first
    if refusal:
        raise refusal
    config |= {"model_type": conversion.model_type, "dtype": "float32"}
    if labels := json.loads(assets.get("labels.json", "[]")):
        config |= {"id2label": dict(enumerate(labels)), "label2id": {label: i for i, label in enumerate(labels)}}

    partial = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        if "tokenizer.json" in assets:
            config |= _write_tokenizer(Tokenizer.from_assets(assets), conversion.model_type, partial)
        else:
            log.warning("The source has no tokenizer, so the folder has none. Add one with --tokenizer.")
        write_json(partial / "config.json", config)
        save_file(tensors, partial / "model.safetensors", {"format": "pt"})
        partial.replace(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _write_tokenizer(tokenizer: Tokenizer, model_type: str | None, folder: Path) -> dict[str, Any]:
    """Returns the token ids that belong in config.json."""
    from tokenizers.processors import TemplateProcessing

    settings: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast", **tokenizer.config}
    eos, backend = tokenizer.roles.get("eos"), type(tokenizer.backend).from_str(tokenizer.definition)
    ids = {
        "eos_token_id": eos,
        "bos_token_id": eos if model_type == "gpt2" else None,
        "pad_token_id": tokenizer.roles.get("pad"),
    }
    settings["model_input_names"] = ["input_ids", *["token_type_ids"] * (model_type == "bert"), "attention_mask"]
    if model_type == "t5" and eos is not None:
        ids |= {"decoder_start_token_id": tokenizer.decoder_start_id, "pad_token_id": tokenizer.pad_id}
        settings.setdefault("pad_token", settings["eos_token"])
        end = [(settings["eos_token"], eos)]
        backend.post_processor = TemplateProcessing(["$A", end[0][0]], ["$A", end[0][0], "$B", end[0][0]], end)
    write_text(folder / "tokenizer.json", backend.to_str())
    write_json(folder / "tokenizer_config.json", settings)
    return ids
