"""Rows of shards in words, for `modelzoo inspect` and for the summary of a job."""

import json
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any

import numpy as np

from modelzoo.common.data.tokenizer import Tokenizer
from modelzoo.data_preprocessing.packed_rows import GPT_FEATURES, PACKED_FEATURES, is_padding, pieces_of
from modelzoo.data_preprocessing.wording import listing
from modelzoo.errors import count

SHOWN_TOKENS = 96
SHOWN_PIECES = 3  # of a packed row


def decoded(ids: np.ndarray, tokenizer: Tokenizer | None) -> str:
    """Quoted, so that control characters in the data cannot act on the terminal."""
    shown = ids[:SHOWN_TOKENS]
    text = repr(tokenizer.decode(shown)) if tokenizer else str(shown.tolist())
    return text + (f" and {len(ids) - len(shown)} more tokens" if len(ids) > len(shown) else "")


def _runs(mask: np.ndarray) -> str:
    return ", ".join(f"{len(list(run))} x {value}" for value, run in groupby(mask.tolist()))


def _describe_gpt_row(row: np.ndarray, tokenizer: Tokenizer | None) -> Iterator[str]:
    inputs, mask, labels = row
    yield f"inputs: {decoded(inputs[: np.flatnonzero(mask).max(initial=0) + 1], tokenizer)}"
    yield f"loss mask: {_runs(mask)}"
    yield f"labels in the loss: {decoded(labels[mask > 0], tokenizer)}"


def _describe_packed_row(row: np.ndarray, tokenizer: Tokenizer | None) -> Iterator[str]:
    pieces = list(pieces_of(row))
    lengths = listing(str(piece.shape[1]) for piece in pieces)
    yield f"packed: {count(len(pieces), 'document')}; lengths: {lengths}; padding: {is_padding(row).sum()}"
    for number, piece in enumerate(pieces[:SHOWN_PIECES], 1):
        yield f"document {number}:"
        yield from (f"  {line}" for line in _describe_gpt_row(piece, tokenizer))


def describe_row(
    row: dict[str, Any], task: str | None, assets: Mapping[str, str], tokenizer: Tokenizer | None
) -> Iterator[str]:
    if list(row) == ["data"] and len(row["data"]) == len(GPT_FEATURES):
        yield from _describe_gpt_row(row["data"], tokenizer)
        return
    if list(row) == ["data"] and len(row["data"]) == len(PACKED_FEATURES):
        yield from _describe_packed_row(row["data"], tokenizer)
        return
    inputs, mask = (row["input_ids"], row["attention_mask"]) if "input_ids" in row else next(iter(row.values()))[:2]
    yield f"inputs: {decoded(inputs[mask > 0], tokenizer)}"
    yield f"attention mask: {_runs(mask)}"
    names = json.loads(assets.get("labels.json", "[]"))
    if task == "translation":
        yield f"target: {decoded(row['labels'][row['decoder_attention_mask'] > 0], tokenizer)}"
    elif task == "qa":
        first, last = row["labels"]
        yield f"answer: {decoded(inputs[first : last + 1], tokenizer) if last else 'none in this row'}"
    elif task == "classify" and row["labels"].ndim:
        yield f"labels: {[names[index] for index in np.flatnonzero(row['labels'])]}"
    elif task in ("classify", "tokens"):
        labels = row["labels"][row["loss_mask"] > 0] if task == "tokens" else row["labels"][None]
        yield f"labels: {[None if label == -100 else names[label] if names else label for label in labels.tolist()]}"
    elif "next_sentence_label" in row:
        yield f"segments: {_runs(row['token_type_ids'])}; the second is {'random' if row['next_sentence_label'][0] else 'the next'}"


def describe_start(
    rows: dict[str, np.ndarray], task: str, assets: Mapping[str, str], tokenizer: Tokenizer
) -> Iterator[str]:
    """The first of some rows, or the start of a stream of tokens."""
    if "data" in rows and rows["data"].ndim == 1:
        yield f"text: {decoded(rows['data'], tokenizer)}"
    else:
        yield from describe_row({name: column[0] for name, column in rows.items()}, task, assets, tokenizer)
