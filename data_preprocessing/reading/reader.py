"""The state of reading: progress, counts, how each file was understood, and what happens to a broken record."""

from collections import Counter
from pathlib import Path

from modelzoo.common.text_files import TextFile
from modelzoo.console import log
from modelzoo.data_preprocessing.options import Options
from modelzoo.data_preprocessing.wording import printable
from modelzoo.errors import InputError

SKIPS_SHOWN = 5


class Reader:
    """Opens the files of one split, and keeps account of them."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.counts: Counter[str] = Counter()
        self.layouts: dict[str, list[str]] = {}  # each way of reading, and the names of the files read that way
        self._sizes: dict[Path, int] = {}
        self._text: TextFile | None = None

    def begin(self, path: Path) -> None:
        self._sizes[path], self._text = path.stat().st_size, None

    def open(self, path: Path, newline: str | None = None) -> TextFile:
        self.begin(path)
        self._text = TextFile(path, self.options.encoding, newline, encoding_flag="--encoding")
        return self._text

    @property
    def bytes_read(self) -> int:
        unread = self._sizes[self._text.path] - self._text.bytes_read if self._text and self._text.bytes_read else 0
        return sum(self._sizes.values()) - unread

    def note(self, path: Path, layout: str) -> None:
        """Say how a file is read, for the summary and `data_params.json`."""
        self.layouts.setdefault(layout, []).append(path.name)

    def broken(self, path: Path, line: int | str, problem: str) -> None:
        """Raises, unless skipping was asked for."""
        if not self.options.skip_bad_records:
            raise InputError(f"{path}:{line}: {problem} To leave out broken records, pass --skip_bad_records.")
        self.counts["dropped/broken"] += 1
        if self.counts["dropped/broken"] <= SKIPS_SHOWN:
            log.warning("%s", printable(f"Skipped {path}:{line}: {problem}"))


class Preview(Reader):
    """For a look ahead at the input. The real reading reports what is broken."""

    def broken(self, path: Path, line: int | str, problem: str) -> None:
        pass
