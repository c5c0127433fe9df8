"""Documents as streams of tokens: `lm` and `t5`."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from modelzoo.data_preprocessing.fast_tokenizer import FastTokenizer
from modelzoo.data_preprocessing.packed_rows import (
    GPT_FEATURES,  # noqa: F401  (programs import it from here)
    Span,
    Tokens,
    row_features,
    write_packed,
)
from modelzoo.data_preprocessing.reading.documents import DOCUMENT_KINDS, Piece, read_documents
from modelzoo.data_preprocessing.reading.reader import Reader
from modelzoo.data_preprocessing.spool import Documents
from modelzoo.data_preprocessing.tasks.base import TextTask
from modelzoo.data_preprocessing.writer import ShardWriter
from modelzoo.errors import InputError


class DocumentTask(TextTask):
    kinds = DOCUMENT_KINDS

    @cached_property
    def dtype(self) -> np.dtype:
        return np.dtype(np.min_scalar_type(self.tokenizer.vocab_size))

    def read(self, reader: Reader, source: Path) -> Iterator[tuple[Piece, int]]:
        return ((piece, len(piece[0])) for piece in read_documents(reader, source, self._cuts_cleanly))

    def _cuts_cleanly(self, left: str, right: str) -> bool:
        first, second, whole = (
            self.tokenizer.backend.encode(text, add_special_tokens=False).ids for text in (left, right, left + right)
        )
        return first + second == whole

    def cut_lone_document(self, documents: Documents, fraction: float) -> tuple[Documents, Documents]:
        tokens = int(documents.ends[0] - documents.starts[0]) // self.dtype.itemsize
        held = round(tokens * fraction)
        if not 2 <= held <= tokens - 2:
            raise InputError(f"The one document has {tokens} tokens, too few to split. Leave out --val_fraction.")
        return documents.cut((tokens - held) * self.dtype.itemsize)


class LanguageModelling(DocumentTask):
    needs = ("eos",)
    takes_start_token = True

    @cached_property
    def _fast(self) -> FastTokenizer | None:
        return FastTokenizer.of(self.tokenizer)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_fast"}

    def read(self, reader: Reader, source: Path) -> Iterator[tuple[Any, int]]:
        """Each piece also says whether it starts its document, which the worker that gets it could not tell."""
        starts = True
        for (text, ends), size in super().read(reader, source):
            yield (text, starts, ends), size
            starts = ends

    def encode(self, records: list[tuple[str, bool, bool]], counts: Counter[str]) -> Iterable[tuple[bytes, bool]]:
        texts = [text for text, _, _ in records]
        fast = self._fast if self.allow_fast else None
        encoded: Any = fast.encode_many(self.cleaned(texts)) if fast else self.tokenize(texts, counts)
        end = np.array([self.ids["eos"]], self.dtype).tobytes()
        has_start_token = self.takes_start_token and self.tokenizer.start_ids
        for ids, (_, starts, ends) in zip(encoded, records, strict=True):
            if starts and has_start_token:
                ids = self.tokenizer.with_start(ids)
            data = np.asarray(ids, self.dtype).tobytes()
            yield data + end if ends else data, ends

    def shape(self, documents: Documents, writer: ShardWriter) -> None:
        writer.counts["tokens"] = int((documents.ends - documents.starts).sum()) // self.dtype.itemsize
        if self.options.format == "corpus":
            for block in documents.stream():
                writer.add(data=np.frombuffer(block, self.dtype))
        elif self.options.pack_documents:
            self._write_packed(documents, writer)
        elif self.options.no_pack:
            for span in documents.spans():
                self._write_windows(documents.pieces(*span), writer, self.options.min_seq_length)
        else:
            self._write_windows(documents.stream(), writer, 2)

    def _write_packed(self, documents: Documents, writer: ShardWriter) -> None:
        """A document that is longer than a row is cut as `_write_windows` cuts it. Others stay whole."""
        token_bytes = self.dtype.itemsize
        row_bytes = self.length * token_bytes

        def pieces() -> Iterator[Span]:
            for start, end in documents.spans():
                if end - start == token_bytes:
                    writer.counts["dropped/documents without a token"] += 1
                    writer.counts["tokens"] -= 1
                for first in range(start, end - token_bytes, row_bytes):
                    yield first, min(first + row_bytes + token_bytes, end)

        def read(start: int, end: int) -> Tokens:
            ids = np.frombuffer(documents.read(start, end), self.dtype)
            return ids, np.ones(len(ids), bool)

        write_packed(pieces(), token_bytes, read, self.length, self.tokenizer.pad_id, writer)

    def _write_windows(self, blocks: Iterable[bytes], writer: ShardWriter, shortest: int) -> None:
        """Windows of L + 1 tokens that share their edges, so each token after the first is a label once."""
        length, held = self.length, np.empty(0, np.int32)
        for block in blocks:
            held = np.concatenate([held, np.frombuffer(block, self.dtype).astype(np.int32)])
            rows = max(0, len(held) - 1) // length
            inputs, labels = (held[shift : rows * length + shift].reshape(rows, length) for shift in (0, 1))
            writer.add(data=np.stack([inputs, np.ones_like(inputs), labels], 1))
            writer.counts["rows"] += rows
            held = held[rows * length :]
        if len(held) >= max(2, shortest):
            writer.add_row(data=np.stack([self.padded(held[:-1]), self.mask(len(held) - 1), self.padded(held[1:])]))
            writer.counts["rows"] += 1
        elif len(held) > 1:
            writer.counts["dropped/tokens in too short a row"] += len(held) - 1
            writer.counts["tokens"] -= len(held) - 1

    def facts(self) -> dict[str, Any]:
        return super().facts() | {"features": row_features(self.options.pack_documents)}


class SpanCorruption(LanguageModelling):
    """The same corpus; the reader cuts and corrupts it."""

    takes_start_token = False

    def facts(self) -> dict[str, Any]:
        return TextTask.facts(self)
