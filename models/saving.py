"""Writing an opened model as one of our checkpoints, or as a folder that transformers loads."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers.pre_tokenizers import ByteLevel
from tokenizers.processors import TemplateProcessing

from modelzoo.common.checkpoints import file
from modelzoo.common.checkpoints.conversion import Conversion
from modelzoo.common.data.chat_template import ChatTemplate
from modelzoo.common.data.tokenizer import Tokenizer
from modelzoo.common.model_spec import ModelOffer
from modelzoo.common.pytorch.generation_config import GENERATION_CONFIG, GenerationConfig
from modelzoo.console import log
from modelzoo.errors import InputError
from modelzoo.files import write_json, write_text
from modelzoo.models.exported_weights import MAX_SHARD_GB, their_weights, write_weights
from modelzoo.models.loading import Opened


def write_checkpoint(opened: Opened, assets: dict[str, str], path: Path) -> None:
    """The weights alone: a run starts from them at step 0."""
    model = opened.model
    state = {"params": opened.params, "assets": file.pack_assets(assets), "run": {"code": type(model).__module__}}
    path.parent.mkdir(parents=True, exist_ok=True)
    file.write(path, *file.collect(model.state_dict(keep_vars=True), state))


def write_hugging_face(
    opened: Opened, assets: dict[str, str], folder: Path, dtype: str = "float32", max_shard_gb: float = MAX_SHARD_GB
) -> None:
    model = opened.model
    conversion = export_conversion(model)
    assert conversion.to_config
    tensors, refusal = their_weights(model, conversion)
    config = conversion.to_config(model, tensors)  # its refusal names the key, so it goes first
    if refusal:
        raise refusal
    config |= {"model_type": conversion.model_type, "dtype": dtype}
    if "id2label" in config:  # the head may have more outputs than there are names
        config["id2label"] |= dict(zip(config["id2label"], json.loads(assets.get("labels.json", "[]")), strict=False))
        config["label2id"] = {label: index for index, label in config["id2label"].items()}

    with new_folder(folder) as partial:
        if "tokenizer.json" in assets:
            ids = write_tokenizer(assets, config, partial)
            config |= {key: index for key, index in ids.items() if config.get(key) is None}
        else:
            log.warning("The source has no tokenizer, so the folder has none. Add one with --tokenizer.")
        if ModelOffer.of(model).decoding:
            config |= _write_generation_config(assets, config, partial)
        write_json(partial / "config.json", config)
        write_weights(tensors, partial, dtype, max_shard_gb)


def export_conversion(model: Any) -> Conversion:
    """The one that writes this model for transformers."""
    conversion = ModelOffer.of(model).conversion
    if conversion and conversion.exported_type:
        conversion = conversion.for_model_type(conversion.exported_type(model.config))
    if not (conversion and conversion.hugging_face and conversion.to_config):
        raise InputError(f"transformers has no counterpart of {type(model).__name__}. For our format, end DST in .mdl.")
    return conversion


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yield a temporary folder that becomes `folder` only if the block finishes."""
    partial = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        partial.replace(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def write_tokenizer(assets: dict[str, str], config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Returns the token ids that belong in config.json."""
    tokenizer, model_type = Tokenizer.from_assets(assets), config["model_type"]
    backend = tokenizers.Tokenizer.from_str(tokenizer.definition)
    settings = tokenizer.settings | {
        "tokenizer_class": "PreTrainedTokenizerFast",
        **tokenizer.config,
    }
    settings.setdefault(
        "model_input_names", ["input_ids", *["token_type_ids"] * (model_type == "bert"), "attention_mask"]
    )
    is_tagger = "".join(config.get("architectures", ())).endswith("ForTokenClassification")
    if is_tagger and isinstance(backend.pre_tokenizer, ByteLevel):  # our taggers see a space before every word
        backend.pre_tokenizer.add_prefix_space = settings["add_prefix_space"] = True
    if _is_robertas(backend):  # only its own class takes `add_prefix_space` from a caller, as tagging needs
        settings |= {"tokenizer_class": "RobertaTokenizer", "add_prefix_space": backend.pre_tokenizer.add_prefix_space}
    eos = tokenizer.roles.get("eos")
    ids = {"eos_token_id": eos, "bos_token_id": tokenizer.roles.get("bos"), "pad_token_id": tokenizer.roles.get("pad")}
    if model_type == "gpt2":
        ids["bos_token_id"] = tokenizer.roles.get("bos", eos)
        if settings.pop("add_bos_token", False) and (bos := ids["bos_token_id"]) is not None:
            start = backend.id_to_token(bos)
            backend.post_processor = TemplateProcessing([start, "$A"], [start, "$A", start, "$B"], [(start, bos)])
    if model_type == "t5" and eos is not None:
        ids |= {"decoder_start_token_id": tokenizer.decoder_start_id, "pad_token_id": tokenizer.pad_id}
        end = settings["eos_token"]
        settings.setdefault("pad_token", end)
        backend.post_processor = TemplateProcessing(["$A", end], ["$A", end, "$B", end], [(end, eos)])
    write_text(folder / "tokenizer.json", backend.to_str())
    write_json(folder / "tokenizer_config.json", settings)
    return ids


def _is_robertas(backend: tokenizers.Tokenizer) -> bool:
    """Whether transformers' RobertaTokenizer, which keeps only the vocabulary of the file, builds the same tokenizer."""
    parts = (backend.model, backend.normalizer, backend.pre_tokenizer, backend.post_processor)
    return [type(part).__name__ for part in parts] == ["BPE", "NoneType", "ByteLevel", "RobertaProcessing"]


def _write_generation_config(assets: dict[str, str], config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The settings that came with the weights, with today's token ids. Returns the ids for config.json."""
    stored = json.loads(assets.get(GENERATION_CONFIG, "{}"))
    stored.pop("_from_model_config", None)  # which lets transformers make the file again from config.json
    ids = {key: index for key, index in config.items() if key.endswith("_token_id") and index is not None}
    if config.get("decoder_start_token_id", 0) is None:
        ids["decoder_start_token_id"] = 0
    stop_ids = GenerationConfig.from_assets(assets, "the model").stop_ids(ids.get("eos_token_id"))
    if (end_of_turn := _end_of_turn_id(assets)) is not None and end_of_turn not in stop_ids:
        stop_ids = [*stop_ids, end_of_turn]
    stops = {"eos_token_id": stop_ids if len(stop_ids) > 1 else stop_ids[0]} if stop_ids else {}
    write_json(folder / GENERATION_CONFIG, ids | stored | stops)
    return ids | stops


def _end_of_turn_id(assets: dict[str, str]) -> int | None:
    """The token that ends a reply in the chat template, if any. transformers stops there only if it is told to."""
    with suppress(InputError):  # there is no tokenizer, or its template does not render
        tokenizer = Tokenizer.from_assets(assets)
        return ChatTemplate(tokenizer).stop_id if tokenizer.chat_template else None
    return None
