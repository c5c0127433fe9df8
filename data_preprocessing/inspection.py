"""`modelzoo inspect DIR`: a folder's statistics, some decoded samples, and whether it is intact."""

import json
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from modelzoo.common.data.shards import Shards
from modelzoo.common.data.tokenizer import Tokenizer, load_tokenizer
from modelzoo.data_preprocessing.pipeline import describe_counts
from modelzoo.errors import count

SHOWN_TOKENS = 96


def describe_shards(folder: Path, samples: int, tokenizer_name: str | None = None) -> Iterator[str]:
    shards = Shards(folder)
    manifest = shards.manifest
    yield f"{folder}: {shards.task or 'Cerebras Model Zoo'} shards"
    for name, (shape, dtype) in shards.columns.items():
        yield f"  {name}: {[len(shards), *shape]} {dtype}"
    if shards.is_ours:
        yield f"  kept: {describe_counts(manifest)}"
        facts = {
            key: manifest[key] for key in ("vocab_size", "labels", "num_classes", "mask_values") if manifest.get(key)
        }
        settings = {key: value for key, value in manifest["settings"].items() if value}
        yield "  " + ", ".join(f"{key} {value}" for key, value in (facts | settings).items())
    tokenizer = Tokenizer.from_assets(shards.assets) if "tokenizer.json" in shards.assets else None
    tokenizer = load_tokenizer(tokenizer_name) if tokenizer_name else tokenizer
    length = manifest.get("max_seq_length", SHOWN_TOKENS)
    is_corpus = shards.columns.get("data", ((0,),))[0] == ()
    for row in range(min(samples, -(-len(shards) // length) if is_corpus else len(shards))):
        yield f"sample {row}:"
        if is_corpus:
            yield f"  text: {_text(shards.span('data', row * length, (row + 1) * length), tokenizer)}"
        elif shards.columns:
            columns = {name: column[0] for name, column in shards.take(np.array([row])).items()}
            yield from (f"  {line}" for line in _describe_row(columns, shards, tokenizer))
        else:
            for name, item in shards.example(row).items():
                yield f"  {name}: " + (
                    item if isinstance(item, str) else f"{list(item.shape)} {item.dtype}, {item.min()} to {item.max()}"
                )
    shards.verify()
    yield (
        f"intact: {count(len(manifest['shards']), 'shard')}, every checksum matches"
        if shards.is_ours
        else "readable: every row"
    )
    for split in ("val", "test"):
        if (folder / split).is_dir():
            yield from describe_shards(folder / split, 0)


def _text(ids: np.ndarray, tokenizer: Tokenizer | None) -> str:
    """Quoted, so that control characters in the data cannot act on the terminal."""
    shown = ids[:SHOWN_TOKENS]
    text = repr(tokenizer.decode(shown)) if tokenizer else str(shown.tolist())
    return text + (f" and {len(ids) - len(shown)} more tokens" if len(ids) > len(shown) else "")


def _runs(mask: np.ndarray) -> str:
    return ", ".join(f"{len(list(run))} x {value}" for value, run in groupby(mask.tolist()))


def _describe_row(row: dict[str, Any], shards: Shards, tokenizer: Tokenizer | None) -> Iterator[str]:
    if "data" in row and len(row) == 1 and len(row["data"]) == 3:
        inputs, mask, labels = row["data"]
        yield f"inputs: {_text(inputs[: np.flatnonzero(mask).max(initial=0) + 1], tokenizer)}"
        yield f"loss mask: {_runs(mask)}"
        yield f"labels in the loss: {_text(labels[mask > 0], tokenizer)}"
        return
    inputs, mask = (row["input_ids"], row["attention_mask"]) if "input_ids" in row else next(iter(row.values()))[:2]
    yield f"inputs: {_text(inputs[mask > 0], tokenizer)}"
    yield f"attention mask: {_runs(mask)}"
    names = json.loads(shards.assets.get("labels.json", "[]"))
    if shards.task == "translation":
        yield f"target: {_text(row['labels'][row['decoder_attention_mask'] > 0], tokenizer)}"
    elif shards.task == "qa":
        yield f"answer: {_text(inputs[row['labels'][0] : row['labels'][1] + 1], tokenizer)}"
    elif shards.task in ("classify", "tokens"):
        labels = row["labels"][row["loss_mask"] > 0] if shards.task == "tokens" else row["labels"][None]
        yield f"labels: {[None if label == -100 else names[label] if names else label for label in labels.tolist()]}"
    elif "next_sentence_label" in row:
        yield f"segments: {_runs(row['token_type_ids'])}; the second is {'random' if row['next_sentence_label'][0] else 'the next'}"
