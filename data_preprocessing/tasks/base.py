"""What a task must define, and what the text tasks share."""

import json
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from modelzoo.common.data.tokenizer import find_assets, load_tokenizer
from modelzoo.console import log
from modelzoo.data_preprocessing.cleaning import clean
from modelzoo.data_preprocessing.options import Options
from modelzoo.data_preprocessing.reading.files import by_split, find_files, kind_of
from modelzoo.data_preprocessing.reading.reader import Reader
from modelzoo.data_preprocessing.spool import Documents, Encoded
from modelzoo.data_preprocessing.writer import ShardWriter
from modelzoo.errors import InputError

MAX_LABELS = 10_000


class Task:
    kinds: tuple[str, ...] = ()  # the file endings that it takes from a folder
    allow_fast = True

    def __init__(self, options: Options) -> None:
        self.options = options

    def find_inputs(self) -> dict[str, list[Any]]:
        """The sources of each split."""
        files = self.find(self.options.input_dir)
        splits = by_split(files, Path(self.options.input_dir).expanduser())
        if self.options.val_input:
            splits["val"] = self.find(self.options.val_input)
            held = {file.resolve() for file in splits["val"]}
            splits["train"] = [file for file in splits["train"] if file.resolve() not in held]
        return {split: self.sources(members) for split, members in splits.items()}

    def find(self, source: str) -> list[Path]:
        description = f"{', '.join(self.kinds)} files"
        return find_files(source, lambda path: kind_of(path) in self.kinds, description, Path(self.options.output_dir))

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

    def survey(self, counts: Counter[str]) -> None:
        """Sees the counts of all splits before any is shaped, to settle things such as the set of labels."""

    def identity(self, document: bytes) -> bytes:
        """The part of a document's first bytes that decides whether it is a repeat."""
        return document

    def cut_lone_document(self, documents: Documents, fraction: float) -> tuple[Documents, Documents]:
        raise InputError("--val_fraction needs at least two examples. Leave it out.")

    def shape(self, documents: Documents, writer: ShardWriter) -> None:
        raise NotImplementedError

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
        if (unknown := self.tokenizer.roles.get("unk")) not in (None, self.tokenizer.roles.get("eos")):
            counts["unknown tokens"] += sum(ids.count(unknown) for ids in encoded)
        return encoded

    def padded(self, values: Sequence[int] | np.ndarray, fill: int | None = None, dtype: Any = np.int32) -> np.ndarray:
        row = np.full(self.length, self.tokenizer.pad_id if fill is None else fill, dtype)
        row[: len(values)] = values
        return row

    def mask(self, ones: int) -> np.ndarray:
        return (np.arange(self.length) < ones).astype(np.uint8)

    def encoder_row(self, first: Any, second: Any = None) -> dict[str, np.ndarray]:
        """[CLS] first [SEP], and perhaps second [SEP]."""
        tail = [] if second is None else [second, [self.ids["sep"]]]
        ids = np.concatenate([[self.ids["cls"]], first, [self.ids["sep"]], *tail])
        real = self.mask(len(ids))
        return {
            "input_ids": self.padded(ids),
            "attention_mask": real,
            "token_type_ids": real - self.mask(len(first) + 2),
        }

    def assets(self) -> dict[str, str]:
        return self.tokenizer.assets

    def facts(self) -> dict[str, Any]:
        special = {f"{role}_id": index for role, index in self.tokenizer.roles.items()} | {
            "pad_id": self.tokenizer.pad_id
        }
        return {"max_seq_length": self.length, "vocab_size": self.tokenizer.vocab_size, **special}


class LabelledTask(TextTask):
    """Workers count each label under `label/NAME`. The order is the user's, a fine-tuned model's, or sorted."""

    needs = ("cls", "sep")
    labels: list[str] = []

    def survey(self, counts: Counter[str]) -> None:
        found = sorted(key.removeprefix("label/") for key in counts if key.startswith("label/"))
        if self.options.labels:
            self.labels = [label.strip() for label in self.options.labels.split(",")]
            if unknown := [label for label in found if label not in self.labels]:
                raise InputError(
                    f"The data has the label {unknown[0]!r}, which --labels lacks. Add it, or mend the data."
                )
            return
        inherited = json.loads(find_assets(str(self.options.tokenizer)).get("labels.json", "[]"))
        if inherited and set(found) <= set(inherited):
            self.labels = inherited
        elif found and all(label.isdecimal() and int(label) < MAX_LABELS for label in found):
            self.labels = [str(index) for index in range(max(map(int, found)) + 1)]
            self.labels = self.labels if set(found) <= set(self.labels) else found
        else:
            self.labels = sorted(found, key=lambda label: (label != "O", label))
        if len(self.labels) > MAX_LABELS:
            raise InputError(
                f"The data has {len(self.labels):,} labels, over the limit of {MAX_LABELS:,}. Is it the right column?"
            )
        spellings: dict[str, str] = {}
        for label in found:
            plain = unicodedata.normalize("NFKC", label).casefold()
            if (other := spellings.setdefault(plain.rstrip(".,;") or plain, label)) != label:
                raise InputError(
                    f"The labels {other!a} and {label!a} differ only in case, Unicode form or a final stop. "
                    "Mend the data, or list both in --labels."
                )
        if lone := [label for label in found if counts[f"label/{label}"] == 1]:  # a typo, or a row of totals
            shown = ", ".join(map(repr, lone[:5])) + ", ..." * (len(lone) > 5)
            log.warning("These labels occur only once, and each becomes a class: %s.", shown)

    def assets(self) -> dict[str, str]:
        return super().assets() | ({"labels.json": json.dumps(self.labels)} if self.labels else {})

    def facts(self) -> dict[str, Any]:
        return super().facts() | {"labels": self.labels, "num_labels": len(self.labels) or 1}


def as_json(record: Any) -> tuple[bytes, bool]:
    """A whole document for the spool."""
    return json.dumps(record, separators=(",", ":")).encode(), True
