"""Sentences and their translations, from parallel files or from records."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from modelzoo.data_preprocessing.options import Options
from modelzoo.data_preprocessing.reading.fields import text_problem, with_names
from modelzoo.data_preprocessing.reading.files import kind_of, one_format
from modelzoo.data_preprocessing.reading.json_files import JSON_KINDS
from modelzoo.data_preprocessing.reading.reader import Reader
from modelzoo.data_preprocessing.reading.records import RECORD_KINDS, open_records
from modelzoo.data_preprocessing.reading.tables import TABLE_KINDS
from modelzoo.data_preprocessing.spool import Documents
from modelzoo.data_preprocessing.tasks.base import TextTask, as_json
from modelzoo.data_preprocessing.writer import ShardWriter
from modelzoo.errors import InputError

Pair = tuple[str, str]


class Translation(TextTask):
    """A source is a file and its translation. Records, and sentences for prediction, have None in place of that."""

    needs = ("eos",)

    def __init__(self, options: Options) -> None:
        if not options.source_lang:
            raise InputError(
                "Name the languages as the files' endings or the records' fields do: "
                "for train.en and train.de, --source_lang en --target_lang de."
            )
        super().__init__(options)
        given = {"source_lang": options.source_lang, "target_lang": options.target_lang}
        self.languages = {flag: language for flag, language in given.items() if language}
        self.endings = [f".{language.lower()}" for language in self.languages.values()]
        self.kinds = (*self.endings, *RECORD_KINDS)

    def choose_files(self, files: list[Path]) -> list[Path]:
        parallel = [file for file in files if kind_of(file) in self.endings]
        return parallel or one_format(files, ((".parquet",), JSON_KINDS, TABLE_KINDS))

    def find(self, source: str) -> list[Path]:
        files = super().find(source)
        sources = [file for file in files if kind_of(file) == self.endings[0] or kind_of(file) not in self.endings]
        if not sources:
            raise InputError(
                f"{source} has no {self.endings[0]} file. Name one, or its folder, or correct --source_lang."
            )
        return sources

    def sources(self, files: list[Path]) -> list[Any]:
        has_twins = "target_lang" in self.languages
        return [(file, self._twin(file) if has_twins and kind_of(file) not in RECORD_KINDS else None) for file in files]

    def _twin(self, file: Path) -> Path:
        if kind_of(file) != self.endings[0]:
            raise InputError(f"{file} ends neither in {self.endings[0]} nor in {', '.join(RECORD_KINDS)}. Rename it.")
        at = file.name.lower().rindex(self.endings[0])
        compression = file.name[at + len(self.endings[0]) :]
        twin = file.with_name(f"{file.name[:at]}.{self.options.target_lang}{compression}")
        if not twin.is_file():
            raise InputError(
                f"{file} has no translation beside it. Add {twin.name}, or for prediction leave out --target_lang."
            )
        return twin

    def read(self, reader: Reader, source: tuple[Path, Path | None]) -> Iterator[tuple[Pair, int]]:
        paths = [path for path in source if path]
        sides = (
            self._from_records(reader, paths[0]) if kind_of(paths[0]) in RECORD_KINDS else _from_lines(reader, paths)
        )
        for texts in sides:
            if all(text.strip() for text in texts):
                yield (self.options.prefix + texts[0], "".join(texts[1:])), sum(map(len, texts))
            else:
                reader.counts["dropped/empty side"] += 1

    def _from_records(self, reader: Reader, path: Path) -> Iterator[list[str]]:
        """The languages are fields of each record, or of its `translation` object."""
        file = open_records(reader, path, (), {flag: [language] for flag, language in self.languages.items()})
        names = [file.find(language) or language for language in self.languages.values()]
        outer = None if names[0] in file.columns else file.find("translation")
        file.note(" to ".join(map(repr, names)) + (f", from {outer!r}" if outer else ""))
        for place, record in file.records([outer] if outer else names):
            if outer and isinstance(record.get(outer), dict):
                record = with_names(record[outer], names)
                file.count_unread(record, names)
            problems = (text_problem(record, name, flag) for name, flag in zip(names, self.languages, strict=True))
            if problem := " Also, ".join(filter(None, problems)):
                reader.broken(path, place, problem)
            else:
                yield [record[name] for name in names]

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


def _from_lines(reader: Reader, paths: list[Path]) -> Iterator[list[str]]:
    files = [reader.open(path) for path in paths]
    for file, side in zip(files, ("source", "target"), strict=False):
        reader.note(file.path, f"plain text; a {side} sentence on each line")
        first = next((line for _, line in file.lines()), "")
        if "\0" in first and (fault := file.fault(first)):  # its lines cannot even be counted
            raise InputError(f"{file.path}:1: {fault[1]}")
    # Blank lines at the end of a file are not sentences.
    lengths = [max((number for number, line in file.lines() if not line.isspace()), default=0) for file in files]
    if len(set(lengths)) > 1:
        raise InputError(
            f"{paths[0]} has {lengths[0]:,} lines and {paths[1]} has {lengths[1]:,}. Make them match line by line."
        )
    for number, *lines in zip(range(1, lengths[0] + 1), *(file.lines() for file in files), strict=False):
        texts = [line.removesuffix("\n") for _, line in lines]
        faults = [(file.path, fault[1]) for file, text in zip(files, texts, strict=True) if (fault := file.fault(text))]
        if faults:
            reader.broken(faults[0][0], number, faults[0][1])
        else:
            yield texts
