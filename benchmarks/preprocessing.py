"""Preprocessing against datatrove, and reading the shards back."""

import gzip
import json
from collections.abc import Iterator
from pathlib import Path

from measures import Measure
from processes import Timing, whole

TOKENIZER, CORPUS_BYTES, DOCUMENT_BYTES, FILES = "openai-community/gpt2", 10**8, 4000, 8
WITHOUT_EXTRA = "import sys; sys.modules['gigatoken'] = None; from modelzoo.cli.main import main; main()"
DATATROVE = """
import sys
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import DocumentTokenizer

if __name__ == "__main__":
    source, output, tokenizer = sys.argv[1:]
    steps = [JsonlReader(source), DocumentTokenizer(output, tokenizer, "<|endoftext|>", shuffle_documents=False)]
    LocalPipelineExecutor(steps, tasks=2, workers=2, logging_dir=output + "-logs", start_method="fork").run()
"""
READING = """
import sys, time, h5py, numpy as np
from modelzoo.common.data.shards import Shards
from modelzoo.data_preprocessing import preprocess, samples
from modelzoo.console import warnings_only

with open(sys.argv[1] + ".txt", "w", encoding="utf-8") as file, warnings_only():
    print(" ".join(samples._topics()) * 100, file=file, flush=True)
    preprocess("lm", file.name, sys.argv[1], tokenizer=samples.sample_folder("text", "lm"), processes=1)
shards, plain = Shards(sys.argv[1]), h5py.File(sys.argv[1] + "/shard_00000.h5")["data"]
starts = (np.random.default_rng(0).integers(len(plain) // 1024 - 1, size=100_000) * 1024).tolist()
for read in (lambda at: shards.span("data", at, at + 1025), lambda at: plain[at : at + 1025]):
    began = time.perf_counter()
    for start in starts:
        read(start).astype(np.int32)
    print(len(starts) / (time.perf_counter() - began))
"""


def documents() -> Iterator[str]:
    docs = Path("/usr/share/doc")
    for path in [*sorted(Path("/usr/share/dictd").glob("*.dict.dz")), *sorted(docs.glob("linux-doc-*/**/*.rst.gz"))]:
        with gzip.open(path, "rt", encoding="utf-8", errors="replace") as file:
            while lines := file.readlines(DOCUMENT_BYTES):
                yield "".join(lines)


def write_corpus(folder: Path) -> int:
    folder.mkdir()
    size, seen = 0, set()
    for number, text in enumerate(documents()):
        if hash(text) not in seen and size < CORPUS_BYTES:
            seen.add(hash(text))
            size += len(text.encode())
            with (folder / f"{number % FILES}.jsonl").open("a", encoding="utf-8") as file:
                print(json.dumps({"text": text}, ensure_ascii=False), file=file)
    if size < 0.9 * CORPUS_BYTES:
        raise SystemExit("This needs about 100 MB of text. On Debian: apt-get install dict-gcide dict-wn linux-doc")
    return size


def measure(scratch: Path) -> Iterator[Measure]:
    corpus = scratch / "corpus"
    size = write_corpus(corpus)
    fetch = "import sys, huggingface_hub as hub; print(hub.hf_hub_download(sys.argv[1], 'tokenizer.json'))"
    tokenizer = whole("-c", fetch, TOKENIZER).output.splitlines()[-1]

    def ours(name: str, source: Path, extra: bool = True) -> Timing:
        flags = ["--input_dir", source, "--output_dir", scratch / name, "--tokenizer", tokenizer, "--processes", 2]
        return whole(*(["-m", "modelzoo"] if extra else ["-c", WITHOUT_EXTRA]), "preprocess", "lm", *flags)

    fast = sorted((ours(f"fast-{number}", corpus) for number in range(3)), key=lambda run: run.seconds)[1]
    theirs = whole("-c", DATATROVE, corpus, scratch / "datatrove", tokenizer)
    plain = ours("plain", corpus, extra=False)
    with (scratch / "large.jsonl").open("wb") as file:
        for path in sorted(corpus.iterdir()) * 10:
            file.write(path.read_bytes())
    large = ours("large", scratch / "large.jsonl")
    yield Measure("Preprocessing: text", size / 1e6, "MB")
    yield Measure("Preprocessing: speed with gigatoken", theirs.seconds[0] / fast.seconds[0], "x", "higher", 10, None)
    yield Measure("Preprocessing: speed without", theirs.seconds[0] / plain.seconds[0], "x", "higher", 0.9, None)
    runs = {"with gigatoken": fast, "without": plain, "ten times the text in one file": large, "datatrove": theirs}
    for name, run in runs.items():
        yield Measure(f"Preprocessing: time, {name}", run.seconds[0], "s")
        yield Measure(
            f"Preprocessing: peak, {name}", run.peak_bytes / 1e6, "MB", "lower", None if run is theirs else 500
        )


def reading(scratch: Path) -> Iterator[Measure]:
    """Random windows of 1,024 tokens. Ours also verifies each block when it first reads it."""
    mapped, through_h5py = map(float, whole("-c", READING, scratch / "reading").output.split())
    yield Measure("Shard reading: speed over h5py's", mapped / through_h5py, "x", "higher", None, None)
    yield Measure("Shard reading: rate", mapped, "windows/s")
