"""Failures of the machine, such as a full disk or a lack of permission, in words that name the cause and the fix."""

import errno
import os
import re
import resource
from pathlib import Path

from modelzoo.errors import InputError, ModelZooError, RunError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NOT_ALLOWED = (errno.EACCES, errno.EPERM)
_TOO_MANY_FILES = (errno.EMFILE, errno.ENFILE)
_FAILING_DISK = (errno.EIO, errno.ESTALE)
_FROM_BAD_CONTENT = (None, errno.EINVAL, errno.EOVERFLOW)  # the last two are from a damaged offset


def explain_os_error(error: BaseException) -> ModelZooError | None:
    """A short error for a fault of the machine. None for any other, which may be a fault in the user's code."""
    number, path = _number_and_path(error)
    reason = os.strerror(number or 0)
    if number in _TOO_MANY_FILES:
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return RunError(f"Too many files are open: the limit is {limit:,}. Raise it with `ulimit -n`.")
    if number in _NO_ROOM:
        return RunError(
            f"Cannot write to {path or 'the disk'}: {reason}. Free some disk space; the same command then carries on."
        )
    if number in _NOT_ALLOWED and path and _is_unreadable(path):
        return InputError(f"Cannot read {path}: {reason}. Check its permissions, and those of its folders.")
    if number == errno.EROFS or (number in _NOT_ALLOWED and path):
        return InputError(f"Cannot write to {path or 'the disk'}: {reason}. Choose another folder.")
    if number in _FAILING_DISK:
        return RunError(f"Cannot use {path or 'a file'}: {reason}. Check the disk or the mount, and try again.")
    return None


def raise_if_unreadable(path: os.PathLike[str], error: BaseException) -> None:
    """Call this before blaming a file's content for `error`. It raises if the system refused to read the file."""
    if isinstance(error, OSError) and error.errno not in _FROM_BAD_CONTENT:
        assert error.errno is not None
        reason = os.strerror(error.errno)  # h5py's own text is a paragraph
        if error.errno in _NOT_ALLOWED:
            raise InputError(f"Cannot read {path}: {reason}. Check its permissions.") from error
        explained = explain_os_error(OSError(error.errno, reason, os.fspath(path)))
        raise explained or RunError(f"Cannot read {path}: {reason}.") from error


def check_readable(path: os.PathLike[str]) -> None:
    """For a library that hides why it cannot open a file: safetensors says "No such file", whatever the cause."""
    try:
        Path(path).open("rb").close()
    except OSError as error:
        raise_if_unreadable(path, error)


def _number_and_path(error: BaseException) -> tuple[int | None, str | None]:
    """Libraries in Rust and C++ give the error's number only in their text."""
    if isinstance(error, OSError) and error.errno:
        return error.errno, error.filename and str(error.filename)
    if from_rust := re.search(r'\(os error (\d+)\)(?: at path "(.*)")?', str(error)):
        return int(from_rust[1]), from_rust[2]
    return (errno.EMFILE if "Too many open files" in str(error) else None), None


def _is_unreadable(path: str) -> bool:
    """The system gives one error for a refused read and a refused write."""
    try:
        os.stat(path)
    except OSError as error:
        return error.errno in _NOT_ALLOWED
    return not os.access(path, os.R_OK, effective_ids=True)
