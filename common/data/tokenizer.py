"""A `tokenizers` tokenizer that loses no text, from wherever users keep one."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from modelzoo.common import hub
from modelzoo.common.mdl_file import MdlFile
from modelzoo.common.text_files import TextFile
from modelzoo.errors import InputError

MAX_FILE_CHARS = 200_000_000
ROLES = {
    "eos": ("<|endoftext|>", "</s>", "<|end_of_text|>", "<eos>", "[EOS]"),
    "bos": ("<s>",),
    "pad": ("[PAD]", "<pad>", "<|padding|>"),
    "unk": ("[UNK]", "<unk>"),
    "cls": ("[CLS]", "<s>"),
    "sep": ("[SEP]", "</s>"),
    "mask": ("[MASK]", "<mask>"),
}
_ROLE_NAMES = {"eos": "end-of-text", "cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]", "unk": "unknown-word"}
ASSETS = ("tokenizer.json", "tokenizer_config.json")


class Tokenizer:
    """Special tokens typed in a text stay text, unless `parse_special`. Truncation and padding are always off."""

    def __init__(
        self, definition: str, config: Mapping[str, Any] = {}, name: str = "the tokenizer", parse_special: bool = False
    ) -> None:
        self.name, self.parse_special = name, parse_special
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
            given = config.get(f"{role}_token")
            names = (given["content"] if isinstance(given, dict) else given, *usual)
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
        return Tokenizer, (self.definition, self.config, self.name, self.parse_special)

    @property
    def config(self) -> dict[str, str]:
        return {f"{role}_token": str(self.backend.id_to_token(index)) for role, index in self.roles.items()}

    @property
    def assets(self) -> dict[str, str]:
        return dict(zip(ASSETS, (self.definition, json.dumps(self.config, indent=2)), strict=True))

    @classmethod
    def from_assets(cls, assets: Mapping[str, str], name: str = "the tokenizer") -> "Tokenizer":
        if "tokenizer.json" not in assets:
            raise InputError(f"{name} comes without a tokenizer. Name one with --tokenizer.")
        return cls(assets["tokenizer.json"], json.loads(assets.get("tokenizer_config.json", "{}")), name)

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


def same_vocabulary(first: str, second: str) -> bool:
    """Whether the ids that two tokenizer.json texts share mean the same."""
    small, large = sorted((tokenizers.Tokenizer.from_str(text).get_vocab() for text in (first, second)), key=len)
    return small.items() <= large.items()


def _text(path: Path) -> str:
    return TextFile(path).text(MAX_FILE_CHARS)


def _lines(path: Path) -> list[str]:
    return _text(path).rstrip("\n").split("\n")


def word_pieces(vocabulary: Sequence[str], lowercase: bool | None = None) -> str:
    """The tokenizer.json of a BERT vocabulary. One without capitals belongs to a model that lowercases."""
    special = [name for names in ROLES.values() for name in names if name in vocabulary]
    if lowercase is None:
        lowercase = not any(re.search("[A-Z]", piece) for piece in vocabulary if not re.fullmatch(r"\[.+\]", piece))
    ids = {piece: index for index, piece in enumerate(vocabulary)}
    unknown = next((name for name in ROLES["unk"] if name in ids), None)
    if unknown is None:
        raise InputError("The vocabulary has no [UNK] line. It should list one token per line, as BERT's does.")
    built = tokenizers.Tokenizer(models.WordPiece(ids, unk_token=unknown))
    built.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    built.pre_tokenizer, built.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    built.add_special_tokens(list(dict.fromkeys(special)))
    if "[CLS]" in ids and "[SEP]" in ids:
        built.post_processor = processors.BertProcessing(("[SEP]", ids["[SEP]"]), ("[CLS]", ids["[CLS]"]))
    return built.to_str()


def _byte_pairs(first: Path, second: Path) -> str:
    merges, vocabulary = (second, first) if first.suffix == ".json" else (first, second)
    try:
        ids = json.loads(_text(vocabulary))
        pairs = [(line.split()[0], line.split()[1]) for line in _lines(merges) if not line.startswith("#version")]
        built = tokenizers.Tokenizer(models.BPE(ids, pairs))
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{merges} and {vocabulary} are not a merges file and its JSON vocabulary: {error}") from error
    built.pre_tokenizer, built.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    built.add_special_tokens(list(dict.fromkeys(name for names in ROLES.values() for name in names if name in ids)))
    return built.to_str()


def find_assets(source: str) -> dict[str, str]:
    """The tokenizer's files, and `labels.json` if it is there, from any source that `load_tokenizer` takes."""
    path = Path(source).expanduser()
    if "," in source and not path.exists():
        return {"tokenizer.json": _byte_pairs(*(Path(part).expanduser() for part in source.split(",", 1)))}
    if path.is_file():
        if path.suffix == ".mdl":
            return MdlFile(path).assets
        if path.name in ("merges.txt", "vocab.json", "vocab.bpe", "encoder.json"):
            return _folder_assets(hub.Folder(str(path.parent)), skip_json=True)
        return {"tokenizer.json": _text(path) if path.suffix == ".json" else word_pieces(_lines(path))}
    if saved := sorted(path.glob("checkpoint_*.mdl"), key=lambda file: (len(file.name), file.name)):
        return MdlFile(saved[-1]).assets
    return _folder_assets(hub.Folder(source))


def _folder_assets(folder: hub.Folder, skip_json: bool = False) -> dict[str, str]:
    wanted = ("tokenizer_config.json", *(["labels.json"] if folder.is_local else []))
    assets = {name: _text(path) for name in wanted if (path := folder.find(name))}
    if not skip_json and (path := folder.find("tokenizer.json")):
        return assets | {"tokenizer.json": _text(path)}
    for names in (("merges.txt", "vocab.json"), ("vocab.bpe", "encoder.json")):
        if (merges := folder.find(names[0])) and (vocabulary := folder.find(names[1])):
            return assets | {"tokenizer.json": _byte_pairs(merges, vocabulary)}
    if path := folder.find("vocab.txt"):
        lowercase = json.loads(assets.get("tokenizer_config.json", "{}")).get("do_lower_case")
        return assets | {"tokenizer.json": word_pieces(_lines(path), lowercase)}
    return assets


def load_tokenizer(source: str, *, eos_token: str | None = None, parse_special: bool = False) -> Tokenizer:
    """From a hub name, a folder, `tokenizer.json`, `vocab.txt`, `MERGES,VOCABULARY`, or one of our checkpoints."""
    assets = find_assets(source)
    if "tokenizer.json" not in assets:
        raise InputError(f"{source} holds no tokenizer: no tokenizer.json, vocab.txt, or merges.txt with vocab.json.")
    config = json.loads(assets.get("tokenizer_config.json", "{}")) | ({"eos_token": eos_token} if eos_token else {})
    tokenizer = Tokenizer(assets["tokenizer.json"], config, f"The tokenizer {source}", parse_special)
    if eos_token and tokenizer.backend.token_to_id(eos_token) is None:
        raise InputError(f"--eos_token: {eos_token!r} is not in the vocabulary of {source}.")
    return tokenizer
