"""Collecting every mistake in the params, with where it was written, to report them together."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from modelzoo.errors import InputError, count

KeyPath = tuple[str | int, ...]
MAX_SHOWN = 30


@dataclass(frozen=True)
class Origin:
    """Where something was written: a file and its line, a flag, or nowhere that is known."""

    source: str = ""
    line: int = 0

    def __bool__(self) -> bool:
        return bool(self.source)

    def __str__(self) -> str:
        return f"{self.source}:{self.line}" if self.line else self.source


class Key(str):
    """A mapping key that remembers where it was written, so that the place survives translation."""

    origin = Origin()

    @classmethod
    def at(cls, name: str, origin: Origin) -> "Key":
        key = cls(name)
        key.origin = origin
        return key


def origin_of(key: object) -> Origin:
    return key.origin if isinstance(key, Key) else Origin()


def written(mapping: Mapping[str, Any], name: str) -> str:
    """The key object that stands for `name` in the mapping."""
    return next(key for key in mapping if key == name)


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


@dataclass(frozen=True)
class Problem:
    """One mistake. It stays data until it is shown."""

    message: str
    origin: Origin = Origin()
    path: KeyPath = ()

    def __str__(self) -> str:
        return ": ".join(filter(None, (str(self.origin), dotted(self.path), self.message)))


class ParamsError(InputError):
    """The params have mistakes, which `problems` lists in the order of their lines."""

    def __init__(self, problems: list[Problem]) -> None:
        super().__init__(problems)
        self.problems = problems

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return str(self.problems[0])
        lines = [f"The params have {count(len(self.problems), 'mistake')}:", *map(str, self.problems[:MAX_SHOWN])]
        if len(self.problems) > MAX_SHOWN:
            lines.append(f"and {len(self.problems) - MAX_SHOWN} more")
        return "\n  ".join(lines)


class Problems:
    """What reading one set of params has found: mistakes, warnings, and keys that have no effect here."""

    def __init__(self) -> None:
        self.origins: dict[KeyPath, Origin] = {}
        self.errors: list[Problem] = []
        self.warnings: list[str] = []
        self.no_effect: list[str] = []

    def error(self, key: str, message: str) -> None:
        """Blame a key as it was written, before translation has given it a path."""
        self.errors.append(Problem(message, origin_of(key)))

    def error_at(self, path: KeyPath, message: str) -> None:
        self.errors.append(self.problem_at(path, message))

    def problem_at(self, path: KeyPath, message: str) -> Problem:
        return Problem(message, self.origin(path), path)

    def origin(self, path: KeyPath) -> Origin:
        """Where the key was written, or else the nearest section that holds it."""
        for length in range(len(path), -1, -1):
            if path[:length] in self.origins:
                return self.origins[path[:length]]
        return Origin()

    def locate(self, value: Any, path: KeyPath = ()) -> Any:
        """Remember where each key was written, and return a copy with plain keys."""
        if isinstance(value, Mapping):
            self.origins |= {(*path, str(key)): origin_of(key) for key in value if origin_of(key)}
            return {_plain(key): self.locate(item, (*path, str(key))) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.locate(item, (*path, index)) for index, item in enumerate(value)]
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    def raise_errors(self) -> None:
        if self.errors:
            raise ParamsError(sorted(dict.fromkeys(self.errors), key=lambda problem: problem.origin.line))


def _plain(key: object) -> object:
    return str(key) if isinstance(key, Key) else key
