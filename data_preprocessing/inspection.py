"""`modelzoo inspect DIR`: a folder's statistics, some decoded samples, and whether it is intact."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from modelzoo.common.data.shards import Shards
from modelzoo.common.data.tokenizer import Tokenizer, load_tokenizer
from modelzoo.data_preprocessing.packed_rows import PACKED_FEATURES, is_padding
from modelzoo.data_preprocessing.row_text import SHOWN_TOKENS, decoded, describe_row
from modelzoo.data_preprocessing.summary import describe_counts
from modelzoo.errors import count

POSITIONS_PER_READ = 1 << 20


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
    elif manifest.get("features") == PACKED_FEATURES and len(shards):
        yield f"  packed; padding: {_share_of_padding(shards):.2%}"
    tokenizer = Tokenizer.from_assets(shards.assets) if "tokenizer.json" in shards.assets else None
    tokenizer = load_tokenizer(tokenizer_name) if tokenizer_name else tokenizer
    length = manifest.get("max_seq_length", SHOWN_TOKENS)
    is_corpus = shards.columns.get("data", ((0,),))[0] == ()
    for row in range(min(samples, -(-len(shards) // length) if is_corpus else len(shards))):
        yield f"sample {row}:"
        if is_corpus:
            yield f"  text: {decoded(shards.span('data', row * length, (row + 1) * length), tokenizer)}"
        elif shards.columns:
            columns = {name: column[0] for name, column in shards.take(np.array([row])).items()}
            yield from (f"  {line}" for line in describe_row(columns, shards.task, shards.assets, tokenizer))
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


def _share_of_padding(shards: Shards) -> float:
    length = shards.columns["data"][0][-1]
    step = max(1, POSITIONS_PER_READ // length)
    blocks = (shards.span("data", start, start + step) for start in range(0, len(shards), step))
    return sum(int(is_padding(block).sum()) for block in blocks) / (len(shards) * length)
