"""gigatoken in place of `tokenizers`, where it is installed, takes the tokenizer, and gives the same ids."""

import json
from typing import Any

import numpy as np

from modelzoo.common.data.tokenizer import Tokenizer

SAMPLE_CHARS = 4096  # of each chunk go through both
_PROBE = "It's 12345  caf\u00e9s,\u00a0\u65e5\u672c\u8a9e \U0001f600\r\n\n\t<|endoftext|> </s> WE'LL x\u0301  "


class FastMismatch(Exception):
    """The two disagree on this data, so the job must start again without gigatoken."""


class FastTokenizer:
    def __init__(self, tokenizer: Tokenizer, backend: Any) -> None:
        self.tokenizer, self.backend = tokenizer, backend

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "FastTokenizer | None":
        if type(tokenizer.backend.model).__name__ != "BPE":
            return None
        try:
            import gigatoken

            definition = json.loads(tokenizer.definition)
            if not tokenizer.parse_special:
                definition["added_tokens"] = [token for token in definition["added_tokens"] if not token["special"]]
            fast = cls(tokenizer, gigatoken.Tokenizer.from_json(json.dumps(definition)))
            fast.encode_many([_PROBE])
        except Exception:  # not installed, or not for this tokenizer: the plain one does the job
            return None
        return fast

    def encode_many(self, texts: list[str]) -> list[np.ndarray]:
        chosen = texts[:: max(1, len(texts) // 8)]
        sample = [text[: SAMPLE_CHARS // len(chosen)] for text in chosen]
        if [self.backend.encode(text).tolist() for text in sample] != self.tokenizer.encode_many(sample):
            raise FastMismatch
        return [self.backend.encode(text) for text in texts]
