"""Where an encoder's special tokens go around one text or a pair, and which token type each part has."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from modelzoo.common.data.tokenizer import Tokenizer
from modelzoo.errors import InputError


class Part(NamedTuple):
    """A special token, or the place of a text."""

    is_special: bool
    value: int  # the token's id, or which text: 0 or 1
    token_type: int


class Template:
    """The layout that the tokenizer's post-processor gives, or BERT's where it adds no special tokens."""

    def __init__(self, tokenizer: Tokenizer, texts: int) -> None:
        self.parts = _from_post_processor(tokenizer, texts)
        if not any(part.is_special for part in self.parts):
            self.parts = [Part(True, tokenizer.id_of("cls"), 0)]
            for text in range(texts):
                self.parts += [Part(False, text, text), Part(True, tokenizer.id_of("sep"), text)]
        self._types = np.array([part.token_type for part in self.parts])
        self.special_tokens = len(self.parts) - texts
        if sorted(part.value for part in self.parts if not part.is_special) != list(range(texts)):
            raise InputError(f"{tokenizer.name} has a template that repeats or omits a text. Use another tokenizer.")

    def fill(self, texts: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
        """The ids and the token types of a row, from the ids of each text."""
        pieces = [[part.value] if part.is_special else texts[part.value] for part in self.parts]
        types = self._types.repeat([len(piece) for piece in pieces])
        return np.concatenate(pieces), types

    def start_of(self, text: int, other_length: int = 0) -> int:
        """The position of a text's first token, given the length of the other text."""
        at = next(at for at, part in enumerate(self.parts) if not part.is_special and part.value == text)
        return sum(1 if part.is_special else other_length for part in self.parts[:at])


def _from_post_processor(tokenizer: Tokenizer, texts: int) -> list[Part]:
    """Runs the post-processor on stand-in texts of one token each, whose ids are 0 and 1."""
    probe = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, "a"))
    if tokenizer.backend.post_processor is not None:
        probe.post_processor = tokenizer.backend.post_processor
    encoding = probe.encode(*"ab"[:texts])
    return list(map(Part, map(bool, encoding.special_tokens_mask), encoding.ids, encoding.type_ids))
