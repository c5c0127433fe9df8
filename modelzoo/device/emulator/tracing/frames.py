"""Whose code a frame of the stack is: plumbing, a reference model's, an installed library's, or the user's own."""

import contextlib
import random
import sysconfig
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from types import FrameType

import numpy
import torch

import modelzoo
from modelzoo.device.emulator.graph import Source

Line = tuple[str, int]  # a file, and a line of it


def _folders(*paths: Path) -> tuple[str, ...]:
    return tuple(f"{folder}/" for path in paths for folder in (path, path.resolve()))


_PACKAGE = Path(modelzoo.__file__).parent
_OUR_CORE = _folders(_PACKAGE / "device", _PACKAGE / "common")
_CAPTURE = _folders(Path(__file__).parent)
_OUR_LAYERS = _folders(_PACKAGE / "common" / "pytorch")
_OUR_MODELS = _folders(_PACKAGE / "models", _PACKAGE / "kit")
_TORCH = (
    *_folders(Path(torch.__file__).parent, Path(numpy.__file__).parent),
    contextlib.__file__,
    random.__file__,
    "<frozen",
)
_INSTALLED = _folders(*(Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")))


@lru_cache(maxsize=4096)
def is_model_code(file: str) -> bool:
    """Whether a finding should point here, rather than into torch, or into our layers and harness."""
    return not file.startswith(_TORCH + _OUR_CORE)


def is_ours(file: str) -> bool:
    return file.startswith(_OUR_CORE + _OUR_MODELS)


def passes_calls_on(file: str) -> bool:
    """Whether this is torch, or one of the modes that capture puts between the model and torch."""
    return file.startswith(_TORCH + _CAPTURE)


@lru_cache(maxsize=4096)
def is_installed(file: str) -> bool:
    return file.startswith(_INSTALLED) or not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)


def lines_above(frame: FrameType | None, stop: FrameType | None = None) -> Iterator[Line]:
    """The stack from this frame outwards."""
    while frame is not None and frame is not stop:
        yield frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back


def source_among(module: str, lines: Iterable[Line]) -> Source:
    """The innermost line of model code. If that is a library's, or a reference model's, also the user's own above it."""
    remaining, in_our_layers = iter(lines), ("", 0)
    for file, line in remaining:
        if is_model_code(file):
            break
        if not in_our_layers[0] and file.startswith(_OUR_LAYERS):
            in_our_layers = file, line
    else:  # as for the loss of a `LanguageModel`, whose `forward` is inherited
        return Source(module, *in_our_layers)
    if _is_users_own(file):
        return Source(module, file, line)
    return Source(module, file, line, *next((one for one in remaining if _is_users_own(one[0])), ("", 0)))


@lru_cache(maxsize=4096)
def _is_users_own(file: str) -> bool:
    """Not so the code that a library generates, as for a dataclass, which has no file."""
    return is_model_code(file) and not (is_installed(file) or is_ours(file) or file == "<string>")
