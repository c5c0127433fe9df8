"""Unmasked rows for BERT. Every token of the input is in exactly one row, not counting the random second halves."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from modelzoo.data_preprocessing.reading.documents import Piece
from modelzoo.data_preprocessing.spool import Documents
from modelzoo.data_preprocessing.tasks.base import EncoderTask
from modelzoo.data_preprocessing.tasks.language import DocumentTask
from modelzoo.data_preprocessing.writer import ShardWriter

_SENTENCE_END = re.compile(r"(?<=[.!?])(?= +[^\sa-z])|(?=\n)|(?<=[\u3002\uff01\uff1f])")
_BREAK = -1  # follows each sentence in the spool


class BertPretraining(DocumentTask, EncoderTask):
    needs = ("cls", "sep", "mask")
    dtype = np.dtype(np.int32)

    def encode(self, records: list[Piece], counts: Counter[str]) -> Iterable[tuple[bytes, bool]]:
        sentences = [_SENTENCE_END.split(text) for text, _ in records]
        encoded = iter(self.tokenize([sentence for piece in sentences for sentence in piece], counts))
        for piece, (_, ends) in zip(sentences, records, strict=True):
            ids = [token for _ in piece if (sentence := next(encoded)) for token in (*sentence, _BREAK)]
            yield np.array(ids, self.dtype).tobytes(), ends

    def shape(self, documents: Documents, writer: ShardWriter) -> None:
        random = np.random.default_rng(self.options.seed)
        for index, span in enumerate(documents.spans()):
            before = writer.counts["tokens"]
            for piece in documents.pieces(*span):
                marked = np.frombuffer(piece, self.dtype)
                tokens, breaks = marked[marked != _BREAK], np.flatnonzero(marked == _BREAK)
                writer.counts["tokens"] += len(tokens)
                self._write_rows(tokens, breaks - np.arange(len(breaks)), documents, index, random, writer)
            writer.counts["dropped/without tokens"] += writer.counts["tokens"] == before

    def _write_rows(
        self,
        tokens: np.ndarray,
        ends: np.ndarray,
        documents: Documents,
        index: int,
        random: np.random.Generator,
        writer: ShardWriter,
    ) -> None:
        room, start = self.room(1 if self.options.mlm_only else 2), 0
        while start < len(tokens):
            end = min(start + room, len(tokens))
            inner = ends[ends.searchsorted(start, "right") : ends.searchsorted(end, "right")]
            if len(inner) and end < len(tokens) and inner[-1] - start > room // 2:
                end = int(inner[-1])  # stop at a sentence's end, unless that leaves the row half empty
            writer.counts["rows"] += 1
            if self.options.mlm_only:
                writer.add_row(**self.encoder_row(tokens[start:end]))
                start = end
                continue
            inner = inner[inner < end]
            cut = int(random.choice(inner) if len(inner) else random.integers(start + 1, max(end, start + 2)))
            is_random = cut == end or random.random() < 0.5
            # A random half is as long as the true one, so that length gives nothing away.
            second = self._elsewhere(documents, index, max(1, end - cut), random) if is_random else tokens[cut:end]
            writer.add_row(
                **self.encoder_row(tokens[start:cut], second), next_sentence_label=np.array([is_random], np.uint8)
            )
            start = cut if is_random else end

    def _elsewhere(self, documents: Documents, index: int, length: int, random: np.random.Generator) -> np.ndarray:
        """Tokens from the start of a sentence in another document, or anywhere in a lone one."""
        best, width = np.empty(0, self.dtype), self.dtype.itemsize
        for _ in range(10):
            other = (index + random.integers(1, max(2, len(documents)))) % len(documents)
            first, last = documents.starts[other], documents.ends[other]
            start = first + width * random.integers(max(1, (last - first) // width - length))
            marked = np.frombuffer(documents.read(start, min(last, start + width * 4 * self.length)), self.dtype)
            breaks: Any = np.flatnonzero(marked[:-length] == _BREAK) if start > first else []
            marked = marked[breaks[0] :] if len(breaks) else marked
            best = max(best, marked[marked != _BREAK][:length], key=len)
            if len(best) == length:
                break
        return best

    def facts(self) -> dict[str, Any]:
        return super().facts() | {"disable_nsp": self.options.mlm_only}
