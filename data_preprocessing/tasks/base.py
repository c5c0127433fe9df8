"""What a task must define, and what the text tasks share."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from modelzoo.common.data.tokenizer import load_tokenizer
from modelzoo.console import log
from modelzoo.data_preprocessing.cleaning import clean
from modelzoo.data_preprocessing.options import Options
from modelzoo.data_preprocessing.reading.files import by_split, find_files, kind_of
from modelzoo.data_preprocessing.reading.reader import Reader
from modelzoo.data_preprocessing.row_text import describe_start
from modelzoo.data_preprocessing.spool import Documents, Encoded
from modelzoo.data_preprocessing.tasks.template import Template
from modelzoo.data_preprocessing.wording import listing
from modelzoo.data_preprocessing.writer import ShardWriter
from modelzoo.errors import InputError


class Task:
    """The pipeline calls `find_inputs`, `read`, `encode`, `survey`, `shape` and `describe_input`, in that order."""

    kinds: tuple[str, ...] = ()  # the file endings that it takes from a folder
    allow_fast = True

    def __init__(self, options: Options) -> None:
        self.options = options
        self.splits: dict[str, list[Path]] = {}
        self.left_out: list[str] = []  # the names of the input's files that are not read

    def find_inputs(self) -> dict[str, list[Any]]:
        """The sources of each split."""
        files = self.find(self.options.input_dir)
        self.splits = by_split(files, Path(self.options.input_dir).expanduser())
        if self.options.val_input:
            self._hold_out(self.find(self.options.val_input))
        return {split: self.sources(members) for split, members in self.splits.items()}

    def _hold_out(self, files: list[Path]) -> None:
        held = {file.resolve() for file in files}
        if replaced := [file.name for file in self.splits.get("val", []) if file.resolve() not in held]:
            log.warning("Left out in favour of --val_input: %s.", listing(replaced))
            self.left_out += replaced
        self.splits["val"] = files
        self.splits["train"] = [file for file in self.splits["train"] if file.resolve() not in held]
        if not self.splits["train"]:
            raise InputError("--val_input names all the training files. Name others, or use --val_fraction instead.")

    def find(self, source: str) -> list[Path]:
        description = f"{', '.join(self.kinds)} files"
        files, left_out = find_files(source, self.choose_files, description, Path(self.options.output_dir))
        self.left_out += left_out
        return files

    def choose_files(self, files: list[Path]) -> list[Path]:
        """Those of a folder's files to read. The paths are relative to the folder."""
        return [file for file in files if kind_of(file) in self.kinds]

    def is_test(self, file: Path) -> bool:
        """Whether the file is of the test split, which may come without labels."""
        return file in self.splits.get("test", [])

    def sources(self, files: list[Path]) -> list[Any]:
        """What `read` takes: a file, or a tuple of files that belong together."""
        return files

    def files_of(self, sources: list[Any]) -> list[Path]:
        return [file for source in sources for file in (source if isinstance(source, tuple) else [source]) if file]

    def read(self, reader: Reader, source: Any) -> Iterator[tuple[Any, int]]:
        """Each record with its size in characters."""
        raise NotImplementedError

    def encode(self, records: list[Any], counts: Counter[str]) -> Iterable[tuple[bytes, bool]]:
        """Runs in a worker. Gives bytes for the spool, and whether they end a document."""
        raise NotImplementedError

    def encode_chunk(self, records: Iterable[Any]) -> Encoded:
        counts: Counter[str] = Counter()
        parts = list(self.encode(list(records), counts))
        offsets = np.cumsum([len(data) for data, _ in parts], dtype=np.int64)
        return Encoded(
            b"".join(data for data, _ in parts), offsets[np.array([ends for _, ends in parts], bool)], counts
        )

    def survey_splits(self, counts: dict[str, Counter[str]]) -> None:
        """As `survey`, for a task that tells the splits apart."""
        self.survey(sum(counts.values(), Counter()))

    def survey(self, counts: Counter[str]) -> None:
        """Sees the counts of all splits before any is shaped, to settle things such as the set of labels."""

    def identity(self, document: bytes) -> bytes:
        """The part of a document's first bytes that decides whether it is a repeat."""
        return document

    def cut_lone_document(self, documents: Documents, fraction: float) -> tuple[Documents, Documents]:
        raise InputError("--val_fraction needs at least two examples. Leave it out.")

    def shape(self, documents: Documents, writer: ShardWriter) -> None:
        raise NotImplementedError

    def describe_input(self, writer: ShardWriter) -> dict[str, Any]:
        """How the input was understood, after `writer` has written a split of it.

        The entries are printed, and kept under `read_as` in `data_params.json`. Each is a text, a list of lines, or a
        mapping of names to counts. What is known about one file goes to `Reader.note` instead.
        """
        return {}

    def assets(self) -> dict[str, str]:
        """Text files to put beside the shards."""
        return {}

    def facts(self) -> dict[str, Any]:
        """Entries of `data_params.json` that readers need."""
        return {}


class TextTask(Task):
    needs: tuple[str, ...] = ()  # the special tokens

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.length = options.max_seq_length
        self.tokenizer = load_tokenizer(
            str(options.tokenizer), eos_token=options.eos_token, parse_special=options.parse_special_tokens
        )
        if self.tokenizer.was_cutting:
            log.info("The tokenizer's file switches on truncation or padding. Both are off here, so no text is lost.")
        self.ids = {role: self.tokenizer.id_of(role) for role in self.needs}
        self.cleans = options.ftfy or options.normalize or options.wikitext_detokenize
        clean("", options)  # a missing library is reported before any work

    def cleaned(self, texts: Sequence[str]) -> list[str]:
        return [clean(text, self.options) for text in texts] if self.cleans else list(texts)

    def tokenize(self, texts: Sequence[str], counts: Counter[str]) -> list[list[int]]:
        encoded = self.tokenizer.encode_many(self.cleaned(texts))
        self.count_unknown(encoded, counts)
        return encoded

    def count_unknown(self, encoded: Sequence[list[int]], counts: Counter[str]) -> None:
        if (unknown := self.tokenizer.roles.get("unk")) not in (None, self.tokenizer.roles.get("eos")):
            counts["unknown tokens"] += sum(ids.count(unknown) for ids in encoded)

    def padded(self, values: Sequence[int] | np.ndarray, fill: int | None = None, dtype: Any = np.int32) -> np.ndarray:
        row = np.full(self.length, self.tokenizer.pad_id if fill is None else fill, dtype)
        row[: len(values)] = values
        return row

    def mask(self, ones: int) -> np.ndarray:
        return (np.arange(self.length) < ones).astype(np.uint8)

    def describe_input(self, writer: ShardWriter) -> dict[str, Any]:
        return {"example": list(describe_start(writer.first_rows, self.options.task, self.assets(), self.tokenizer))}

    def assets(self) -> dict[str, str]:
        return self.tokenizer.assets

    def facts(self) -> dict[str, Any]:
        special = {f"{role}_id": index for role, index in self.tokenizer.roles.items()} | {
            "pad_id": self.tokenizer.pad_id
        }
        return {"max_seq_length": self.length, "vocab_size": self.tokenizer.vocab_size, **special}


class EncoderTask(TextTask):
    """Rows for an encoder such as BERT: one text or a pair, among the tokenizer's special tokens."""

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._templates = {1: Template(self.tokenizer, 1)}

    def template(self, texts: int) -> Template:
        if texts not in self._templates:
            self._templates[texts] = Template(self.tokenizer, texts)
        return self._templates[texts]

    def room(self, texts: int) -> int:
        """The tokens that a row has for this many texts."""
        special = self.template(texts).special_tokens
        if self.length < special + 2 * texts:
            raise InputError(f"The tokenizer adds {special} tokens. Raise --max_seq_length to {special + 2 * texts}.")
        return self.length - special

    def encoder_row(self, *texts: Any) -> dict[str, np.ndarray]:
        ids, types = self.template(len(texts)).fill(texts)
        if "token_type_ids" not in self.tokenizer.settings.get("model_input_names", ["token_type_ids"]):
            types = np.zeros_like(types)  # transformers would not pass them on
        return {
            "input_ids": self.padded(ids),
            "attention_mask": self.mask(len(ids)),
            "token_type_ids": self.padded(types, 0, np.uint8),
        }


def as_json(record: Any) -> tuple[bytes, bool]:
    """A whole document for the spool."""
    return json.dumps(record, separators=(",", ":")).encode(), True
