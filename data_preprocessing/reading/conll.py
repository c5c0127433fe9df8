"""Tagged words in columns, with a blank line between sentences: CoNLL-2003, CoNLL-U, and numbered columns."""

import re
import unicodedata
from collections.abc import Iterator
from itertools import groupby, islice
from pathlib import Path

from modelzoo.data_preprocessing.reading.files import kind_of
from modelzoo.data_preprocessing.reading.reader import Reader
from modelzoo.errors import InputError

Sentence = tuple[list[str], list[str]]  # words, and their tags if they have any

SAMPLE_LINES = 2000  # decide the layout
CONLLU_COLUMNS = ["id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]

_WORD_ID = re.compile(r"[0-9]{1,9}")
_MULTIWORD_RANGE = re.compile(r"[0-9]+-[0-9]+")
_EMPTY_NODE = re.compile(r"[0-9]+\.[0-9]+")
_NUMBERING = re.compile(r"[0-9][0-9._-]*")
_SPAN_TAG = re.compile(r"O|[BIOESLUM]-.+|[BIES]")
_BLANKS = ("_", "-")


def _cells(line: str) -> list[str]:
    return re.split(" *\t[ \t]*" if "\t" in line else " +", line)


def _words_and_marks(sentence: str) -> list[str]:
    """As treebanks have them. Marks inside a word stay there, and so do those of `@name` and `#topic`."""
    words = []
    for piece in sentence.split():
        is_mark = [unicodedata.category(letter).startswith("P") and letter not in "@#" for letter in piece]
        inner = [place for place, mark in enumerate(is_mark) if not mark]
        start, end = (inner[0], inner[-1] + 1) if inner else (0, len(piece))
        words += [*piece[:start], piece[start:end], *piece[end:]]
    return words


def _ends_sentence(line: str) -> bool:
    return not line or (line.startswith("-DOCSTART-") and _cells(line)[0] == "-DOCSTART-")


def _counts_words(sentence: list[list[str]]) -> bool:
    """Whether the first column numbers the words, from 1 or from 0."""
    ids = [row[0] for row in sentence if not (_MULTIWORD_RANGE.fullmatch(row[0]) or _EMPTY_NODE.fullmatch(row[0]))]
    return any(ids == [str(start + index) for index in range(len(ids))] for start in (0, 1))


class ConllFile:
    """Finds the columns of words and of tags from the start of a file. Columns are counted from 0 here."""

    def __init__(self, reader: Reader, path: Path, is_test: bool) -> None:
        self.reader, self.path, self.options = reader, path, reader.options
        lines = [line.strip(" \t\n") for _, line in islice(reader.open(path).lines(), SAMPLE_LINES)]
        lines = [line for line in lines if not line.startswith("#")]
        self._sample = [list(map(_cells, group)) for ends, group in groupby(lines, _ends_sentence) if not ends]
        self._rows = [row for sentence in self._sample for row in sentence]
        self.width = max(map(len, self._rows), default=0)
        self.is_numbered = self._is_numbered()
        self.is_conllu = self.is_numbered and self.width == len(CONLLU_COLUMNS)
        self.word = self._word_column()
        has_only_words = self.width == self.word + 1 and not self.options.word_column
        self.tag = None if self.options.no_labels or (is_test and has_only_words) else self._tag_column()

    def _is_numbered(self) -> bool:
        if kind_of(self.path) == ".conllu" and self.width == len(CONLLU_COLUMNS):
            return True
        # Most sentences, not all: one with a line missing must not turn the numbers into words.
        numbered = [sentence for sentence in self._sample if _counts_words(sentence)]
        is_certain = self.width == len(CONLLU_COLUMNS) or any(len(sentence) > 1 for sentence in numbered)
        if self.width == 2 and self._holds_span_tags(1):  # the words themselves are numbers
            return False
        return self.width > 1 and is_certain and len(numbered) > len(self._sample) / 2

    def _values(self, column: int) -> list[str]:
        rows = (row for row in self._rows if not _MULTIWORD_RANGE.fullmatch(row[0]))
        return [row[column] for row in rows if -len(row) <= column < len(row)]

    def _holds_span_tags(self, column: int) -> bool:
        values = self._values(column)
        return sum(1 for value in values if _SPAN_TAG.fullmatch(value)) > 0.9 * len(values)

    def _column(self, flag: str) -> int:
        name = getattr(self.options, flag)
        if self.is_conllu and name.lower() in CONLLU_COLUMNS:
            return CONLLU_COLUMNS.index(name.lower())
        if _WORD_ID.fullmatch(name) and 1 <= int(name) <= self.width:
            return int(name) - 1
        names = f", or one of {', '.join(CONLLU_COLUMNS)}" if self.is_conllu else ""
        raise InputError(f"{self.path} has no column {name!r}. Give --{flag} a position from 1 to {self.width}{names}.")

    def _word_column(self) -> int:
        if self.options.word_column:
            return self._column("word_column")
        if self.is_numbered:
            return 1
        # OntoNotes begins each line with its document's name, and WebAnno with a number such as 3-14.
        first = self._values(0)
        are_names = self.width > 4 and len(set(first)) <= len(self._sample)
        are_numbers = self.width > 2 and all(_NUMBERING.fullmatch(value) for value in first)
        if (are_names or are_numbers) and len(first) > 2 * len(self._sample) and not self.options.no_labels:
            raise InputError(
                f"{self.path}: the first column holds no words, as in {' '.join(self._rows[0])[:80]!r}. "
                "Name the columns with --word_column and --tag_column, counting from 1."
            )
        return 0

    def _tag_column(self) -> int:
        """-1 is each line's last cell."""
        if self.options.tag_column:
            return self._column("tag_column")
        if self.is_conllu:
            return CONLLU_COLUMNS.index("upos")
        others = [column for column in range(self.is_numbered, self.width) if column != self.word]
        last_is_blank = all(value in _BLANKS for value in self._values(-1))
        if not self.is_numbered and not self.options.word_column and not (last_is_blank and len(others) > 1):
            return -1
        # Entities are preferred to CoNLL-2003's phrase chunks, and GermEval's outer ones to its nested ones.
        if spans := list(filter(self._holds_span_tags, others)):
            return min(spans, key=lambda column: not {"B-NP", "I-NP"}.isdisjoint(self._values(column)))
        if len(others) == 1:
            return others[0]
        if not others:
            raise InputError(f"{self.path} has words and no tags. Pass --no_labels.")
        raise InputError(
            f"{self.path}: the words are in column {self.word + 1}, and the tags could be in several, as in "
            f"{' '.join(self._rows[0])[:80]!r}. Name theirs with --tag_column, counting from 1."
        )

    def _has_a_sentence_on_each_line(self) -> bool:
        """Data for prediction may be plain sentences, or columns like those for training."""
        if not self.options.no_labels or self.options.word_column:
            return False
        if self.width == 1:
            return len(self._sample) == 1 or all(len(sentence) == 1 for sentence in self._sample)
        is_regular = all(len(row) == self.width for row in self._rows)
        has_columns = self.is_numbered or (len(self._sample) > 1 and len(self._rows) > 2 * len(self._sample))
        return not (self.is_conllu or self._holds_span_tags(-1) or (is_regular and has_columns))

    def sentences(self) -> Iterator[Sentence]:
        if self._has_a_sentence_on_each_line():
            self.reader.note(self.path, "plain text; a sentence on each line, without tags")
            words_of = _words_and_marks if self.options.split_punctuation else str.split
            return ((words_of(line), []) for _, line in self._lines() if line.split())
        form = "CoNLL-U" if self.is_conllu else "numbered columns" if self.is_numbered else "columns"
        tags = "no tags" if self.tag is None else f"tags from {self._describe(self.tag)}"
        self.reader.note(self.path, f"{form}; words from {self._describe(self.word)}, {tags}")
        return self._sentences_in_columns()

    def _describe(self, column: int) -> str:
        if column < 0:
            return "the last column"
        return f"column {column + 1}" + (f" ({CONLLU_COLUMNS[column].upper()})" if self.is_conllu else "")

    def _lines(self) -> Iterator[tuple[int, str]]:
        file = self.reader.open(self.path)
        for number, line in file.lines():
            if fault := file.fault(line):
                self.reader.broken(self.path, number, fault[1])
            else:
                yield number, line.strip(" \t\n")

    def _sentences_in_columns(self) -> Iterator[Sentence]:
        for is_gap, lines in groupby(self._lines(), lambda numbered: _ends_sentence(numbered[1])):
            rows = [] if is_gap else list(self._word_rows(lines))
            tags = [] if self.tag is None else [row[self.tag] for row in rows]
            if self.is_conllu and self.tag == CONLLU_COLUMNS.index("upos") and set(tags) == {"_"}:
                tags = []  # a blind test set
            if rows:
                yield [row[self.word] for row in rows], tags

    def _word_rows(self, lines: Iterator[tuple[int, str]]) -> Iterator[list[str]]:
        has_begun = False
        for number, line in lines:
            cells = _cells(line)
            if self._is_comment(line, cells, has_begun):
                self.reader.counts["comment lines"] += 1
            elif self.is_numbered and _MULTIWORD_RANGE.fullmatch(cells[0]):  # its words follow, each with its tag
                self.reader.counts["dropped/multiword ranges"] += 1
            elif self.is_numbered and _EMPTY_NODE.fullmatch(cells[0]):
                self.reader.counts["dropped/empty nodes"] += 1
            elif problem := self._problem(cells):
                self.reader.broken(self.path, number, f"{line[:40]!r} {problem}")
            else:
                has_begun = True
                yield cells

    def _is_comment(self, line: str, cells: list[str], has_begun: bool) -> bool:
        if self.is_numbered:
            return line.startswith("#")
        # Elsewhere # may be a word, and a tweet may begin with a hashtag.
        return not has_begun and line.startswith("# ") and (len(cells) > 4 or "=" in line)

    def _problem(self, cells: list[str]) -> str | None:
        if self.is_numbered and not _WORD_ID.fullmatch(cells[0]):
            return "does not begin with the word's number, as other lines do."
        if self.tag == -1 and len(cells) < 2:
            return "has no tag. For untagged sentences, pass --no_labels."
        if len(cells) <= max(self.word, self.tag or 0):
            return f"has {len(cells)} columns, and other lines have {self.width}."
        return None
