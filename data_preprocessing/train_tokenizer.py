"""Training a BPE, WordPiece, Unigram or character tokenizer."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

from modelzoo.common.data.tokenizer import Tokenizer, word_pieces
from modelzoo.console import log, progress
from modelzoo.data_preprocessing.cleaning import clean
from modelzoo.data_preprocessing.options import Options
from modelzoo.data_preprocessing.reading.documents import DOCUMENT_KINDS, read_documents
from modelzoo.data_preprocessing.reading.files import find_files, kind_of
from modelzoo.data_preprocessing.reading.reader import Reader
from modelzoo.errors import InputError
from modelzoo.files import locked, write_text

Texts = Callable[[], Iterator[str]]
END_OF_TEXT = "<|endoftext|>"


def _bpe(texts: Texts, options: Options) -> str:
    """Over bytes, so that any text comes back exactly."""
    built = tokenizers.Tokenizer(models.BPE())
    built.pre_tokenizer, built.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    if options.lowercase:
        built.normalizer = normalizers.Lowercase()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=options.vocab_size, special_tokens=[END_OF_TEXT], initial_alphabet=alphabet, show_progress=False
    )
    built.train_from_iterator(texts(), trainer)
    return built.to_str()


def _wordpiece(texts: Texts, options: Options) -> str:
    built = tokenizers.Tokenizer(models.WordPiece(unk_token="[UNK]"))
    built.normalizer = normalizers.BertNormalizer(lowercase=options.lowercase)
    built.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    # The trainer numbers inner letters in hash order and breaks ties by number. Listing them makes it repeatable.
    letters = set(built.normalizer.normalize_str("".join(_characters(texts))))
    first = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(f"##{c}" for c in letters if not c.isspace())]
    built.train_from_iterator(
        texts(), trainers.WordPieceTrainer(vocab_size=options.vocab_size, special_tokens=first, show_progress=False)
    )
    ids = built.get_vocab()
    return word_pieces(sorted(ids, key=ids.__getitem__), options.lowercase)


def _unigram(texts: Texts, options: Options) -> str:
    built = tokenizers.Tokenizer(models.Unigram())
    spacing = normalizers.Replace(tokenizers.Regex(r"\s+"), " ")
    built.normalizer = normalizers.Sequence(
        [normalizers.NFKC(), spacing, *[normalizers.Lowercase()] * options.lowercase]
    )
    built.pre_tokenizer, built.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    special = ["<pad>", "</s>", "<unk>"]
    trainer = trainers.UnigramTrainer(
        vocab_size=options.vocab_size, special_tokens=special, unk_token="<unk>", show_progress=False
    )
    built.train_from_iterator(texts(), trainer)
    return built.to_str()


def _characters(texts: Texts) -> list[str]:
    found: set[str] = set()
    for text in texts():
        found.update(text)
    return sorted(found)


def _char(texts: Texts, options: Options) -> str:
    letters = sorted(set("".join(_characters(texts)).lower())) if options.lowercase else _characters(texts)
    vocabulary = {piece: index for index, piece in enumerate([*letters, END_OF_TEXT, "<unk>"])}
    built = tokenizers.Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>"))
    built.decoder = decoders.Fuse()
    if options.lowercase:
        built.normalizer = normalizers.Lowercase()
    built.add_special_tokens([END_OF_TEXT, "<unk>"])
    return built.to_str()


def train_tokenizer(options: Options) -> dict[str, Any]:
    output = Path(options.output_dir).expanduser()

    def is_text(path: Path) -> bool:  # train.en and the like too
        return kind_of(path) in DOCUMENT_KINDS or (
            len(kind_of(path)) == 3 and kind_of(path) not in (".md", ".py", ".sh", ".h5")
        )

    files, _ = find_files(options.input_dir, lambda files: list(filter(is_text, files)), "text files", output)
    failures: list[InputError] = []
    characters = 0

    def texts() -> Iterator[str]:
        nonlocal characters
        reader = Reader(options)
        with progress("read", sum(file.stat().st_size for file in files), lines=True) as update:
            try:
                for text, _ in (piece for file in files for piece in read_documents(reader, file)):
                    characters += len(text)
                    update(reader.bytes_read)
                    yield clean(text, options)
            except InputError as error:  # raised again below, since the library would wrap it
                failures.append(error)

    with locked(output, "Wait for it, or choose another --output_dir."):
        try:
            definition = {"bpe": _bpe, "wordpiece": _wordpiece, "unigram": _unigram, "char": _char}[options.type](
                texts, options
            )
        except Exception as error:  # the library raises nothing narrower
            failures.append(InputError(f"The tokenizer cannot be trained: {error}. Try a larger --vocab_size."))
        if failures or not characters:
            raise failures[0] if failures else InputError(f"{options.input_dir} holds no text to train on.")
        tokenizer, path = Tokenizer(definition), output / "tokenizer.json"
        if path.exists() and json.loads(path.read_text(encoding="utf-8")) != json.loads(tokenizer.definition):
            raise InputError(
                f"{path} is another tokenizer, which shards or models may rely on. Choose another --output_dir."
            )
        for name, text in tokenizer.assets.items():
            write_text(output / name, text)
    log.info("%s: a %s tokenizer of %s tokens", output, options.type, f"{tokenizer.vocab_size:,}")
    return {"task": "tokenizer", "vocab_size": tokenizer.vocab_size}
