"""Reading text as people save it: any byte-order mark, UTF-16, any line ending, compressed or not."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from modelzoo.errors import InputError, import_extra

COMPRESSED = (".gz", ".zst")
MAX_LINE_CHARS = 128 << 20

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_UNDECODED = re.compile("[\udc80-\udcff]")


def _encoding(start: bytes, default: str) -> str:
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    half = len(start) // 2  # UTF-16 without a mark: mostly Latin text has a zero in every other byte
    if half and start[1::2].count(0) > 0.6 * half and not start[::2].count(0):
        return "utf-16-le"
    if half and start[::2].count(0) > 0.6 * half and not start[1::2].count(0):
        return "utf-16-be"
    return default


class TextFile:
    """A file's text, with every line ending read as a newline unless `newline` says otherwise."""

    def __init__(self, path: Path, encoding: str = "utf-8", newline: str | None = None) -> None:
        self.path, self.encoding, self._newline = path, encoding, newline
        self._raw: IO[bytes] | None = None

    @property
    def bytes_read(self) -> int:
        return self._raw.tell() if self._raw and not self._raw.closed else 0

    def _read(self, method: str, size: int) -> Iterator[str]:
        damaged: tuple[type[BaseException], ...] = (EOFError, zlib.error, gzip.BadGzipFile)
        try:
            with self.path.open("rb") as self._raw:
                stream: Any = self._raw
                if self.path.suffix.lower() == ".gz":
                    stream = gzip.GzipFile(fileobj=stream)
                elif self.path.suffix.lower() == ".zst":
                    zstandard = import_extra("zstandard", f"Reading {self.path}")
                    stream, damaged = io.BufferedReader(_Zstd(stream, zstandard)), (EOFError, zstandard.ZstdError)
                self.encoding = _encoding(stream.peek(256)[:256], self.encoding)
                # Undecodable bytes pass as surrogates, so that the reader can name the line and perhaps skip it.
                read = getattr(io.TextIOWrapper(stream, self.encoding, "surrogateescape", self._newline), method)
                while text := read(size):
                    yield text
        except damaged as error:
            raise InputError(f"{self.path} is truncated or damaged ({error}). Fetch or compress it again.") from error
        except UnicodeError as error:
            raise InputError(f"{self.path} is not valid {self.encoding} text. Save it again as UTF-8.") from error
        except OSError as error:
            raise InputError(f"Cannot read {self.path}: {error.strerror}.") from error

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
            return position, "it holds a zero byte, so the file is binary, or UTF-16 without a mark. Save it as UTF-8."
        if not text.isascii() and (match := _UNDECODED.search(text)):
            byte = ord(match[0]) - 0xDC00
            return match.start(), f"byte 0x{byte:02X} is not {self.encoding.upper()}. Save the file as UTF-8."
        return None


class _Zstd(io.RawIOBase):
    """zstandard's own reader ends quietly at a truncated frame, which would lose text."""

    def __init__(self, source: IO[bytes], zstandard: Any) -> None:
        self._source, self._context = source, zstandard.ZstdDecompressor(max_window_size=1 << 31)
        self._frame: Any = None
        self._ready, self._unused = memoryview(b""), b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._ready:
            data, self._unused = self._unused or self._source.read(1 << 12), b""
            if not data:
                if self._frame:
                    raise EOFError("it ends inside a frame")
                return 0
            self._frame = self._frame or self._context.decompressobj()
            self._ready = memoryview(self._frame.decompress(data))
            if self._frame.eof:
                self._frame, self._unused = None, self._frame.unused_data
        size = min(len(buffer), len(self._ready))
        buffer[:size], self._ready = self._ready[:size], self._ready[size:]
        return size
