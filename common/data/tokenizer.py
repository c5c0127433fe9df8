"""A `tokenizers` tokenizer that loses no text."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from tokenizers import models

from modelzoo.common.data.tokenizer_files import ROLES, find_assets, word_pieces
from modelzoo.common.data.tokenizer_settings import (
    CHAT_TEMPLATE,
    SETTINGS,
    carried_settings,
    single_template,
    token_text,
    token_variables,
)
from modelzoo.errors import InputError

__all__ = ["ASSETS", "ROLES", "Tokenizer", "find_assets", "load_tokenizer", "word_pieces"]

_ROLE_NAMES = {"eos": "end-of-text", "cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]", "unk": "unknown-word"}
ASSETS = ("tokenizer.json", "tokenizer_config.json")


class Tokenizer:
    """Special tokens typed in a text stay text, unless `parse_special`. Truncation and padding are always off."""

    def __init__(
        self, definition: str, config: Mapping[str, Any] = {}, name: str = "the tokenizer", parse_special: bool = False
    ) -> None:
        self.name, self.parse_special, self._stated = name, parse_special, dict(config)
        self.settings = carried_settings(config)  # those of transformers' that a tokenizer.json cannot hold
        try:
            self.backend = tokenizers.Tokenizer.from_str(definition)
        except Exception as error:  # the library raises nothing narrower
            raise InputError(f"{name} is not a valid tokenizer.json: {error}") from error
        self.was_cutting = bool(self.backend.truncation or self.backend.padding)
        self.backend.no_truncation()
        self.backend.no_padding()
        if getattr(self.backend.model, "dropout", None):
            self.backend.model.dropout = None
        self.definition = self.backend.to_str()
        self.special = {
            index: token.content for index, token in self.backend.get_added_tokens_decoder().items() if token.special
        }
        self.roles: dict[str, int] = {}
        for role, usual in ROLES.items():
            names = (token_text(config.get(f"{role}_token")), *usual)
            ids = (self.backend.token_to_id(name) for name in names if name)
            if (found := next((index for index in ids if index is not None), None)) is not None:
                self.roles[role] = found
        if not parse_special:
            self._keep_special_text()

    def _keep_special_text(self) -> None:
        if isinstance(self.backend.model, models.Unigram):  # it would match them as ordinary pieces, too
            data = json.loads(self.definition)
            for index, piece in enumerate(data["model"]["vocab"]):
                piece[1] = -1e4 if index in self.special else piece[1]
            self.backend = tokenizers.Tokenizer.from_str(json.dumps(data))
        self.backend.encode_special_tokens = True

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer, (self.definition, self._stated, self.name, self.parse_special)

    @property
    def config(self) -> dict[str, str]:
        return {f"{role}_token": str(self.backend.id_to_token(index)) for role, index in self.roles.items()}

    @property
    def chat_template(self) -> str | None:
        """The Jinja text of its own chat template."""
        template = single_template(self.settings.get("chat_template"))
        return self.with_stated_tokens(template) if template else None

    def with_stated_tokens(self, template: str) -> str:
        """The chat template, made to write the special tokens that it writes in transformers.

        Those are our roles, unless a role was only guessed from the vocabulary or is left to a class of transformers'.
        The template then sets that token itself, because the settings that we store with it hold only the roles.
        """
        for name, text in token_variables(self._stated, self.config).items():
            statement = f"{{% set {name} = {text!r} +%}}"
            if name in template and statement not in template:
                template = statement + template
        return template

    @property
    def assets(self) -> dict[str, str]:
        assets = dict(zip(ASSETS, (self.definition, json.dumps(self.config, indent=2)), strict=True))
        return assets | ({CHAT_TEMPLATE: self.chat_template} if self.chat_template else {})

    @classmethod
    def from_assets(cls, assets: Mapping[str, str], name: str = "the tokenizer") -> "Tokenizer":
        if "tokenizer.json" not in assets:
            raise InputError(f"{name} comes without a tokenizer. Name one with --tokenizer.")
        return cls(assets["tokenizer.json"], _config_in(assets), name)

    @cached_property
    def vocab_size(self) -> int:
        return max(self.backend.get_vocab().values()) + 1

    def id_of(self, role: str) -> int:
        if role not in self.roles:
            fix = "Name one with --eos_token, or use another tokenizer." if role == "eos" else "Use another tokenizer."
            raise InputError(f"{self.name} has no {_ROLE_NAMES.get(role, role)} token, which this task needs. {fix}")
        return self.roles[role]

    @property
    def pad_id(self) -> int:
        return self.roles.get("pad", self.roles.get("eos", 0))

    @property
    def decoder_start_id(self) -> int:
        return self.roles.get("bos", self.pad_id)

    @property
    def adds_bos(self) -> bool:
        """Whether its template puts the start token, and nothing else, before a text."""
        return "bos" in self.roles and self.backend.encode("").ids == [self.roles["bos"]]

    @cached_property
    def start_ids(self) -> list[int]:
        """What a decoder's text starts with: the start token if the tokenizer adds one, as Llama's does, or nothing."""
        adds_bos = self.adds_bos or ("bos" in self.roles and self.settings.get("add_bos_token"))
        return [self.roles["bos"]] if adds_bos else []

    def with_start(self, ids: Sequence[int]) -> list[int]:
        """`start_ids` and then the ids, unless they begin with it already."""
        return list(ids) if list(ids[:1]) == self.start_ids else [*self.start_ids, *ids]

    def encode(self, text: str) -> list[int]:
        return self.encode_many([text])[0]

    def encode_many(self, texts: Sequence[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self.backend.encode_batch_fast(list(texts), add_special_tokens=False)]

    def decode(self, ids: Any, special: bool = True) -> str:
        return self.backend.decode(np.asarray(ids).tolist(), skip_special_tokens=not special)

    @cached_property
    def continues_word(self) -> np.ndarray:
        """For each id, whether its piece is the middle or end of a word."""
        pieces = [self.backend.id_to_token(index) or "" for index in range(self.vocab_size)]
        if prefix := getattr(self.backend.model, "continuing_subword_prefix", None):
            return np.array([piece.startswith(prefix) for piece in pieces])
        return np.array([piece[:1].isalnum() and piece[0] not in "\u0120\u010a" for piece in pieces])


def _config_in(assets: Mapping[str, str]) -> dict[str, Any]:
    config = json.loads(assets.get(SETTINGS, "{}")) | json.loads(assets.get("tokenizer_config.json", "{}"))
    if CHAT_TEMPLATE in assets and assets[CHAT_TEMPLATE] != single_template(config.get("chat_template")):
        config["chat_template"] = assets[CHAT_TEMPLATE]  # otherwise a list of named ones stays whole, for export
    return config


def covering(first: str, second: str) -> str | None:
    """Of two tokenizer.json texts, the one that has all the other's ids with the same meaning. The first wins a tie."""
    if first == second:
        return first
    ours, theirs = (tokenizers.Tokenizer.from_str(text).get_vocab().items() for text in (first, second))
    return first if ours >= theirs else second if theirs >= ours else None


def split_alike(first: str, second: str) -> bool:
    """Whether two tokenizer.json texts treat case, accents and spaces alike."""
    text = "Hello, the Caf\u00e9 \u4e2d\u6587 is OPEN"
    ours, theirs = (
        tokenizers.Tokenizer.from_str(one).encode(text, add_special_tokens=False) for one in (first, second)
    )
    return ours.ids == theirs.ids


def load_tokenizer(source: str, *, eos_token: str | None = None, parse_special: bool = False) -> Tokenizer:
    """From a hub name, a folder, `tokenizer.json`, `vocab.txt`, `MERGES,VOCABULARY`, or one of our checkpoints."""
    assets = find_assets(source)
    if "tokenizer.json" not in assets:
        where = source if Path(source).expanduser().exists() else f"{source} is not a local path, and on the hub it"
        raise InputError(
            f"{where} holds no tokenizer: no tokenizer.json, vocab.txt, or merges.txt with vocab.json. Check the name. "
            "A SentencePiece model gets a tokenizer.json when transformers loads it and saves it again."
        )
    config = _config_in(assets) | ({"eos_token": eos_token} if eos_token else {})
    tokenizer = Tokenizer(assets["tokenizer.json"], config, f"The tokenizer {source}", parse_special)
    if eos_token and tokenizer.backend.token_to_id(eos_token) is None:
        raise InputError(f"--eos_token: {eos_token!r} is not in the vocabulary of {source}.")
    return tokenizer
