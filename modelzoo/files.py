"""Atomic writes, folder locks and the cache folder."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from modelzoo.errors import InputError

PARTIAL = ".partial"

_locked_here: set[Path] = set()


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path that becomes `path`, durably, only if the block finishes."""
    partial = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL}")
    try:
        yield partial
        _sync(partial)
        partial.replace(path)
        _sync(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


@contextmanager
def locked(folder: Path, advice: str, *, wait: bool = False) -> Iterator[None]:
    """Create `folder` and hold it against other jobs, then clear away what a killed job left half written.

    A POSIX record lock dies with its process and is not inherited, so orphaned workers cannot keep it.
    """
    key = folder.resolve()
    busy = InputError(f"Another job is using {folder}. {advice}")
    if key in _locked_here:
        raise busy
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = (folder / ".lock").open("a")
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose another folder.") from error
    with file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except (BlockingIOError, PermissionError):
            raise busy from None
        _locked_here.add(key)
        try:
            for leftover in folder.glob(f".*{PARTIAL}"):
                leftover.unlink()
            yield
        finally:
            _locked_here.discard(key)


def cache_dir() -> Path:
    if chosen := os.environ.get("MODELZOO_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "modelzoo"
