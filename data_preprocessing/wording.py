"""Putting users' names and texts into messages."""

from collections.abc import Iterable


def printable(text: str) -> str:
    """With control characters spelled out, so that they cannot act on a terminal."""
    return "".join(letter if letter.isprintable() or letter == "\n" else repr(letter)[1:-1] for letter in text)


def listing(items: Iterable[str], most: int = 12) -> str:
    items = list(items)
    rest = f" and {len(items) - most:,} more" if len(items) > most else ""
    return printable(", ".join(items[:most])) + rest


def quoted(names: Iterable[str], most: int = 12) -> str:
    return listing((repr(name[:60]) for name in names), most)
