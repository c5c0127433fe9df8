"""The Cerebras Model Zoo's folders of text that is already tokenized, with the methods of `Shards`."""

from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from modelzoo.errors import InputError
from modelzoo.kit.data import Lines, Tokenizer, log, padded, read_meta, read_vocabulary

from .config import T5Data


class _Text:
    task = None
    manifest: dict[str, Any] = {}

    def __init__(self, data: T5Data, *sides: Lines) -> None:
        self.data, self.sides = data, sides
        pieces = read_vocabulary(data.src_vocab_file, "src_vocab_file")
        self.ids = {piece.lower() if data.do_lower else piece: index for index, piece in enumerate(pieces)}
        if data.oov_token not in self.ids:
            raise InputError(f"{data.src_vocab_file} has no line {data.oov_token}. Add it, or set oov_token.")
        backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(self.ids, data.oov_token))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        roles = {"bos_token": data.sos_token, "eos_token": data.eos_token, "pad_token": data.pad_token}
        self.tokenizer = Tokenizer(backend.to_str(), roles)
        self.assets = self.tokenizer.assets
        self.lengths = [np.array([len(side.line(row)[0].split()) for row in range(len(side))]) for side in sides]

    def encode(self, side: int, row: int) -> list[int]:
        line, unknown = self.sides[side].line(row)[0], self.ids[self.data.oov_token]
        return [self.ids.get(piece, unknown) for piece in (line.lower() if self.data.do_lower else line).split()]


class _Corpus(_Text):
    """The documents end to end."""

    columns = {"data": ((), np.dtype(np.int32))}

    def __init__(self, data: T5Data, lines: Lines) -> None:
        super().__init__(data, lines)
        self.starts = np.cumsum([0, *self.lengths[0]])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def span(self, name: str, start: int, end: int) -> np.ndarray:
        first, last = self.starts.searchsorted([start, min(end, len(self)) - 1], "right") - 1
        tokens = [token for row in range(first, last + 1) for token in self.encode(0, row)]
        return np.array(tokens[start - self.starts[first] : end - self.starts[first]])


class _Parallel(_Text):
    def __init__(self, data: T5Data, sources: Lines, targets: Lines) -> None:
        super().__init__(data, sources, targets)
        self.most = (data.src_max_sequence_length or 512, data.tgt_max_sequence_length or 512)
        fits = [(lengths > 0) & (lengths < most) for lengths, most in zip(self.lengths, self.most, strict=True)]
        self.rows = np.flatnonzero(fits[0] & fits[1])
        if dropped := len(sources) - len(self.rows):
            log.warning("%d of %d sentence pairs are empty or too long, and are left out.", dropped, len(sources))
        self.columns = {
            name: ((most,), np.dtype(np.int32)) for name, most in zip(("input_ids", "labels"), self.most, strict=True)
        }

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        columns = {}
        for side, (ids, mask) in enumerate((("input_ids", "attention_mask"), ("labels", "decoder_attention_mask"))):
            lines = [self.encode(side, row) + [self.tokenizer.id_of("eos")] * side for row in self.rows[rows]]
            columns[ids] = np.stack([padded(line, self.most[side], self.tokenizer.pad_id) for line in lines])
            columns[mask] = np.stack([padded([1] * len(line), self.most[side]) for line in lines])
        return columns


def open_tokenized_text(folder: Path, data: T5Data) -> Any:
    if data.data_processor != "TransformerDynamicDataProcessor":
        return _Corpus(data, Lines([(folder / name, int(lines)) for name, lines in read_meta(folder, 2)]))
    entries = read_meta(folder, 3)  # these paths are used as written
    return _Parallel(data, *(Lines([(Path(entry[side]), int(entry[2])) for entry in entries]) for side in (0, 1)))
