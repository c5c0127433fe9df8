"""Atomic writes, folder locks and the cache folder."""

import errno
import fcntl
import functools
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from modelzoo.console import log
from modelzoo.errors import InputError

PARTIAL = ".partial"

ABANDONED_SECONDS = 3600  # without a lock, a partial file that is younger may be another job's

_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP)
_REFUSED_FOR_FOLDERS = (*_UNSUPPORTED, errno.EBADF, errno.EACCES, errno.EPERM, errno.EISDIR)

_locked_here: set[Path] = set()


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path that becomes `path`, durably, only if the block finishes."""
    partial = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL}")
    try:
        yield partial
        with partial.open("rb") as file:
            sync(file)
        partial.replace(path)
        _sync_folder(path.parent)
    except OSError as error:
        if error.errno and str(error.filename or partial) == str(partial):
            error.filename = str(path)  # the name that the user knows
        raise
    finally:
        with suppress(OSError):  # on a read-only disk this fails too, and would hide the first error
            partial.unlink()


def sync(file: IO[bytes]) -> None:
    """Have what was written reach the disk, where the file system can promise that."""
    file.flush()
    with _if_supported(_UNSUPPORTED):
        os.fsync(file.fileno())


def _sync_folder(folder: Path) -> None:
    with _if_supported(_REFUSED_FOR_FOLDERS):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def _if_supported(refusals: tuple[int, ...]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in refusals:
            raise
        _warn_once("This file system refuses fsync, so a power failure could lose the newest files.")


@functools.cache
def _warn_once(message: str) -> None:
    log.warning(message)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8")


def as_read_back(data: Any) -> Any:
    """What JSON makes of it, to compare it with a file's."""
    return json.loads(json.dumps(data))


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
            has_lock = _lock(file, wait)
        except (BlockingIOError, PermissionError):
            raise busy from None
        _locked_here.add(key)
        try:
            for leftover in folder.glob(f".*{PARTIAL}"):
                with suppress(FileNotFoundError):
                    if has_lock or time.time() - leftover.stat().st_mtime > ABANDONED_SECONDS:
                        leftover.unlink()
            yield
        finally:
            _locked_here.discard(key)


def _lock(file: IO[str], wait: bool) -> bool:
    """False on a file system without locks, such as Lustre mounted without `flock`."""
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        _warn_once("This file system has no locks, so nothing keeps two jobs out of one folder. Give each its own.")
        return False
    return True


def cache_dir() -> Path:
    if chosen := os.environ.get("MODELZOO_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "modelzoo"
