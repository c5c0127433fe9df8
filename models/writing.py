"""Writing text with an opened model, as its tokenizer and its generation settings say."""

import inspect
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import nn

from modelzoo.common.data.chat_template import ChatError, ChatTemplate
from modelzoo.common.data.tokenizer import Tokenizer
from modelzoo.common.model_spec import ModelOffer
from modelzoo.common.pytorch.generation import Sampling, generate_tokens
from modelzoo.common.pytorch.generation_config import GenerationConfig
from modelzoo.console import log
from modelzoo.errors import InputError


class Prompt(NamedTuple):
    """A text as token ids, laid out for one model."""

    source: list[int]  # what an encoder reads, if the model has one
    start: list[int]  # what the decoder continues
    shown: list[int]  # the part of that which the user wrote
    stop_ids: tuple[int, ...] = ()  # tokens that end the reply, beside the model's own
    stop_text: str = ""  # an end-of-turn marker that is not one token


class Writer:
    """A model that has `decoding`, on a GPU if there is one. Without `keeps_rules` only its stop tokens apply."""

    def __init__(self, model: nn.Module, assets: Mapping[str, str], name: str, keeps_rules: bool = True) -> None:
        offer = ModelOffer.of(model)
        if offer.decoding is None:
            raise InputError(f"{type(model).__name__} does not write text. For its predictions, use --mode predict.")
        self._decoding, self._config = offer.decoding, offer.config
        self._has_encoder = bool(inspect.signature(offer.decoding).parameters)
        self.tokenizer = Tokenizer.from_assets(assets, name)
        self.tokenizer.backend.encode_special_tokens = False  # one typed in a prompt is meant
        generation = GenerationConfig.from_assets(assets, name)
        self.generation = generation if keeps_rules else generation.without_rules()
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        model.to(self._device)

    def prompt(self, text: str) -> Prompt:
        ids = self.encode(text)
        if self._has_encoder:  # which reads the prompt
            stated = (self.generation.decoder_start_token_id, getattr(self._config, "decoder_start_token_id", None))
            start = next((index for index in stated if index is not None), self.tokenizer.decoder_start_id)
            return Prompt([*ids, self.tokenizer.id_of("eos")], [start], [])
        return Prompt([], self.tokenizer.with_start(ids) or [self._empty_start()], ids)

    def chat_prompt(self, text: str, system: str | None = None) -> Prompt:
        """A user's turn in the chat template, which writes any start token itself, and the start of the reply."""
        if self._has_encoder:
            raise InputError("--chat is for decoders, and this model has an encoder. Leave it out.")
        template = ChatTemplate(self.tokenizer)
        if template.is_fallback:
            log.warning("%s has no chat template, so ChatML is used. It may not know chats.", self.tokenizer.name)
        turns = [{"role": "system", "content": system}] if system is not None else []
        try:
            rendered = template.render([*turns, {"role": "user", "content": text}], add_generation_prompt=True)
        except ChatError as error:
            advice = "Put the text of --system in --prompt." if turns else "It may need a --system."
            raise InputError(f"In {self.tokenizer.name}, {error} {advice}") from error
        stop_ids = tuple(index for index in (self.tokenizer.roles.get("eos"), template.stop_id) if index is not None)
        stop_text = template.frame.marker if template.stop_id is None else ""
        return Prompt([], self.encode(rendered), [], stop_ids, stop_text)

    def encode(self, text: str) -> list[int]:
        """The text's own tokens, without a start token."""
        return self.tokenizer.encode(text.encode(errors="replace").decode())

    def _empty_start(self) -> int:
        own = self.generation.bos_token_id
        return own if own is not None and own >= 0 else self.tokenizer.id_of("eos")

    @torch.inference_mode()
    def write(self, prompt: Prompt, max_new_tokens: int, sampling: Sampling) -> Iterator[int]:
        """The new tokens, without the one that stops the text."""
        source, start = (torch.tensor([ids], device=self._device) for ids in (prompt.source, prompt.start))
        next_logits = self._decoding(source, torch.ones_like(source)) if prompt.source else self._decoding()
        stop_ids = [*self.generation.stop_ids(self.tokenizer.roles.get("eos")), *prompt.stop_ids]
        next_logits = self.generation.constrained(next_logits, max_new_tokens, stop_ids)
        for token in map(int, generate_tokens(next_logits, start, max_new_tokens, stop_ids, sampling)):
            if token not in stop_ids:
                yield token
