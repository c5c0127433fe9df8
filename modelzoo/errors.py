"""Errors that a command prints as a few lines, without a traceback, and helpers for wording them."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType

__all__ = ["InputError", "MissingData", "ModelZooError", "RunError"]


class ModelZooError(Exception):
    """An error whose message names the cause and the fix."""

    exit_status = 1


class InputError(ModelZooError, ValueError):
    """A mistake in params, flags, arguments or data."""

    exit_status = 2


class MissingData(InputError):
    """The data is not there. Compiling can do without it."""


class RunError(ModelZooError, RuntimeError):
    """The input was well formed, but the run failed or the model does not compile."""


class Diverged(RunError):
    """The loss or a weight is no longer finite."""


class ArgumentError(ValueError):
    """A wrong argument to a layer, schedule or metric. A caller that knows it by another name can say so."""

    def __init__(self, argument: str, problem: str) -> None:
        super().__init__(argument, problem)
        self.argument, self.problem = argument, problem

    def __str__(self) -> str:
        return f"{self.argument}: {self.problem}"


def nearest(word: str, choices: Iterable[str]) -> str | None:
    """The choice that `word` most likely misspells."""
    by_lower = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word.lower(), by_lower, n=1, cutoff=0.7)
    return by_lower[matches[0]] if matches else None


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or else lists them."""
    names = list(choices)
    if match := nearest(word, names):
        return f"Did you mean '{match}'?"
    return f"Choose from: {', '.join(names)}."


def import_extra(module: str, purpose: str, package: str | None = None) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = package or module.partition(".")[0]
        raise InputError(f"{purpose} needs {package}. Install it with: pip install {package}") from error


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
