"""Telling which reference model a source of weights, or a params file, belongs to."""

import re
from collections.abc import Mapping
from typing import Any

from modelzoo.common.checkpoints.file import Checkpoint
from modelzoo.common.checkpoints.foreign import Foreign
from modelzoo.common.checkpoints.stored_model import StoredModel
from modelzoo.common.params import Params
from modelzoo.common.params.problems import ParamsError
from modelzoo.console import log
from modelzoo.errors import InputError, nearest
from modelzoo.models.catalog import CATALOG, MODELS, model_folder

# For a file without `model.name`: the first of these models to have one of its keys, or to have its loader.
_SIGNS = {
    "unet": ("encoder_filters", ""),
    "t5": ("d_model|src_vocab_size", "T5|Transformer"),
    "fc_mnist": ("depth|hidden_sizes|activation_fn", "MNIST"),
    "bert/qa": ("max_answer_length", "BertQA"),
    "bert/classifier": ("num_labels", "SST2|MNLI"),
    "bert/token_classifier": ("encoder_output_dropout_rate|include_padding_in_loss", "BertTokenClassifier"),
    "bert": ("disable_nsp|mlm_loss_weight|encoder_nonlinearity", "Bert"),
    "gptj": ("residual_dropout_rate|use_untied_layer_norm", ""),
    "llama": ("attention_(module|inner_dim|sliding_window_length)|rope_theta|pos_scaling_.*", ""),
    "gpt2": ("nonlinearity|use_bias_in_output|loss_scaling", "Gpt"),
}
_KEYS_OF_OTHER_MODELS = "patch_size|image_size|num_diffusion_steps|image_model|text_model|image_model_list"
_GPT2_RELATIVES = ("bloom", "btlm", "jais", "santacoder", "starcoder")  # its network, with some keys of their own
_HOW_TO_PORT = "To port it, copy the nearest model with `modelzoo new DIR --from NAME`, edit that, and add --model DIR."


def model_name(source: Checkpoint | Foreign, section: Mapping[str, Any]) -> str:
    """The reference model that these weights belong to. `section` is their `model` section."""
    if isinstance(source, Checkpoint):
        code = source.state("run", "code") or ""
        if not code.startswith("modelzoo.models."):
            raise InputError(
                f"{source.path} was made by your own code. Name its folder or script: model_fn= in Python, or --model PATH."
            )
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
    if named := _named_model(section):
        return named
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


def _named_model(section: Mapping[str, Any]) -> str | None:
    named = str(section.get("name")).lower().removesuffix("model")
    named = {"gptneox": "gpt-neox", "gpt-j": "gptj"}.get(named, named)
    return _as_it_runs(named, section) if named in CATALOG else None


def _as_it_runs(name: str, section: Mapping[str, Any]) -> str:
    """The vendor's Llama is its GPT-2 with other keys, so a file that sets no rotary positions means GPT-2."""
    is_gpt2 = name in ("llama", "mistral") and str(section.get("position_embedding_type")).lower() != "rotary"
    return "gpt2" if is_gpt2 else name


def model_of_params(params: Params) -> str:
    """The reference model that a params file names, or else the one that its keys imply."""
    section, problems = params["model"], params.problems
    if (named := _named_model(section)) and named in MODELS:
        return named
    if section.get("name") is not None:
        raise ParamsError([problems.problem_at(("model", "name"), _lacking(str(section["name"])))])

    loaders = (params.get(name) for name in ("train_input", "eval_input"))
    processor = next(
        (str(one["data_processor"]) for one in loaders if isinstance(one, dict) and one.get("data_processor")), ""
    )
    if foreign := [key for key in section if re.fullmatch(_KEYS_OF_OTHER_MODELS, str(key))]:
        cause = f"{foreign[0]} belongs to a model that modelzoo lacks; it has {', '.join(MODELS)}. {_HOW_TO_PORT}"
        raise ParamsError([problems.problem_at(("model", foreign[0]), cause)])
    for name, (keys, processors) in _SIGNS.items():
        if any(re.fullmatch(keys, str(key)) for key in section) or (processors and re.match(processors, processor)):
            name = _as_it_runs(name, section)
            log.info(
                "The file names no model, and its keys are those of %s. For another, add --set model.name=NAME.", name
            )
            return name
    problems.raise_errors()  # a file that is laid out wrongly has no keys to go by
    fix = f"Set model.name to one of {', '.join(MODELS)}, or name your own with --model DIR."
    raise ParamsError([problems.problem_at(("model",), f"the file names no model, and its keys imply none. {fix}")])


def _lacking(name: str) -> str:
    if name.lower() in _GPT2_RELATIVES:
        return f"modelzoo has no {name}. It is GPT-2's network with further options, so try --set model.name=gpt2. {_HOW_TO_PORT}"
    if match := nearest(name, MODELS):
        return f"modelzoo has no model {name!r}. Did you mean '{match}'? If not: {_HOW_TO_PORT}"
    return f"modelzoo has no model {name!r}; it has {', '.join(MODELS)}. {_HOW_TO_PORT}"
