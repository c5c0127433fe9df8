"""Finding a tokenizer wherever users keep one, and turning the older formats into a tokenizer.json."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from modelzoo.common import hub
from modelzoo.common.best import resolve_best
from modelzoo.common.data.tokenizer_settings import read_settings, with_settings
from modelzoo.common.mdl_file import MdlFile, checkpoints_in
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
# The forms that a folder may hold, best first.
_FORMS = (("tokenizer.json",), ("merges.txt", "vocab.json"), ("vocab.bpe", "encoder.json"), ("vocab.txt",))
# The classes of transformers that read a bare vocabulary as we do. Others split text with code of their own.
_PLAIN_CLASSES = re.compile(
    r"(Bert|DistilBert|Electra|MobileBert|SqueezeBert|ConvBert|LayoutLM|MPNet|DPR\w+|GPT2|Roberta|Bart|Longformer)"
    r"Tokenizer(Fast)?|PreTrainedTokenizerFast|TokenizersBackend"
)


class UnsupportedTokenizer(InputError):
    """The files are sound, but we cannot run them. The weights beside them are still of use."""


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
    if {"<s>", "</s>", "<mask>"} <= ids.keys():
        built.post_processor = processors.RobertaProcessing(
            ("</s>", ids["</s>"]), ("<s>", ids["<s>"]), add_prefix_space=False
        )
    return built.to_str()


def find_assets(source: str) -> dict[str, str]:
    """The tokenizer's files, and `labels.json` if it is there, from any source that `load_tokenizer` takes."""
    path = resolve_best(source)
    if "," in source and not path.exists():
        return {"tokenizer.json": _byte_pairs(*(Path(part).expanduser() for part in source.split(",", 1)))}
    if path.is_file():
        if path.suffix == ".mdl":
            return MdlFile(path).assets
        if forms := [form for form in _FORMS if path.name in form]:  # the settings beside it are its own
            return folder_assets(hub.Folder(str(path.parent)), forms)
        return {"tokenizer.json": _text(path) if path.suffix == ".json" else word_pieces(_lines(path))}
    if saved := checkpoints_in(path):
        return MdlFile(saved[-1]).assets
    folder = hub.Folder(source)
    labels = folder.find("labels.json") if folder.is_local else None
    return folder_assets(folder) | ({"labels.json": _text(labels)} if labels else {})


def folder_assets(folder: hub.Folder, forms: Sequence[tuple[str, ...]] = _FORMS) -> dict[str, str]:
    """A tokenizer.json with the folder's settings applied, and those settings. Empty if there is no tokenizer."""
    for names in forms:
        if all(map(folder.find, names)):
            settings = read_settings(folder)
            definition = _definition([path for path in map(folder.find, names) if path], settings, folder.source)
            return {
                "tokenizer.json": with_settings(definition, settings, folder.source),
                "tokenizer_config.json": json.dumps(settings),
            }
    return {}


def _definition(files: Sequence[Path], settings: Mapping[str, Any], source: str) -> str:
    if files[0].name == "tokenizer.json":
        return _text(files[0])
    if (name := settings.get("tokenizer_class")) and not _PLAIN_CLASSES.fullmatch(name):
        raise UnsupportedTokenizer(
            f"{source} has the tokenizer_class {name} and no tokenizer.json, so only transformers' own code can run "
            "it. That is unsupported: use a tokenizer that has a tokenizer.json."
        )
    return _byte_pairs(*files) if len(files) == 2 else word_pieces(_lines(files[0]), settings.get("do_lower_case"))
