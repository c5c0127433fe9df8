"""What commands print: log lines, progress, and errors with their exit status."""

import io
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from modelzoo.errors import ModelZooError
from modelzoo.memory import explain_too_large
from modelzoo.os_errors import explain_os_error

log = logging.getLogger("modelzoo")

SECONDS_BETWEEN_PROGRESS_LINES = 10


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # The stream is looked up each time, so that a live bar can keep itself below the lines.
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        print(prefix + record.getMessage(), file=sys.stdout, flush=True)


_console = _Console(logging.INFO)
log.addHandler(_console)
log.setLevel(logging.DEBUG)
log.propagate = False


@contextmanager
def level_kept() -> Iterator[None]:
    """Undo any `set_level` inside."""
    level = _console.level
    try:
        yield
    finally:
        _console.setLevel(level)


@contextmanager
def warnings_only() -> Iterator[None]:
    with level_kept():
        _console.setLevel(max(_console.level, logging.WARNING))
        yield


def set_level(level: str) -> None:
    _console.setLevel(level.upper())


def aligned(rows: list[list[str]]) -> str:
    """A table as lines of text. A cell may be a user's text, so what a terminal would act on is spelt out."""
    rows = [["".join(one if one.isprintable() else repr(one)[1:-1] for one in cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


@contextmanager
def progress(title: str, total: int | None, done: int = 0, *, lines: bool = False) -> Iterator[Callable[..., None]]:
    """Yield `update(done, note="")`. A terminal gets a live bar; with `lines`, a pipe gets a line now and then."""
    if _console.level > logging.INFO or not sys.stdout.isatty():
        last = time.monotonic()

        def report(done: int, note: str = "") -> None:
            nonlocal last
            if lines and time.monotonic() - last > SECONDS_BETWEEN_PROGRESS_LINES:
                last = time.monotonic()
                log.info("%s: %s", title, f"{done / total:.0%} {note}".strip() if total else f"{done:,} {note}".strip())

        yield report
        return

    from rich import progress as bars

    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeRemainingColumn(),
        bars.TextColumn("{task.fields[note]}", markup=False),
    )
    with bars.Progress(*columns, transient=True, refresh_per_second=4) as bar:
        task = bar.add_task(title, total=total, completed=done, note="")
        yield lambda done, note="": bar.update(task, completed=done, note=note)


@contextmanager
def command() -> Iterator[None]:
    """Wrap an entry point: our errors and the machine's become a message and an exit status; others keep a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # users' text is printed, and the locale may be ASCII
    try:
        yield
    except ModelZooError as error:
        _exit_with(error)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        raise SystemExit(130) from None
    except BrokenPipeError:  # the reader of our output, such as `head`, has left
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise SystemExit(1) from None
    except Exception as error:
        explained = explain_os_error(error) or explain_too_large(error)
        if explained is None:
            raise
        explained.__cause__ = error
        _exit_with(explained)


def _exit_with(error: ModelZooError) -> NoReturn:
    if _console.level <= logging.DEBUG:
        sys.excepthook(type(error), error, error.__traceback__)
    else:
        print(f"Error: {error}", file=sys.stderr)
    raise SystemExit(error.exit_status) from None
