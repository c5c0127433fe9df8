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
from dataclasses import fields
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from modelzoo.common.data.manifest import FORMAT_VERSION, MANIFEST, UNFINISHED
from modelzoo.common.data.permutation import permute
from modelzoo.common.data.tokenizer_settings import CHAT_TEMPLATE
from modelzoo.console import log, progress
from modelzoo.data_preprocessing import workers
from modelzoo.data_preprocessing.fast_tokenizer import FastMismatch
from modelzoo.data_preprocessing.options import Options
from modelzoo.data_preprocessing.reading.fields import UNREAD
from modelzoo.data_preprocessing.reading.files import fingerprint
from modelzoo.data_preprocessing.reading.reader import Reader
from modelzoo.data_preprocessing.spool import Documents, Spool
from modelzoo.data_preprocessing.summary import describe_counts, describe_reading
from modelzoo.data_preprocessing.tasks import Task, make_task
from modelzoo.data_preprocessing.wording import listing, printable
from modelzoo.data_preprocessing.writer import ShardWriter
from modelzoo.errors import InputError
from modelzoo.files import locked, write_json, write_text

CHUNK_CHARS, CHUNK_RECORDS = 1 << 19, 8192
SPOOL_VERSION = 3  # raise it when a task reads or encodes differently, so that older unfinished work is not continued
MAX_LEFT_OUT = 1000  # names in `data_params.json`

_ADVICE = {
    "too long": "Raise --max_seq_length, or pass --too_long truncate.",
    "too short": "Lower --min_seq_length.",
    "tokens in too short a row": "Lower --min_seq_length.",
    "broken": "Leave out --skip_bad_records to see what is wrong.",
}


def run(options: Options) -> dict[str, Any]:
    try:
        return _run(options)
    except InputError as error:
        error.args = (printable(str(error)),)  # it may quote the input, or a file's name
        raise


def _run(options: Options) -> dict[str, Any]:
    if options.task == "tokenizer":
        from modelzoo.data_preprocessing.train_tokenizer import train_tokenizer

        return train_tokenizer(options)
    task, output = make_task(options), Path(options.output_dir).expanduser()
    splits = task.find_inputs()
    job = {
        "task": options.task,
        "settings": options.content_settings(),
        **_hashes(task.assets()),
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


def _hashes(assets: dict[str, str]) -> dict[str, str]:
    """A chat template has its own, so that a folder from before templates were stored still has its tokenizer's."""
    texts = {"tokenizer_sha256": json.dumps({name: text for name, text in assets.items() if name != CHAT_TEMPLATE})}
    if CHAT_TEMPLATE in assets:
        texts["chat_template_sha256"] = assets[CHAT_TEMPLATE]
    return {key: hashlib.sha256(text.encode()).hexdigest() for key, text in texts.items()}


def _claim(output: Path, job: dict[str, Any]) -> dict[str, Any] | None:
    """Return the manifest if the folder holds this job, finished. Refuse a folder that holds anything else."""
    work = output / UNFINISHED
    record = next((path for path in (output / MANIFEST, work / "job.json") if path.exists()), None)
    if record is None:
        if others := [path.name for path in output.iterdir() if not path.name.startswith(".")]:
            raise InputError(f"{output} is not empty: it has {others[0]}. Choose another --output_dir.")
        work.mkdir(exist_ok=True)
        write_json(work / "job.json", job | {"spool_version": SPOOL_VERSION})
        return None
    try:
        before = dict(json.loads(record.read_text()))
    except (ValueError, TypeError):
        before = {}
    defaults = {item.name: item.default for item in fields(Options)}  # for flags that an earlier release lacked
    old, new = defaults | before.get("settings", {}), job["settings"]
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
    # Earlier releases did not record the template.
    knows_templates = "chat_template_sha256" in before or "chat" in before.get("settings", {})
    if knows_templates and before.get("chat_template_sha256") != job.get("chat_template_sha256"):
        changes.append("another chat template")
    if changes:
        raise InputError(
            f"{output} was made with other settings ({', '.join(changes[:3])}). Choose another --output_dir, or delete it."
        )
    if record.name != MANIFEST and before.get("spool_version") != SPOOL_VERSION:
        log.info("Starting again: another release began the unfinished job in %s.", output)
        _clear(output)
        return _claim(output, job)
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
    documents, counts, layouts = {}, {}, {}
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
                layouts[split] = reader.layouts
                if not len(documents[split]):
                    raise _nothing_left(task, split, counts[split])

        task.survey_splits(counts)
        documents = _choose(task, documents, counts)
        manifests = {
            split: _write(task, split, chosen, counts.get(split, Counter()), layouts.get(split, {}), output, job)
            for split, chosen in documents.items()
        }
    for split in sorted(manifests, key="train".__eq__):  # the top folder's comes last, and marks the job as done
        write_json(_folder(output, split) / MANIFEST, manifests[split])
    shutil.rmtree(output / UNFINISHED)
    for split, manifest in manifests.items():
        log.info("%s: %s", _folder(output, split), describe_counts(manifest))
        for line in describe_reading(manifest):
            log.info("  %s", line)
    return manifests["train"]


def _nothing_left(task: Task, split: str, counts: Counter[str]) -> InputError:
    dropped = {
        key.removeprefix("dropped/"): number
        for key, number in (+counts).items()
        if key.startswith("dropped/") and not key.startswith(UNREAD)
    }
    reasons = ", ".join(f"{number} {reason}" for reason, number in dropped.items())
    files = listing((file.name for file in task.splits.get(split, task.splits["train"])), 4)
    otherwise = "Name files that hold data." if split == "train" else "Move those files out of the input."
    advice = next((_ADVICE[reason] for reason in dropped if reason in _ADVICE), otherwise)
    return InputError(
        f"The {split} input, {files}, leaves nothing to write{f' (dropped: {reasons})' if reasons else ''}. {advice}"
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
    task: Task,
    split: str,
    documents: Documents,
    counts: Counter[str],
    layouts: dict[str, list[str]],
    output: Path,
    job: dict[str, Any],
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
        raise _nothing_left(task, split, counts)
    for name, text in task.assets().items():
        write_text(folder / name, text)
    notes = {key: number for key, number in sorted(counts.items()) if "/" not in key}
    dropped = {
        key.removeprefix("dropped/"): number for key, number in sorted(counts.items()) if key.startswith("dropped/")
    }
    files = [{"names": names, "layout": layout} for layout, names in layouts.items()]
    read_as = {"files": files, "files_left_out": task.left_out[:MAX_LEFT_OUT], **task.describe_input(writer)}
    return {
        "format_version": FORMAT_VERSION,
        **job,
        "split": split,
        **task.facts(),
        "read_as": read_as,
        "kept": {"documents": len(documents), **notes},  # a task that drops documents while shaping counts its own
        "dropped": dropped,
        "shards": writer.shards,
    }
