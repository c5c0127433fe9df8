"""The reference models and their shipped params files. A new model is a folder, and a line in `CATALOG`."""

import os
from pathlib import Path
from typing import NamedTuple

import modelzoo
from modelzoo.common.model_folder import ModelFolder
from modelzoo.errors import InputError, suggest


class Entry(NamedTuple):
    """How a reference model is listed, and how other people's weights are recognised as its own."""

    about: str
    code: str | None = None  # the folder, for a configuration of another model
    hugging_face: str | None = None  # a regular expression over the names of transformers' classes
    vendor: tuple[str, str] | None = None  # part of a weight's name, and a regular expression for its own keys
    runs: bool = True  # or else it is only loaded and converted


_BERTS = "(Bert|Roberta|XLMRoberta|DistilBert)"
# Where several entries match the vendor's weights, the first that names a key wins.
CATALOG = {
    "fc_mnist": Entry("a fully connected network for digits", vendor=("fc_layers", "")),
    "bert": Entry("BERT pre-training", hugging_face=f"{_BERTS}For(PreTraining|MaskedLM)", vendor=("bert_encoder", "")),
    "bert/classifier": Entry(
        "BERT for classification or regression",
        hugging_face=f"{_BERTS}ForSequenceClassification",
        vendor=("bert.", "num_labels"),
    ),
    "bert/token_classifier": Entry(
        "BERT for tagging words", hugging_face=f"{_BERTS}ForTokenClassification", vendor=("bert.", "num_classes")
    ),
    "bert/qa": Entry(
        "BERT for extractive question answering", hugging_face=f"{_BERTS}ForQuestionAnswering", vendor=("bert.", "")
    ),
    "bert/encoder": Entry("BERT's encoder with no head", hugging_face=f"{_BERTS}Model", runs=False),
    "gpt2": Entry("GPT-2", hugging_face="GPT2(LMHead)?Model", vendor=("transformer_decoder", "")),
    "gpt3": Entry("GPT-3 and Cerebras-GPT, as configurations of gpt2", code="gpt2"),
    "gptj": Entry(
        "GPT-J",
        hugging_face="GPT(J|NeoX)(ForCausalLM|Model)",
        vendor=("transformer_decoder", "residual_dropout_rate|use_untied_layer_norm"),
    ),
    "gpt-neox": Entry("GPT-NeoX and Pythia, as configurations of gptj", code="gptj"),
    "llama": Entry(
        "Llama",
        hugging_face="(?i:Llama|Mistral)(ForCausalLM|Model)",
        vendor=("transformer_decoder", "attention_(module|inner_dim|sliding_window_length)|rope_theta|pos_scaling_.*"),
    ),
    "mistral": Entry("Mistral, as a configuration of llama", code="llama"),
    "t5": Entry(
        "T5", hugging_face="T5(ForConditionalGeneration|WithLMHeadModel|Model)", vendor=("decoder_embeddings", "")
    ),
    "transformer": Entry("the original Transformer, as a configuration of t5", code="t5"),
    "unet": Entry("UNet for 2-D and 3-D segmentation", vendor=("unet_blocks", "")),
}
MODELS = {name: entry.about for name, entry in CATALOG.items() if entry.runs}
FORKABLE = [name for name, entry in CATALOG.items() if "/" not in name and not entry.code]
_ROOT = Path(modelzoo.__file__).parent


def model_folder(name: str) -> ModelFolder:
    if name not in CATALOG:
        raise InputError(f"There is no model {name!r}. {suggest(name, MODELS)}")
    return ModelFolder(_ROOT / "models" / (CATALOG[name].code or name))


def find_model(name: str | os.PathLike[str]) -> ModelFolder:
    """A reference model by its name, or else a user's folder."""
    if isinstance(name, str) and name in MODELS:
        return model_folder(name)
    if not Path(name).expanduser().exists():
        raise InputError(f"There is no model or folder {os.fspath(name)!r}. {suggest(os.fspath(name), MODELS)}")
    if Path(name).is_file() and Path(name).name not in ("run.py", "model.py"):
        raise InputError(
            f"{name} is a script, and not a model folder. Import its model, and call run_utils.run with that."
        )
    return ModelFolder(Path(name))


def shipped_params(name: str) -> dict[str, Path]:
    return {path.stem: path for path in sorted((_ROOT / "configs" / name).glob("*.yaml"))}


def find_params(name: str, given: str) -> Path:
    """A file of the user's, or else a shipped one by name."""
    shipped = shipped_params(name)
    if Path(given).expanduser().is_file() or "/" in given:
        return Path(given)
    if (stem := given.removesuffix(".yaml")) not in shipped:
        raise InputError(f"There is no file {given}, and {name} ships no params of that name. {suggest(stem, shipped)}")
    return shipped[stem]
