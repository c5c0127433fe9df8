"""A preprocessing job.

First every document is read, cleaned and encoded into a spool, in input order; that is the slow part, which runs in
parallel and resumes. Then the documents are chosen, ordered and shaped into shards. `data_params.json` comes last.
"""

import hashlib
import json
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from itertools import islice, starmap
from pathlib import Path
from typing import Any

import numpy as np

from modelzoo.common.data.manifest import FORMAT_VERSION, MANIFEST, UNFINISHED
from modelzoo.common.data.permutation import permute
from modelzoo.console import log, progress
from modelzoo.data_preprocessing import workers
from modelzoo.data_preprocessing.fast_tokenizer import FastMismatch
from modelzoo.data_preprocessing.options import Options
from modelzoo.data_preprocessing.reading.files import fingerprint
from modelzoo.data_preprocessing.reading.reader import Reader
from modelzoo.data_preprocessing.spool import Documents, Spool
from modelzoo.data_preprocessing.tasks import Task, make_task
from modelzoo.data_preprocessing.writer import ShardWriter
from modelzoo.errors import InputError
from modelzoo.files import locked, write_json, write_text

CHUNK_CHARS, CHUNK_RECORDS = 1 << 19, 8192


def run(options: Options) -> dict[str, Any]:
    if options.task == "tokenizer":
        from modelzoo.data_preprocessing.train_tokenizer import train_tokenizer

        return train_tokenizer(options)
    task, output = make_task(options), Path(options.output_dir).expanduser()
    splits = task.find_inputs()
    job = {
        "task": options.task,
        "settings": options.content_settings(),
        "tokenizer_sha256": hashlib.sha256(json.dumps(task.assets()).encode()).hexdigest(),
        "inputs": {split: list(map(fingerprint, task.files_of(sources))) for split, sources in splits.items()},
    }
    with locked(output, "Wait for it, or choose another --output_dir."):
        if finished := _claim(output, job):
            log.info("Nothing to do: %s is complete, from the same input and settings.", output)
            return finished
        try:
            try:
                return _make(task, splits, output, job)
            except FastMismatch:
                log.warning(
                    "gigatoken and tokenizers disagree on this data, so the job starts again without gigatoken."
                )
                _clear(output)
                _claim(output, job)
                task.allow_fast = False
                return _make(task, splits, output, job)
        except InputError:  # the user will change the input or the flags, and then nothing here could be reused
            _clear(output)
            raise


def _claim(output: Path, job: dict[str, Any]) -> dict[str, Any] | None:
    """Return the manifest if the folder holds this job, finished. Refuse a folder that holds anything else."""
    work = output / UNFINISHED
    record = next((path for path in (output / MANIFEST, work / "job.json") if path.exists()), None)
    if record is None:
        if others := [path.name for path in output.iterdir() if not path.name.startswith(".")]:
            raise InputError(f"{output} is not empty: it has {others[0]}. Choose another --output_dir.")
        work.mkdir(exist_ok=True)
        write_json(work / "job.json", job)
        return None
    try:
        before = dict(json.loads(record.read_text()))
    except (ValueError, TypeError):
        before = {}
    old, new = before.get("settings", {}), job["settings"]
    changes = (
        [f"--{key} was {old.get(key)!r}" for key in new if old.get(key) != new[key]]
        if before.get("task") == job["task"]
        else ["another task"]
    )
    changes += [
        what
        for key, what in (("tokenizer_sha256", "another tokenizer"), ("inputs", "other input"))
        if before.get(key) != job[key]
    ]
    if changes:
        raise InputError(
            f"{output} was made with other settings ({', '.join(changes[:3])}). Choose another --output_dir, or delete it."
        )
    if record.name != MANIFEST:
        log.info("Carrying on the unfinished job in %s.", output)
        return None
    shutil.rmtree(work, ignore_errors=True)
    return before


def _clear(output: Path) -> None:
    """Remove this job's files. `_claim` has made sure that the folder held nothing else."""
    for path in [*(path for path in output.iterdir() if not path.name.startswith(".")), output / UNFINISHED]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def _chunks(records: Iterable[tuple[Any, int]]) -> Iterator[list[Any]]:
    chunk, chars = [], 0
    for record, size in records:
        chunk.append(record)
        if (chars := chars + size) >= CHUNK_CHARS or len(chunk) >= CHUNK_RECORDS:
            yield chunk
            chunk, chars = [], 0
    if chunk:
        yield chunk


def _make(task: Task, splits: dict[str, list[Any]], output: Path, job: dict[str, Any]) -> dict[str, Any]:
    total = {split: sum(entry["bytes"] for entry in entries) for split, entries in job["inputs"].items()}
    documents, counts = {}, {}
    with ExitStack() as stack:
        with workers.encoder(task, sum(total.values())) as encode:
            for split, sources in splits.items():
                reader, spool = Reader(task.options), stack.enter_context(closing(Spool(output / UNFINISHED, split)))
                chunks = _chunks(record for source in sources for record in task.read(reader, source))
                with progress(f"encode {split}", total[split], lines=True) as update:
                    for encoded in encode(islice(chunks, spool.state["chunks"], None)):
                        spool.append(encoded)
                        update(reader.bytes_read, f"{spool.state['documents']:,} documents")
                documents[split], counts[split] = spool.documents(), reader.counts + spool.counts
                if not len(documents[split]):
                    raise _nothing_left(split, counts[split])

        task.survey(sum(counts.values(), Counter()))
        documents = _choose(task, documents, counts)
        manifests = {
            split: _write(task, split, chosen, counts.get(split, Counter()), output, job)
            for split, chosen in documents.items()
        }
    for split in sorted(manifests, key="train".__eq__):  # the top folder's comes last, and marks the job as done
        write_json(_folder(output, split) / MANIFEST, manifests[split])
    shutil.rmtree(output / UNFINISHED)
    for split, manifest in manifests.items():
        log.info("%s: %s", _folder(output, split), describe_counts(manifest))
    return manifests["train"]


def _nothing_left(split: str, counts: Counter[str]) -> InputError:
    reasons = ", ".join(
        f"{number} {key.removeprefix('dropped/')}" for key, number in counts.items() if key.startswith("dropped/")
    )
    return InputError(
        f"The {split} input leaves nothing to write{f' (dropped: {reasons})' if reasons else ''}. "
        "Check the input and --max_seq_length."
    )


def _folder(output: Path, split: str) -> Path:
    return output if split == "train" else output / split


def _choose(task: Task, documents: dict[str, Documents], counts: dict[str, Counter[str]]) -> dict[str, Documents]:
    options, train = task.options, documents["train"]
    if options.dedup:
        firsts = np.unique(train.hashes(task.identity), return_index=True)[1]
        counts["train"]["dropped/duplicate"] += len(train) - len(firsts)
        train = train.select(np.sort(firsts))
    if options.val_fraction:
        if "val" in documents:
            raise InputError(
                "The input has validation files of its own. Leave out --val_fraction, or name the training file."
            )
        if len(train) == 1:
            train, documents["val"] = task.cut_lone_document(train, options.val_fraction)
        else:
            size = min(max(1, round(len(train) * options.val_fraction)), len(train) - 1)
            held = np.zeros(len(train), bool)
            tail = np.arange(len(train) - size, len(train))
            held[tail if options.val_split == "tail" else permute(tail, len(train), options.seed, 0)] = True
            train, documents["val"] = train.select(~held), train.select(held)
    if options.shuffle:
        blocks = (np.arange(start, min(start + (1 << 20), len(train))) for start in range(0, len(train), 1 << 20))
        train = train.select(np.concatenate([permute(block, len(train), options.seed, 1) for block in blocks]))
    return documents | {"train": train}


def _write(
    task: Task, split: str, documents: Documents, counts: Counter[str], output: Path, job: dict[str, Any]
) -> dict[str, Any]:
    folder = _folder(output, split)
    writer = ShardWriter(folder, output / UNFINISHED, int(task.options.shard_mb * 1e6))
    for leftover in folder.glob(".*.partial"):
        leftover.unlink()
    with progress(f"write {split}", None):
        task.shape(documents, writer)
        writer.finish()
    counts = +(counts + writer.counts)
    if not writer.shards:
        raise _nothing_left(split, counts)
    for name, text in task.assets().items():
        write_text(folder / name, text)
    notes = {key: number for key, number in sorted(counts.items()) if "/" not in key}
    dropped = {
        key.removeprefix("dropped/"): number for key, number in sorted(counts.items()) if key.startswith("dropped/")
    }
    return {
        "format_version": FORMAT_VERSION,
        **job,
        "split": split,
        **task.facts(),
        "kept": {"documents": len(documents), **notes},
        "dropped": dropped,
        "shards": writer.shards,
    }


def describe_counts(manifest: dict[str, Any]) -> str:
    def phrase(what: str, number: int) -> str:
        return f"{number:,} {what.removesuffix('s') if number == 1 and ' ' not in what else what}"

    kept, dropped = (", ".join(starmap(phrase, manifest[key].items())) for key in ("kept", "dropped"))
    return f"{kept}; dropped: {dropped or 'nothing'}"
