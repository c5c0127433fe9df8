"""Reading text as people save it: with any byte-order mark, any line ending, compressed or not."""

import gzip
import io
import re
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from modelzoo.errors import InputError, import_extra

COMPRESSED = (".gz", ".zst")
MAX_LINE_CHARS = 128 << 20

_OTHER_ARCHIVES = (".zip", ".bz2", ".xz", ".7z", ".rar", ".tar", ".tgz")
_LONGEST_MARK = 4
_ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
_UNDECODED = re.compile("[\udc80-\udcff]")


class TextFile:
    """A file's text, with every line ending read as a newline unless `newline` says otherwise.

    A byte-order mark overrides `encoding`. Messages offer `encoding_flag`, where the command has one.
    """

    def __init__(
        self, path: Path, encoding: str = "utf-8", newline: str | None = None, *, encoding_flag: str | None = None
    ) -> None:
        self.path, self.encoding, self._newline = path, encoding, newline
        self._encoding_flag = encoding_flag
        self._raw: IO[bytes] | None = None

    @property
    def bytes_read(self) -> int:
        return self._raw.tell() if self._raw and not self._raw.closed else 0

    def _read(self, method: str, size: int) -> Iterator[str]:
        if self.path.suffix.lower() in _OTHER_ARCHIVES:
            raise InputError(
                f"{self.path} is an archive, and only {' and '.join(COMPRESSED)} files are read. Unpack it."
            )
        damaged: tuple[type[BaseException], ...] = (EOFError, zlib.error, gzip.BadGzipFile)
        try:
            with self.path.open("rb") as self._raw:
                stream: Any = self._raw
                if self.path.suffix.lower() == ".gz":
                    stream = gzip.open(stream)  # noqa: SIM115
                elif self.path.suffix.lower() == ".zst":
                    zstd = import_extra(_ZSTD, f"Reading {self.path}", "backports.zstd")
                    window = zstd.DecompressionParameter.window_log_max  # large corpora come from `zstd --long=31`
                    stream = zstd.open(stream, options={window: window.bounds()[1]})
                    damaged = (EOFError, zstd.ZstdError)
                read = getattr(self._decoded(stream), method)
                while text := read(size):
                    yield text
        except damaged as error:
            raise InputError(f"{self.path} is truncated or damaged ({error}). Fetch or compress it again.") from error
        except UnicodeError as error:
            raise InputError(f"{self.path} is not valid {self.encoding} text. {self._fix('utf-16-le')}") from error
        except OSError as error:
            raise InputError(f"Cannot read {self.path}: {error.strerror}.") from error

    def _decoded(self, stream: io.BufferedReader) -> io.TextIOWrapper:
        # The WHATWG decoders would take UTF-32's mark for UTF-16's. This call knows both, and guesses nothing.
        start = stream.peek(_LONGEST_MARK)
        if not start[:_LONGEST_MARK].isascii():  # no mark is ASCII, and the import takes a tenth of a compile
            from bs4.dammit import EncodingDetector

            after_mark, marked_encoding = EncodingDetector.strip_byte_order_mark(start)
            stream.read(len(start) - len(after_mark))
            self.encoding = marked_encoding or self.encoding
        # Undecodable bytes pass as surrogates, so that the reader can name the line and perhaps skip it.
        return io.TextIOWrapper(stream, self.encoding, "surrogateescape", self._newline)

    def lines(self) -> Iterator[tuple[int, str]]:
        """Numbered lines, with their endings. Pass each to `fault`."""
        for number, line in enumerate(self._read("readline", MAX_LINE_CHARS + 1), 1):
            if len(line) > MAX_LINE_CHARS:
                limit = f"{MAX_LINE_CHARS >> 20} million characters"
                raise InputError(f"{self.path}:{number}: the line is over the limit of {limit}. Split the record.")
            yield number, line

    def blocks(self, size: int = 1 << 18) -> Iterator[str]:
        """Pieces of checked text, cut anywhere."""
        line = 1
        for block in self._read("read", size):
            if found := self.fault(block):
                raise InputError(f"{self.path}:{line + block.count(chr(10), 0, found[0])}: {found[1]}")
            line += block.count("\n")
            yield block

    def text(self, limit: int) -> str:
        parts, size = [], 0
        for block in self.blocks():
            if (size := size + len(block)) > limit:
                raise InputError(f"{self.path} is over the limit of {limit:,} characters. Is it the right file?")
            parts.append(block)
        return "".join(parts)

    def fault(self, text: str) -> tuple[int, str] | None:
        """Where and why the text is not really text."""
        if (position := text.find("\0")) >= 0:
            cause = "it holds a zero byte, so the file is binary, or UTF-16 without a mark."
            return position, f"{cause} {self._fix('utf-16-le or utf-16-be')}"
        if not text.isascii() and (match := _UNDECODED.search(text)):
            byte = ord(match[0]) - 0xDC00
            return match.start(), f"byte 0x{byte:02X} is not {self.encoding.upper()}. {self._fix('cp1252')}"
        return None

    def _fix(self, likely: str) -> str:
        if self._encoding_flag:
            return f"Save the file as UTF-8, or name its {self._encoding_flag}, such as {likely}."
        return "Save the file as UTF-8."
