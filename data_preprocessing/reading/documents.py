"""Documents from text files and records, in pieces small enough to keep memory bounded."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path

from modelzoo.data_preprocessing.reading.files import kind_of
from modelzoo.data_preprocessing.reading.reader import Reader
from modelzoo.data_preprocessing.reading.records import RECORD_KINDS, read_texts

TEXT_KINDS = (".txt", ".text", ".raw")
DOCUMENT_KINDS = (*TEXT_KINDS, *RECORD_KINDS)
PIECE_CHARS = 1 << 17

Piece = tuple[str, bool]  # text, and whether it ends its document
CutTest = Callable[[str, str], bool]

# Best first: before a lone space between words, before a line, before punctuation, anywhere.
_CUTS = [re.compile(pattern) for pattern in (r"(?<=\w) \w", r"(?<=\S)\n", r"(?<=\w)[^\w\s]", r"(?s).")]
_AROUND_CUT, _TRIES = 200, 8
_DOCUMENT_ENDS = {
    "file": "each file is a document",
    "line": "each line is a document",
    "blank_line": "a blank line ends a document",
    "pattern": "a line that matches --document_pattern starts a document",
}


def _cut(text: str, start: int, is_clean: CutTest) -> tuple[int, bool]:
    """A place near `start + PIECE_CHARS` where the two sides give the same tokens apart as together."""
    low, high = start + PIECE_CHARS // 2, start + PIECE_CHARS
    for pattern in _CUTS:
        for match in islice(pattern.finditer(text, low, high), _TRIES):
            at = match.start()
            if is_clean(text[at - _AROUND_CUT : at], text[at : at + _AROUND_CUT]):
                return at, True
    return high, False


def _pieces(reader: Reader, parts: Iterable[Piece], is_clean: CutTest) -> Iterator[Piece]:
    """Join and cut arbitrary parts of documents into pieces of bounded size."""
    held: list[str] = []
    size, begun = 0, False
    for part, ends in parts:
        held.append(part)
        if (size := size + len(part)) <= PIECE_CHARS + _AROUND_CUT and not ends:
            continue
        text, start = "".join(held), 0
        while len(text) - start > PIECE_CHARS + _AROUND_CUT:
            end, clean = _cut(text, start, is_clean)
            if not clean:
                reader.counts["cuts inside a word"] += 1
            yield text[start:end], False
            start, begun = end, True
        held, size = ([], 0) if ends else ([text[start:]], len(text) - start)
        if ends:
            if text or begun:
                yield text[start:], True
            else:
                reader.counts["dropped/empty"] += 1
            begun = False


def _text_parts(reader: Reader, path: Path) -> Iterator[Piece]:
    file, rule = reader.open(path), reader.options.document_end
    reader.note(path, f"plain text; {_DOCUMENT_ENDS[rule]}")
    if rule == "file":
        yield from ((block, False) for block in file.blocks())
        yield "", True
        return
    pattern, is_open, gap = re.compile(reader.options.document_pattern or ""), False, ""
    for number, line in file.lines():
        if fault := file.fault(line):
            reader.broken(path, number, fault[1])
        elif rule == "line":
            yield "" if line.isspace() else line.removesuffix("\n"), True
        elif rule == "blank_line":
            if line.isspace() and is_open:
                yield "", True
            elif not line.isspace():
                yield "\n" * is_open + line.removesuffix("\n"), False
            is_open = not line.isspace()
        elif line.isspace() and not is_open:  # white space before the first match joins the first document
            gap += line
        else:
            if is_open and pattern.search(line.removesuffix("\n")):
                yield "", True
            yield gap + line, False
            is_open, gap = True, ""
    if is_open:
        yield "", True


def read_documents(reader: Reader, path: Path, is_clean: CutTest = lambda left, right: True) -> Iterator[Piece]:
    parts: Iterable[Piece]
    if kind_of(path) in RECORD_KINDS:
        texts = read_texts(reader, path)
        parts = ((text.strip() if reader.options.strip else text, True) for text in texts)
    else:
        parts = _text_parts(reader, path)
        if reader.options.strip:
            parts = _stripped(parts)
    return _pieces(reader, parts, is_clean)


def _stripped(parts: Iterable[Piece]) -> Iterator[Piece]:
    begun, trailing = False, ""
    for text, ends in parts:
        text = trailing + text if begun else text.lstrip()
        body = text.rstrip()
        begun, trailing = (begun or bool(body)) and not ends, "" if ends else text[len(body) :]
        yield body, ends
