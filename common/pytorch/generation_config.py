"""A Hugging Face model's `generation_config.json`: where its text stops, how it is sampled, and what it may not say."""

import json
import math
from collections.abc import Mapping
from typing import Any, Self

import torch
from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveFloat, ValidationError
from torch import Tensor

from modelzoo.common.pytorch.generation import NextLogits
from modelzoo.errors import InputError

GENERATION_CONFIG = "generation_config.json"

# Settings that change transformers' text and that we lack, each with the value at which it does nothing.
_UNSUPPORTED: dict[str, object] = {
    "num_beams": 1,
    "num_beam_groups": 1,
    "num_return_sequences": 1,
    "penalty_alpha": 0,
    "dola_layers": None,
    "guidance_scale": 1,
    "constraints": None,
    "force_words_ids": None,
    "sequence_bias": None,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "exponential_decay_length_penalty": None,
    "stop_strings": None,
    "max_time": None,
    "token_healing": False,
    "watermarking_config": None,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "top_h": None,
}
_ONLY_IN_SAMPLING = ("typical_p", "epsilon_cutoff", "eta_cutoff", "top_h")
_TOKEN_KEYS = ("bos_token_id", "eos_token_id", "decoder_start_token_id")

TokenIds = NonNegativeInt | list[NonNegativeInt]


class GenerationConfig(BaseModel):
    """The settings, under transformers' names and with its meanings. Lengths count the prompt unless they say `new`."""

    model_config = ConfigDict(extra="allow", frozen=True, defer_build=True)

    bos_token_id: int | None = None
    decoder_start_token_id: NonNegativeInt | None = None
    eos_token_id: int | list[int] = []
    max_new_tokens: NonNegativeInt | None = None
    max_length: NonNegativeInt | None = None
    min_new_tokens: NonNegativeInt | None = None
    min_length: NonNegativeInt = 0
    do_sample: bool | None = None
    temperature: float = 1.0
    top_k: NonNegativeInt = 50
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: PositiveFloat = 1.0
    no_repeat_ngram_size: NonNegativeInt = 0
    bad_words_ids: list[list[NonNegativeInt]] = []
    suppress_tokens: list[NonNegativeInt] = []
    begin_suppress_tokens: list[NonNegativeInt] = []
    forced_bos_token_id: NonNegativeInt | None = None
    forced_eos_token_id: TokenIds = []

    @classmethod
    def from_assets(cls, assets: Mapping[str, str], source: str) -> Self:
        stored = json.loads(assets.get(GENERATION_CONFIG, "{}"))
        try:
            return cls.model_validate({key: value for key, value in stored.items() if value is not None})
        except ValidationError as error:
            key = error.errors()[0]["loc"][0]
            raise InputError(
                f"In the {GENERATION_CONFIG} of {source}, {key} cannot be {stored[key]!r}. Mend it."
            ) from error

    def without_rules(self) -> Self:
        """Only the tokens that start and stop a text."""
        return type(self)(**{key: getattr(self, key) for key in _TOKEN_KEYS})

    def stop_ids(self, tokenizers_eos: int | None) -> list[int]:
        """Every token that ends a text: the model's own, or if it states none, the tokenizer's."""
        return _as_list(self.eos_token_id) or ([] if tokenizers_eos is None else [tokenizers_eos])

    def defaults(self, prompt_length: int, asks_to_sample: bool) -> dict[str, float]:
        """The length and the sampling that the model states, by the names of `generate`'s flags."""
        stated: dict[str, float] = {}
        if self.max_new_tokens is not None:
            stated["max_new_tokens"] = self.max_new_tokens
        elif self.max_length is not None:
            stated["max_new_tokens"] = self.max_length - prompt_length
        if self.do_sample:
            stated |= {"temperature": self.temperature, "top_k": self.top_k, "top_p": self.top_p}
        elif self.do_sample is False and not asks_to_sample:
            stated["temperature"] = 0
        return stated

    def unsupported(self, samples: bool) -> list[str]:
        """The settings that are on and that we cannot apply, as `key: value`."""
        others = self.model_extra or {}
        keys = [key for key in _UNSUPPORTED if samples or key not in _ONLY_IN_SAMPLING]
        return [f"{key}: {others[key]}" for key in keys if others.get(key, _UNSUPPORTED[key]) != _UNSUPPORTED[key]]

    def constrained(self, next_logits: NextLogits, max_new_tokens: int, stop_ids: list[int]) -> NextLogits:
        """The same function with the rules applied to its logits. Its first call must be given the whole prompt."""
        seen: list[Tensor] = []

        def with_rules(tokens: Tensor) -> Tensor:
            seen.append(tokens)
            logits, text, written = next_logits(tokens), torch.cat(seen, 1).long(), len(seen) - 1
            if self.repetition_penalty != 1:
                scores = logits.gather(1, text)
                penalised = torch.where(scores < 0, scores * self.repetition_penalty, scores / self.repetition_penalty)
                logits = logits.scatter(1, text, penalised)
            for row, ids in enumerate(text.tolist()):
                if forced := self._forced(len(ids), is_last=written == max_new_tokens - 1):
                    logits[row] = -math.inf
                    logits[row, forced] = 0
                elif banned := [index for index in self._banned(ids, written, stop_ids) if index < logits.shape[1]]:
                    logits[row, banned] = -math.inf
            return logits

        return with_rules

    def _forced(self, length: int, is_last: bool) -> list[int]:
        if is_last and self.forced_eos_token_id != []:
            return _as_list(self.forced_eos_token_id)
        return [self.forced_bos_token_id] if length == 1 and self.forced_bos_token_id is not None else []

    def _banned(self, ids: list[int], written: int, stop_ids: list[int]) -> list[int]:
        """The tokens that may not follow `ids`, of which the last `written` are new."""
        banned = list(self.suppress_tokens)
        first_was_forced = len(ids) - written == 1 and self.forced_bos_token_id is not None
        if written == int(first_was_forced):
            banned += self.begin_suppress_tokens
        if len(ids) < self.min_length if self.min_new_tokens is None else written < self.min_new_tokens:
            banned += stop_ids
        phrases = [words for words in self.bad_words_ids if words and not (len(words) == 1 and words[0] in stop_ids)]
        if size := self.no_repeat_ngram_size:
            phrases += [ids[start : start + size] for start in range(len(ids) - size + 1)]
        return banned + [last for *start, last in phrases if not start or ids[-len(start) :] == start]


def generation_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """The settings in a model's `config.json`, where they were kept before they had a file of their own."""
    keys = (*GenerationConfig.model_fields, *_UNSUPPORTED)
    unchosen = {"max_length": 20, "do_sample": False}  # transformers once wrote its defaults into every config
    return {key: config[key] for key in keys if config.get(key) not in (None, unchosen.get(key))}


def within_vocabulary(settings: Mapping[str, Any], vocab_size: int | None) -> dict[str, Any]:
    """Without the start or stop ids that no token has. A small GPT-2 is often saved with those of the real one."""
    outside = [
        key for key in _TOKEN_KEYS if isinstance(settings.get(key), int) and settings[key] >= (vocab_size or math.inf)
    ]
    return {key: value for key, value in settings.items() if key not in outside}


def with_stop_token(assets: Mapping[str, str], eos_id: int | None) -> dict[str, str]:
    """The assets of a model that is being trained to end its texts with this token, beside any that it had."""
    settings = json.loads(assets.get(GENERATION_CONFIG, "{}"))
    stop_ids = _as_list(settings.get("eos_token_id", []))
    if eos_id is None or not stop_ids or eos_id in stop_ids:
        return dict(assets)
    return {**assets, GENERATION_CONFIG: json.dumps(settings | {"eos_token_id": [*stop_ids, eos_id]})}


def _as_list(ids: int | list[int] | None) -> list[int]:
    return ids if isinstance(ids, list) else [] if ids is None else [ids]
