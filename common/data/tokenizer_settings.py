"""What transformers' files beside a tokenizer change in it, so that we get the ids that transformers gets."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, normalizers, pre_tokenizers

from modelzoo.common import hub
from modelzoo.common.text_files import TextFile
from modelzoo.errors import InputError

# These classes take tokenizer.json as it is. The others build its parts again from the settings.
_GENERIC_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")
_BERT_SETTINGS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_ROLE_KEYS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_EXTRA_KEYS = ("additional_special_tokens", "extra_special_tokens")
# They change nothing in a tokenizer.json, so they travel beside it: to preprocessing, and with a model to its export.
_CARRIED = (
    "model_max_length",
    "padding_side",
    "truncation_side",
    "model_input_names",
    "add_bos_token",
    "clean_up_tokenization_spaces",
    "split_special_tokens",
    "chat_template",
)
SETTINGS = "tokenizer_settings.json"  # the asset that carries them
CHAT_TEMPLATE = "chat_template.jinja"  # as a file or an asset, it wins over the settings' own
_TOOL_USE_TEMPLATE = "additional_chat_templates/tool_use.jinja"
_LLAMA_CLASSES = ("LlamaTokenizer", "LlamaTokenizerFast", "CodeLlamaTokenizer", "CodeLlamaTokenizerFast")
_GPT2_END = "<|endoftext|>"
MAX_TEMPLATE_CHARS = 1 << 20


def read_settings(folder: hub.Folder) -> dict[str, Any]:
    """`tokenizer_config.json`, with what other releases of transformers keep in files of their own."""
    settings = folder.read_json("tokenizer_config.json") | _template_files(folder)
    if (
        settings.get("tokenizer_class") in _LLAMA_CLASSES
        and folder.read_json("config.json").get("model_type") == "mistral"
    ):
        settings["tokenizer_class"] = "TokenizersBackend"  # transformers goes by the model's type here
    if "added_tokens_decoder" in settings:
        return settings
    settings |= folder.read_json("special_tokens_map.json")
    if added := folder.read_json("added_tokens.json"):
        settings["added_tokens_decoder"] = {str(index): {"content": text} for text, index in added.items()}
    return settings


def _template_files(folder: hub.Folder) -> dict[str, Any]:
    if (default := folder.find(CHAT_TEMPLATE)) is None:
        return {}
    if (tool_use := folder.find(_TOOL_USE_TEMPLATE)) is None:
        return {"chat_template": read_template(default)}
    paths = {"default": default, "tool_use": tool_use}
    return {"chat_template": [{"name": name, "template": read_template(path)} for name, path in paths.items()]}


def read_template(path: Path) -> str:
    return TextFile(path).text(MAX_TEMPLATE_CHARS)


def single_template(setting: Any) -> str | None:
    """The setting `chat_template` as one template. Of named ones, transformers takes `tool_use` if there are tools."""
    if isinstance(setting, list):
        setting = {entry.get("name"): entry.get("template") for entry in setting if isinstance(entry, dict)}
    named = setting if isinstance(setting, dict) else {"default": setting}
    default, tool_use = named.get("default"), named.get("tool_use")
    if not isinstance(default, str):
        return None
    if not isinstance(tool_use, str):
        return default
    # Jinja drops a template's last newline, and `+` keeps it from trimming the white space beside a tag.
    default, tool_use = default.removesuffix("\n"), tool_use.removesuffix("\n")
    return "{% if tools is none +%}" + default + "{%+ else +%}" + tool_use + "{%+ endif %}"


def token_variables(settings: Mapping[str, Any], ours: Mapping[str, str]) -> dict[str, str]:
    """The special tokens that transformers gives a chat template, where they differ from `ours`."""
    name = settings.get("tokenizer_class")
    denied = (key for key in ours if (key in settings or name in _GENERIC_CLASSES) and not settings.get(key))
    variables = dict.fromkeys(denied, "")
    is_original_gpt2 = not name and "eos_token" not in settings and ours.get("eos_token") == _GPT2_END
    if "bos_token" not in settings and (is_original_gpt2 or str(name).startswith("GPT2")):
        variables["bos_token"] = _GPT2_END
    return variables


def carried_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    older = {"model_max_length": settings["max_len"]} if "max_len" in settings else {}
    return older | {key: settings[key] for key in _CARRIED if key in settings}


def token_text(token: Any) -> str | None:
    """A token is saved as its text, or as an object that also has its flags."""
    return token.get("content") if isinstance(token, dict) else token


def with_settings(definition: str, settings: Mapping[str, Any], source: str) -> str:
    """The text of a tokenizer.json, changed as the settings say."""
    try:
        tokenizer = tokenizers.Tokenizer.from_str(definition)
    except Exception as error:  # the library raises nothing narrower
        raise InputError(f"The tokenizer {source} is not a valid tokenizer.json: {error}") from error
    try:
        if settings.get("tokenizer_class") not in _GENERIC_CLASSES:
            _set_text_handling(tokenizer, settings)
        _add_tokens(tokenizer, settings, source)
    except (TypeError, KeyError, AttributeError) as error:
        raise InputError(
            f"The tokenizer's settings in {source} are not as transformers writes them ({error}). Fetch them again."
        ) from error
    return tokenizer.to_str()


def _set_text_handling(tokenizer: tokenizers.Tokenizer, settings: Mapping[str, Any]) -> None:
    if isinstance(tokenizer.normalizer, normalizers.BertNormalizer):
        for key in _BERT_SETTINGS.keys() & settings.keys():
            setattr(tokenizer.normalizer, _BERT_SETTINGS[key], settings[key])
    if settings.get("tokenizer_class") in _LLAMA_CLASSES and getattr(tokenizer.model, "byte_fallback", False):
        # Older files put a space after every special token, which changes the ids of a chat.
        scheme = "always" if settings.get("legacy") and not settings["tokenizer_class"].startswith("Code") else "first"
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    if (prefix_space := settings.get("add_prefix_space")) is None:
        return
    whole: Any = tokenizer.pre_tokenizer
    for part in list(whole) if type(whole).__name__ == "Sequence" else [whole]:
        if isinstance(part, pre_tokenizers.ByteLevel):
            part.add_prefix_space = prefix_space
        elif isinstance(part, pre_tokenizers.Metaspace) and not prefix_space:
            part.prepend_scheme = "never"


def _add_tokens(tokenizer: tokenizers.Tokenizer, settings: Mapping[str, Any], source: str) -> None:
    """Add the tokens that the settings list and the tokenizer lacks. Those with an id must get that id."""
    named = [settings.get(key) for key in _ROLE_KEYS]
    for key in _EXTRA_KEYS:
        extra = settings.get(key) or []
        named += extra.values() if isinstance(extra, dict) else extra
    special = [text for text in map(token_text, named) if text]
    present = {token.content for token in tokenizer.get_added_tokens_decoder().values()}

    listed = settings.get("added_tokens_decoder") or {}
    for index in sorted(listed, key=int):
        text = listed[index]["content"]
        if text not in present:
            flags = {"special": text in special, "normalized": text not in special}
            flags |= {flag: listed[index][flag] for flag in _TOKEN_FLAGS if flag in listed[index]}
            tokenizer.add_tokens([AddedToken(text, **flags)])
        if (found := tokenizer.token_to_id(text)) != int(index):
            raise InputError(
                f"The settings in {source} give the added token {text!r} the id {index}, and its vocabulary gives it "
                f"{found}. The files do not belong together: load the tokenizer in transformers, and save it again."
            )
    tokenizer.add_special_tokens([text for text in dict.fromkeys(special) if tokenizer.token_to_id(text) is None])
