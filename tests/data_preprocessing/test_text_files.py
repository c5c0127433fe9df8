"""Bytes to text: byte-order marks, named encodings and archives."""

import gzip
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from text_helpers import zstd

from modelzoo.common.text_files import TextFile
from modelzoo.errors import InputError

ARCHIVES = {"a.txt": bytes, "a.txt.gz": gzip.compress, "a.txt.ZST": zstd.compress}
MARKED = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


def read(name, content, *arguments):
    Path(name).write_bytes(content)
    return TextFile(Path(name), *arguments).text(10_000)


@given(
    st.text(st.characters(codec="utf-8", exclude_characters="\0\r"), min_size=1),
    st.sampled_from(MARKED),
    st.sampled_from(list(ARCHIVES)),
)
def test_a_mark_overrides_the_named_encoding(text, encoding, name):
    assert read(name, ARCHIVES[name](f"\ufeff{text}".encode(encoding)), "cp1252") == text


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "latin-1"])
def test_an_encoding_without_a_mark_is_never_guessed(encoding):
    content = "caf\u00e9 au lait".encode(encoding)
    with pytest.raises(InputError, match=r"a\.txt:1: .*Save the file as UTF-8\.$"):
        read("a.txt", content)
    assert read("a.txt", content, encoding) == "caf\u00e9 au lait"


@pytest.mark.parametrize("name", ["a.txt.gz", "a.txt.ZST"])
def test_an_archive_that_is_cut_or_damaged_after_its_first_frame_is_refused(name):
    first, second = ARCHIVES[name](b"one two\n"), ARCHIVES[name](b"three four\n")
    assert read(name, first + second) == "one two\nthree four\n"
    for tail in [*(second[:size] for size in range(1, len(second))), b"??" + second[2:]]:
        with pytest.raises(InputError, match="truncated or damaged"):
            read(name, first + tail)


def test_zstd_with_a_long_window():
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    assert read("a.zst", compressor.compress(b"text") + compressor.flush()) == "text"
