"""The names of the reference models and of their shipped params files."""

from pathlib import Path

import modelzoo
from modelzoo.common.model_folder import ModelFolder
from modelzoo.errors import InputError, suggest

MODELS = {
    "fc_mnist": "a fully connected network for digits",
    "bert": "BERT pre-training",
    "bert/classifier": "BERT for classification or regression",
    "bert/token_classifier": "BERT for tagging words",
    "bert/qa": "BERT for extractive question answering",
    "gpt2": "GPT-2",
    "gpt3": "GPT-3 and Cerebras-GPT, as configurations of gpt2",
    "t5": "T5",
    "transformer": "the original Transformer, as a configuration of t5",
    "unet": "UNet for 2-D and 3-D segmentation",
}
_CODE_OF = {"gpt3": "gpt2", "transformer": "t5"}
_ROOT = Path(modelzoo.__file__).parent


def model_folder(name: str) -> ModelFolder:
    if name not in MODELS:
        raise InputError(f"There is no model {name!r}. {suggest(name, MODELS)}")
    return ModelFolder(_ROOT / "models" / _CODE_OF.get(name, name))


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
