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
