"""Rows that several documents share without seeing each other: the vendor's variable sequence length (VSL) layout."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from modelzoo.console import log
from modelzoo.data_preprocessing.bin_packing import pack
from modelzoo.data_preprocessing.writer import ShardWriter

GPT_FEATURES = ["input_ids", "attention_mask", "labels"]
PACKED_FEATURES = [*GPT_FEATURES, "attention_span", "position_ids"]
PADDING = "positions of padding"  # the name of their count
HIGH_PADDING = 0.03

Span = tuple[int, int]  # where a piece's bytes are in the spool


def row_features(packed: bool) -> list[str]:
    return PACKED_FEATURES if packed else GPT_FEATURES


Tokens = tuple[np.ndarray, np.ndarray]  # a piece's ids, and for each whether predicting it counts in the loss


def write_packed(
    spans: Iterable[Span],
    token_bytes: int,
    read: Callable[[int, int], Tokens],
    length: int,
    pad_id: int,
    writer: ShardWriter,
) -> None:
    """Pack pieces of 2 to `length` + 1 tokens. Each takes one position fewer, as its last token is only a label."""

    def positions(span: Span) -> int:
        return (span[1] - span[0]) // token_bytes - 1

    for members in pack(spans, positions, length):
        writer.add_row(data=_packed_row([read(*span) for span in members], length, pad_id))
        writer.counts["rows"] += 1
        writer.counts[PADDING] += length - sum(map(positions, members))
    if writer.counts[PADDING] - length > HIGH_PADDING * length * writer.counts["rows"]:  # the last row may be short
        log.warning(
            "Over %.0f%% of %s is padding, as a row has room for few documents. A higher --max_seq_length packs better.",
            100 * HIGH_PADDING,
            writer.folder,
        )


def _packed_row(pieces: Sequence[Tokens], length: int, pad_id: int) -> np.ndarray:
    """The (5, L) features. Labels are shifted within each piece, so that none is another document's token."""
    row = np.zeros((len(PACKED_FEATURES), length), np.int32)
    inputs, loss_mask, labels, attention_span, position_ids = row
    inputs[:] = labels[:] = pad_id
    start = 0
    for ids, is_counted in pieces:
        positions = np.arange(len(ids) - 1)
        place = slice(start, start + len(positions))
        inputs[place] = ids[:-1]
        labels[place] = ids[1:]
        loss_mask[place] = is_counted[1:]
        attention_span[place] = positions[::-1]
        position_ids[place] = positions
        start = place.stop
    return row


def is_padding(rows: np.ndarray) -> np.ndarray:
    """For (..., 5, L) rows, the positions that belong to no document."""
    _, loss_mask, _, attention_span, position_ids = np.moveaxis(rows, -2, 0)
    return (loss_mask == 0) & (attention_span == 0) & (position_ids == 0)


def pieces_of(row: np.ndarray) -> Iterator[np.ndarray]:
    """The (3, n) inputs, loss mask and labels of each piece in a packed row."""
    *_, attention_span, position_ids = row
    for start in np.flatnonzero((position_ids == 0) & ~is_padding(row)):
        yield row[: len(GPT_FEATURES), start : start + attention_span[start] + 1]
