"""Collecting every mistake in the params, with where it was written, to report them together."""

import os
import re
from collections.abc import Mapping
from typing import Any

from modelzoo.errors import InputError, count

KeyPath = tuple[str | int, ...]
MAX_SHOWN = 30


class Key(str):
    """A mapping key that remembers where it was written, so that the place survives translation."""

    origin: str = ""

    @classmethod
    def at(cls, name: str, origin: str) -> "Key":
        key = cls(name)
        key.origin = origin
        return key


def origin_of(key: str) -> str:
    return getattr(key, "origin", "")


def written(mapping: Mapping[str, Any], name: str) -> str:
    """The key object that stands for `name` in the mapping."""
    return next(key for key in mapping if key == name)


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


class Problems:
    def __init__(self) -> None:
        self.origins: dict[KeyPath, str] = {}
        self.errors: list[str] = []
        self.warnings: list[str] = []
        self.no_effect: list[str] = []

    def error(self, key: str, message: str) -> None:
        self.errors.append(f"{origin_of(key)}: {message}" if origin_of(key) else message)

    def origin(self, path: KeyPath) -> str:
        """Where the key was written, or else the nearest section that holds it."""
        return next((self.origins[path[:end]] for end in range(len(path), -1, -1) if path[:end] in self.origins), "")

    def error_at(self, path: KeyPath, message: str) -> None:
        self.error(Key.at("", self.origin(path)), f"{dotted(path)}: {message}")

    def locate(self, value: Any, path: KeyPath = ()) -> Any:
        """Remember where each key was written, and return a copy with plain keys."""
        if isinstance(value, Mapping):
            self.origins |= {(*path, str(key)): origin_of(key) for key in value if origin_of(key)}
            return {_plain(key): self.locate(item, (*path, str(key))) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.locate(item, (*path, index)) for index, item in enumerate(value)]
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    def raise_errors(self) -> None:
        errors = sorted(dict.fromkeys(self.errors), key=_line_order)
        if len(errors) == 1:
            raise InputError(errors[0])
        if errors:
            more = [f"and {len(errors) - MAX_SHOWN} more"] if len(errors) > MAX_SHOWN else []
            raise InputError(
                "\n  ".join([f"The params have {count(len(errors), 'mistake')}:", *errors[:MAX_SHOWN], *more])
            )


def _plain(key: Any) -> Any:
    return str(key) if isinstance(key, Key) else key


def _line_order(message: str) -> int:
    match = re.match(r".*?:(\d+): ", message)
    return int(match[1]) if match else 0
