import json
import shutil
from pathlib import Path

import numpy as np

from modelzoo.common.data.shards import Shards
from modelzoo.common.data.tokenizer import Tokenizer
from modelzoo.data_preprocessing import preprocess
from modelzoo.data_preprocessing.samples import sample_folder

TEXTS = [
    "First one.",
    "caf\u00e9 \u65e5\u672c\u8a9e \U0001f600",
    " two\r\nlines \u2028 ",
    "a <|endoftext|> inside",
    "last",
]
JSONL = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS)


def make(task, files, **options):
    """Writes the files, preprocesses them afresh, and opens the result."""
    for folder in ("in", "out"):
        shutil.rmtree(folder, ignore_errors=True)
    for name, content in files.items():
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        Path("in", name).write_bytes(content if isinstance(content, bytes) else content.encode())
    options.setdefault(
        "tokenizer", sample_folder("text", "lm" if task in ("lm", "finetune", "translation") else "bert")
    )
    preprocess(task, "in", "out", **{"processes": 1} | options)
    return Shards("out")


def decoded(shards):
    tokenizer, tokens = Tokenizer.from_assets(shards.assets), shards.span("data", 0, len(shards))
    pieces = np.split(tokens, np.flatnonzero(tokens == tokenizer.id_of("eos")) + 1)
    return [tokenizer.decode(piece[:-1]) for piece in pieces[:-1]]


def rows(shards):
    return shards.take(np.arange(len(shards)))


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def records(folder="out"):
    return [json.loads(line) for line in Path(folder, "records.jsonl").read_text().splitlines()]
