"""Parameters that the loss does not reach, and the line that makes each."""

import inspect
import re
from collections.abc import Collection, Iterator

from torch import nn

from modelzoo.device.emulator.findings import Finding
from modelzoo.device.emulator.graph import Source
from modelzoo.device.emulator.tracing.frames import is_model_code


def without_gradient(model: nn.Module, trained: Collection[str]) -> Iterator[Finding]:
    names_at: dict[Source, list[str]] = {}
    for name, weight in model.named_parameters():
        if weight.requires_grad and name not in trained:
            names_at.setdefault(_made_at(model, name), []).append(name)
    for source, names in names_at.items():
        more = f" and {len(names) - 2} more" if len(names) > 2 else ""
        message = f"No gradient reaches {', '.join(names[:2])}{more}, so training leaves {'them' if names[1:] else 'it'} as is."
        fix = "Use it in forward, remove it, or call requires_grad_(False) on it if that is meant."
        yield Finding.at(source, "no-gradient", message, fix, "warning")


def _made_at(model: nn.Module, name: str) -> Source:
    """The innermost assignment in the user's code on the way to the parameter."""
    parts = name.split(".")
    for depth in reversed(range(len(parts))):
        assignment = re.compile(
            rf"self\.{re.escape(parts[depth])}\b[^=(]*=[^=]|register_\w+\(.{re.escape(parts[depth])}\b"
        )
        for kind in type(model.get_submodule(".".join(parts[:depth]))).__mro__:
            code = getattr(vars(kind).get("__init__"), "__code__", None)
            if code is None or not is_model_code(code.co_filename):
                continue
            try:
                lines, first = inspect.getsourcelines(code)
            except OSError:
                continue
            for number, line in enumerate(lines, first):
                if assignment.search(line):
                    return Source(".".join(parts[: depth + 1]), code.co_filename, number)
    return Source(".".join(parts[:-1]))
