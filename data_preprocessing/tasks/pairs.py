"""Pairs of texts: `finetune` and `translation`."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from modelzoo.data_preprocessing.reading.files import find_files, kind_of
from modelzoo.data_preprocessing.reading.reader import Reader
from modelzoo.data_preprocessing.reading.records import RECORD_KINDS, read_fields
from modelzoo.data_preprocessing.spool import Documents
from modelzoo.data_preprocessing.tasks.base import TextTask, as_json
from modelzoo.data_preprocessing.tasks.language import GPT_FEATURES
from modelzoo.data_preprocessing.writer import ShardWriter
from modelzoo.errors import InputError

Pair = tuple[str, str]


class Finetuning(TextTask):
    kinds, needs = RECORD_KINDS, ("eos",)

    def read(self, reader: Reader, source: Path) -> Iterator[tuple[Pair, int]]:
        keys = {self.options.prompt_key: "prompt_key", self.options.completion_key: "completion_key"}
        for texts in read_fields(reader, source, keys):
            prompt, completion = (text.strip() for text in texts) if self.options.strip else texts
            if completion:
                yield (prompt, completion), len(prompt) + len(completion)
            else:
                reader.counts["dropped/empty completion"] += 1

    def encode(self, records: list[Pair], counts: Counter[str]) -> Iterable[tuple[bytes, bool]]:
        token = self.tokenizer.backend.token_to_id(self.options.separator)
        separator = [token] if token in self.tokenizer.special else self.tokenizer.encode(self.options.separator)
        prompts, completions = (self.tokenize(texts, counts) for texts in zip(*records, strict=True))
        for prompt, completion in zip(prompts, completions, strict=True):
            # Without a prompt, end-of-text gives the first token something to follow.
            prompt, completion = prompt + separator or [self.ids["eos"]], [*completion, self.ids["eos"]]
            surplus = len(prompt) + len(completion) - (self.length + 1)
            if surplus > 0 and self.options.too_long == "drop":
                counts["dropped/too long"] += 1
            elif len(prompt) + len(completion) < self.options.min_seq_length:
                counts["dropped/too short"] += 1
            else:
                if surplus > 0:  # the start of the prompt goes first, then the end of the completion
                    counts["dropped/tokens cut from long examples"] += surplus
                    prompt = prompt[min(surplus, len(prompt) - 1) :]
                yield as_json([prompt, completion[: self.length + 1 - len(prompt)]])

    def shape(self, documents: Documents, writer: ShardWriter) -> None:
        for prompt, completion in map(json.loads, documents):
            ids = prompt + completion
            counted = self.mask(len(ids) - 1) - self.mask(len(prompt) - 1)
            writer.add_row(data=np.stack([self.padded(ids[:-1]), counted, self.padded(ids[1:])]))
            writer.counts.update({"tokens": len(ids), "tokens in the loss": len(completion)})

    def facts(self) -> dict[str, Any]:
        return super().facts() | {"features": GPT_FEATURES}


class Translation(TextTask):
    needs = ("eos",)

    def find(self, source: str) -> list[Path]:
        if not self.options.source_lang:
            raise InputError("Name the files' endings: for train.en and train.de, --source_lang en --target_lang de.")
        endings = [
            f".{language.lower()}" for language in (self.options.source_lang, self.options.target_lang) if language
        ]
        found = find_files(
            source,
            lambda path: kind_of(path) in endings,
            f"{' or '.join(endings)} files",
            Path(self.options.output_dir),
        )
        return (
            found
            if Path(source).is_file() and len(endings) == 1
            else [path for path in found if kind_of(path) == endings[0]]
        )

    def sources(self, files: list[Path]) -> list[Any]:
        """Without a target language there are only sources, for prediction."""
        if not self.options.target_lang:
            return [(file, None) for file in files]
        pairs = []
        for file in files:
            stem, _, compression = file.name.rpartition(f".{self.options.source_lang}")
            if not (target := file.with_name(f"{stem}.{self.options.target_lang}{compression}")).is_file():
                raise InputError(f"{file} has no translation beside it: {target} is missing.")
            pairs.append((file, target))
        return pairs

    def read(self, reader: Reader, source: tuple[Path, Path | None]) -> Iterator[tuple[Pair, int]]:
        files = [reader.open(path) for path in source if path]
        # Blank lines at the end of a file are not sentences.
        lengths = [max((number for number, line in file.lines() if not line.isspace()), default=0) for file in files]
        if len(set(lengths)) > 1:
            raise InputError(
                f"{source[0]} has {lengths[0]:,} lines and {source[1]} has {lengths[1]:,}. Parallel files must match line by line."
            )
        for number, lines in zip(
            range(1, lengths[0] + 1), zip_longest(*(file.lines() for file in files)), strict=False
        ):
            texts = [line.removesuffix("\n") for _, line in lines]
            faults = [
                (file.path, fault[1]) for file, text in zip(files, texts, strict=True) if (fault := file.fault(text))
            ]
            if faults:
                reader.broken(faults[0][0], number, faults[0][1])
            elif all(text.strip() for text in texts):
                yield (self.options.prefix + texts[0], "".join(texts[1:])), sum(map(len, texts))
            else:
                reader.counts["dropped/empty side"] += 1

    def encode(self, records: list[Pair], counts: Counter[str]) -> Iterable[tuple[bytes, bool]]:
        for sides in zip(*(self.tokenize(texts, counts) for texts in zip(*records, strict=True)), strict=True):
            surplus = sum(max(0, len(ids) + 1 - self.length) for ids in sides)
            if surplus and self.options.too_long == "drop":
                counts["dropped/too long"] += 1
                continue
            counts["dropped/tokens cut from long examples"] += surplus
            yield as_json([[*ids[: self.length - 1], self.ids["eos"]] for ids in sides])

    def shape(self, documents: Documents, writer: ShardWriter) -> None:
        for source, target in map(json.loads, documents):
            target = target if self.options.target_lang else []
            writer.add_row(
                input_ids=self.padded(source),
                attention_mask=self.mask(len(source)),
                labels=self.padded(target),
                decoder_attention_mask=self.mask(len(target)),
            )
            writer.counts.update({"source tokens": len(source), "target tokens": len(target)})
