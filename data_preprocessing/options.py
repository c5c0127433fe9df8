"""Every setting of a preprocessing job, with its help text and the tasks that take it."""

import io
import os
import re
from dataclasses import dataclass, field, fields
from typing import Any

from modelzoo.errors import InputError, suggest

TASKS = {
    "lm": "documents for GPT, each followed by end-of-text",
    "finetune": "chats, or prompts and completions, for GPT, with the loss on the replies",
    "bert": "sentence pairs, or plain text, for BERT; masking happens at read time",
    "t5": "documents for T5; spans are corrupted at read time",
    "translation": "parallel files with a sentence on each line, or records with both languages",
    "classify": "texts or pairs of texts with labels, in a table, JSON or Parquet",
    "tokens": "tagged words in CoNLL or CoNLL-U columns, JSON or Parquet",
    "qa": "SQuAD 1.1 or 2.0, nested or as records; long contexts become overlapping windows",
    "images": "images and masks in folders, Parquet or JSONL, or 3-D arrays",
    "tokenizer": "train a tokenizer",
}
SHARDED = tuple(task for task in TASKS if task != "tokenizer")
TOKENIZED = tuple(task for task in SHARDED if task != "images")
DOCUMENTS = ("lm", "bert", "t5", "tokenizer")
TEXT = (*TOKENIZED, "tokenizer")
DEFAULT_LENGTHS = {"lm": 1024, "finetune": 1024, "t5": 512, "qa": 384}  # otherwise 128
MAX_LENGTH = 1 << 20
MAX_VOCAB_SIZE = 1 << 24  # tokenizers reserves room for them all, and aborts if it cannot


def option(default: Any, tasks: Any, help: str, *choices: str, kind: Any = None) -> Any:
    metadata = {"tasks": (tasks,) if isinstance(tasks, str) else tasks, "help": help, "choices": choices}
    return field(default=default, metadata=metadata | {"kind": kind or (str if default is None else type(default))})


@dataclass
class Options:
    """The flags of `modelzoo preprocess`, as fields."""

    task: str
    input_dir: str
    output_dir: str
    tokenizer: str | None = option(
        None, TOKENIZED, "a hub name, folder, checkpoint, tokenizer.json, vocab.txt or MERGES,VOCAB"
    )
    max_seq_length: int = option(
        0, TOKENIZED, "tokens in a row (default: 1024 for lm and finetune, 512 for t5, 384 for qa, else 128)"
    )
    processes: int = option(0, SHARDED, "worker processes (default: one per core); the output does not depend on it")
    scheduler: str | None = option(None, SHARDED, "the address of a Dask scheduler, to use its workers instead")

    val_fraction: float = option(0.0, SHARDED, "the share of documents that go to val/")
    val_split: str = option("random", SHARDED, "which documents those are", "random", "tail")
    val_input: str | None = option(None, SHARDED, "a file or folder to make val/ from")
    dedup: bool = option(False, SHARDED, "drop exact repeats of a document")
    shuffle: bool = option(False, SHARDED, "shuffle the documents")
    seed: int = option(0, SHARDED, "seeds the split, the shuffle and sentence pairs")
    skip_bad_records: bool = option(False, tuple(TASKS), "count and skip broken records instead of stopping")
    shard_mb: float = option(256.0, SHARDED, "megabytes in a shard")

    encoding: str = option("utf-8", TEXT, "of files without a byte-order mark")
    ftfy: bool = option(False, (*DOCUMENTS, "finetune", "translation", "classify"), "repair mojibake with ftfy")
    normalize: str | None = option(
        None, (*DOCUMENTS, "finetune", "translation", "classify"), "a Unicode form", "NFC", "NFKC", "NFD", "NFKD"
    )
    wikitext_detokenize: bool = option(False, (*DOCUMENTS, "finetune"), "undo WikiText's spacing around punctuation")
    strip: bool = option(False, (*DOCUMENTS, "finetune"), "remove white space around each text")
    parse_special_tokens: bool = option(False, TOKENIZED, "read a typed <|endoftext|> and the like as that token")
    eos_token: str | None = option(None, ("lm", "finetune", "t5", "translation"), "the token that ends a text")

    text_key: str = option("text", DOCUMENTS, "the field that holds the text in JSONL, Parquet and tables")
    document_end: str = option(
        "file", DOCUMENTS, "what ends a document in a text file", "file", "line", "blank_line", "pattern"
    )
    document_pattern: str | None = option(
        None, DOCUMENTS, "a regular expression; a line that matches starts a new document"
    )

    format: str = option("corpus", "lm", "one stream of tokens, or rows of (3, L)", "corpus", "samples")
    no_pack: bool = option(False, "lm", "give each document rows of its own (implies --format samples)")
    min_seq_length: int = option(2, ("lm", "finetune"), "drop examples, and rows of --no_pack, with fewer tokens")
    prompt_key: str = option("prompt", "finetune", "the field that holds the prompt, or several with commas between")
    completion_key: str = option("completion", "finetune", "the field that holds the completion")
    separator: str = option("", "finetune", "text to put between the two")
    too_long: str = option(
        "drop", ("finetune", "translation"), "what happens to an example that does not fit", "drop", "truncate"
    )
    mlm_only: bool = option(False, "bert", "plain runs of text, without next-sentence pairs")
    source_lang: str | None = option(None, "translation", "the ending of the source files, or the field, such as en")
    target_lang: str | None = option(None, "translation", "the ending of the target files, or the field, such as de")
    prefix: str = option("", "translation", "text to put before each source sentence")

    text_columns: str | None = option(
        None, "classify", "a column's name or position from 1, or two with a comma between"
    )
    label_column: str | None = option(None, "classify", "the column of labels, by name or position from 1")
    quoting: str = option(
        "auto", "classify", "whether quotes in a TSV file wrap a cell or are text", "auto", "csv", "none"
    )
    regression: bool = option(False, "classify", "the labels are numbers to predict")
    labels: str | None = option(None, ("classify", "tokens"), "all the labels, in order, with commas between")
    no_labels: bool = option(False, ("classify", "tokens", "qa", "images"), "the data has none, and is for prediction")
    doc_stride: int = option(128, "qa", "tokens from the start of one window to the next")
    mask_dir: str | None = option(None, "images", "the masks (default: labels/, masks/ or gt/ beside images/)")
    resize: str | None = option(None, "images", "HEIGHTxWIDTH")

    type: str = option("bpe", "tokenizer", "the algorithm", "bpe", "wordpiece", "unigram", "char")
    vocab_size: int = option(8192, "tokenizer", "the most tokens to learn")
    lowercase: bool = option(False, "tokenizer", "ignore case")

    # New fields go last: callers may pass the others by position.
    header: str = option(
        "auto", (*DOCUMENTS, "finetune", "translation", "classify"), "whether a table has a header", "auto", "yes", "no"
    )
    multi_label: bool = option(False, "classify", "a text has any number of labels")
    single_label: bool = option(False, "classify", "a text has one label, even if its name has a comma")
    word_column: str | None = option(None, "tokens", "the column of words, by name or position from 1")
    tag_column: str | None = option(None, "tokens", "the column of tags, by name (such as xpos) or position from 1")
    split_punctuation: bool = option(False, "tokens", "in plain sentences, make a word of each mark at a word's ends")
    mask_colours: str | None = option(
        None, "images", "the colour of each class, as in 0,128,ff0000; each pixel takes the nearest"
    )
    masks_hold: str = option("auto", "images", "what the values in the masks are", "auto", "colours", "ids")
    image_column: str | None = option(None, "images", "the column of images in Parquet or JSONL")
    mask_column: str | None = option(None, "images", "the column of masks in Parquet or JSONL")
    pack_documents: bool = option(
        False, ("lm", "finetune"), "let documents share a row without seeing each other, in rows of (5, L)"
    )
    chat: bool = option(False, "finetune", "make a chat of each prompt and completion; lists of turns need no flag")
    chat_template: str | None = option(
        None, "finetune", "a Jinja file, or its text, to use instead of the tokenizer's template (implies --chat)"
    )
    end_of_turn_token: str | None = option(
        None, "finetune", "the last text of a reply that is in the loss, if not the template's marker (implies --chat)"
    )
    messages_key: str | None = option(
        None, "finetune", "the field that holds a chat's turns (default: messages or conversations)"
    )
    turn_keys: str | None = option(
        None, "finetune", "the two keys of a turn, with a comma between (default: role,content or from,value)"
    )

    def __post_init__(self) -> None:
        if self.task not in TASKS:
            raise InputError(f"There is no task {self.task!r}. {suggest(self.task, TASKS)}")
        for item in fields(self)[3:]:
            value, about = getattr(self, item.name), item.metadata
            if isinstance(value, os.PathLike):
                setattr(self, item.name, os.fspath(value))
            if about["kind"] is str and type(value) is int:  # a column's position
                setattr(self, item.name, str(value))
            if value != item.default and self.task not in about["tasks"]:
                raise InputError(
                    f"--{item.name} is for {', '.join(about['tasks'])}, not for {self.task}. Leave it out."
                )
            if about["choices"] and value not in (item.default, *about["choices"]):
                raise InputError(f"--{item.name}: {value!r} is unknown. {suggest(str(value), about['choices'])}")
            if isinstance(value, int | float) and not value >= 0:
                raise InputError(f"--{item.name} must be at least 0, not {value}.")
        if self.task in TOKENIZED:
            self.max_seq_length = self.max_seq_length or DEFAULT_LENGTHS.get(self.task, 128)
        if self.no_pack or (self.pack_documents and self.task == "lm"):
            self.format = "samples"
        if self.chat_template or self.end_of_turn_token:
            self.chat = True
        if self.document_pattern:
            self.document_end = "pattern"
        self._check()

    def _check(self) -> None:
        shortest = 2 if self.task in ("lm", "finetune", "translation") else 8
        for wrong, message in (
            (self.task in TOKENIZED and not self.tokenizer, "Name a --tokenizer, such as openai-community/gpt2."),
            (
                self.task in TOKENIZED and not shortest <= self.max_seq_length <= MAX_LENGTH,
                f"--max_seq_length must be from {shortest} to {MAX_LENGTH:,}.",
            ),
            (self.vocab_size > MAX_VOCAB_SIZE, f"--vocab_size must be at most {MAX_VOCAB_SIZE:,}."),
            (self.val_fraction >= 1, "--val_fraction is a share below 1, such as 0.05."),
            (self.val_fraction and self.val_input, "Give --val_fraction or --val_input, not both."),
            (
                self.document_end == "pattern" and not self.document_pattern,
                "--document_end pattern needs a --document_pattern.",
            ),
            (
                self.multi_label + self.single_label + self.regression > 1,
                "Give only one of --multi_label, --single_label and --regression.",
            ),
            (self.no_pack and self.pack_documents, "Give --no_pack or --pack_documents, not both."),
            (
                self.pack_documents and self.task == "lm" and self.min_seq_length > 2,
                "--pack_documents keeps every token of every document. Leave out --min_seq_length.",
            ),
            (
                (self.messages_key or self.turn_keys) and self.names_pair_fields,
                "--messages_key and --turn_keys read lists of turns. Leave out --prompt_key and --completion_key.",
            ),
            (
                self.turn_keys and not re.fullmatch(r"[^,]+,[^,]+", self.turn_keys),
                "--turn_keys takes the key of the role and the key of the text, such as speaker,text.",
            ),
            (self.mask_colours and self.masks_hold != "auto", "Give --mask_colours or --masks_hold, not both."),
            (not self.doc_stride or not self.shard_mb, "--doc_stride and --shard_mb must be above 0."),
            (
                self.resize and not re.fullmatch(r"[1-9]\d{0,4}x[1-9]\d{0,4}", self.resize),
                "--resize takes HEIGHTxWIDTH, such as 256x256.",
            ),
        ):
            if wrong:
                raise InputError(message)
        try:
            re.compile(self.document_pattern or "")
            io.TextIOWrapper(io.BytesIO(), self.encoding)
        except re.error as error:
            raise InputError(
                f"--document_pattern: {error}. Put a backslash before a character meant as it is."
            ) from error
        except LookupError as error:
            raise InputError(
                f"--encoding: {self.encoding!r} is unknown. Name one such as cp1252 or utf-16-le."
            ) from error

    @property
    def names_pair_fields(self) -> bool:
        return (self.prompt_key, self.completion_key) != ("prompt", "completion")

    def content_settings(self) -> dict[str, Any]:
        """The settings that decide the output. Paths do not: inputs, tokenizer and template are known by content."""
        ignored = ("processes", "scheduler", "tokenizer", "val_input", "mask_dir", "chat_template")
        own = (item.name for item in fields(self)[3:] if self.task in item.metadata["tasks"])
        return {name: getattr(self, name) for name in own if name not in ignored}
