"""The keys of `model.lora_params`."""

from typing import Any

from pydantic import field_validator

from modelzoo.common.params.problems import Problems
from modelzoo.common.params.section import Above0, Count, Probability, Section
from modelzoo.common.params.view import plain

LORA_KEY = "lora_params"


class LoraConfig(Section):
    """One mapping of `model.lora_params`. Of a list of them, a layer takes the first that selects it."""

    r: Count = 0
    """The adapters' rank. With 0 the selected layers get none."""
    alpha: Above0 = 1
    """The update is scaled by `alpha / r`."""
    dropout: Probability = 0.0
    """On an adapter's input. Embeddings have none."""
    target_modules: list[str] | None = None
    """Names such as `q_proj`, of which one must match, or class names, which all must. Null: every linear layer and embedding."""
    modules_to_save: list[str] = []
    """Names of modules that are trained whole. A new head and a grown token table are, without being named."""
    merge_weights: bool = False
    """No effect: evaluation computes the same without merging, and `modelzoo convert` merges."""
    fan_in_fan_out: bool = False
    """The selected layers are your own, and store their weight as [in, out]."""

    @field_validator("target_modules", "modules_to_save", mode="before")
    @classmethod
    def _one_name(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value


def read_lora(model_section: dict[str, Any], problems: Problems) -> tuple[LoraConfig, ...]:
    """The mappings of `lora_params`, which are none if LoRA is off. Mistakes join `problems`."""
    value, path = plain(model_section).get(LORA_KEY), ("model", LORA_KEY)
    if not value:
        return ()
    entries = value if isinstance(value, list) else [value]
    if not all(isinstance(entry, dict) for entry in entries):
        problems.error_at(path, f"expected a mapping such as {{r: 8, alpha: 16}}, or a list of them, got {value!r}.")
        return ()
    paths = [(*path, index) for index in range(len(entries))] if isinstance(value, list) else [path]
    checked = [LoraConfig.check(entry, own, problems) for entry, own in zip(entries, paths, strict=True)]
    configs = tuple(filter(None, checked))
    if any(config.merge_weights for config in configs):
        problems.no_effect.append(f"model.{LORA_KEY}.merge_weights (the results are the same without)")
    return configs


def meaning_of(lora_params: Any) -> list[dict[str, Any]]:
    """What the value says of the adapters' places and scale, however it is spelt. Stored adapters depend on only that."""

    def value_of(entry: dict[str, Any], key: str) -> Any:
        value = entry.get(key, LoraConfig.model_fields[key].default)
        if key != "target_modules" or not value:
            return value
        return sorted(map(str, value)) if isinstance(value, list) else [value]

    entries = lora_params if isinstance(lora_params, list) else [lora_params] if lora_params else []
    keys = ("r", "alpha", "target_modules", "fan_in_fan_out")
    return [{key: value_of(entry, key) for key in keys} for entry in entries if isinstance(entry, dict)]


def over_stored(own: Any, stored: Any) -> tuple[Any, dict[str, tuple[Any, Any]]]:
    """The user's `lora_params`, completed from those of stored adapters.

    Also returns where the two disagree: by the key's path, the user's value and the stored one.
    """
    if not (own and isinstance(own, dict) and isinstance(stored, dict)):
        return own, {} if meaning_of(own) == meaning_of(stored) else {f"model.{LORA_KEY}": (own, stored)}
    (ours,), (theirs,) = meaning_of(stored | own), meaning_of(stored)
    return stored | own, {
        f"model.{LORA_KEY}.{key}": (ours[key], theirs[key]) for key in ours if ours[key] != theirs[key]
    }
