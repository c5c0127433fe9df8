"""Finding Python state that a step changes. A graph cannot follow it: the device would repeat the first step."""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch import nn

from modelzoo.device.emulator.findings import Finding
from modelzoo.device.emulator.graph import Source
from modelzoo.device.emulator.tracing.frames import is_model_code
from modelzoo.device.emulator.tracing.recorder import Recorder

Place = tuple[str, str]  # a module's path and an attribute's name

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_DECISIONS = ("lt", "le", "gt", "ge", "eq", "ne", "bool")


def python_values(model: nn.Module) -> dict[Place, Any]:
    return {
        (path, name): value
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, int | float) and name != "training"
    }


def watched(number: Any, on_use: Callable[[], None]) -> Any:
    """The same number, which reports when it, or anything computed from it, is compared or given to torch."""
    base = float if isinstance(number, float) else int

    def arithmetic(name: str) -> Callable[..., Any]:
        def apply(self: Any, other: Any) -> Any:
            kind = float if isinstance(other, float) else base
            result = getattr(kind, name)(kind(self), other)
            return result if result is NotImplemented else watched(result, on_use)

        return apply

    def decision(name: str) -> Callable[..., Any]:
        def apply(self: Any, *other: Any) -> Any:
            on_use()
            return getattr(float, name)(float(self), *other)

        return apply

    members: dict[str, Any] = {
        f"__{side}{op}__": arithmetic(f"__{side}{op}__") for op in _ARITHMETIC for side in ("", "r")
    }
    members |= {f"__{op}__": decision(f"__{op}__") for op in _DECISIONS}
    return type("Watched", (base,), {**members, "__hash__": base.__hash__, "on_use": staticmethod(on_use)})(number)


def frozen_finding(source: Source, place: Place | None) -> Finding:
    name = f"self.{place[1]}" if place else "A global"
    message = f"{name} is a Python value that the step changes and uses; the graph would keep its first value."
    fix = "Keep it in a buffer (register_buffer), update it in place, and branch with torch.where."
    return Finding.at(source, "frozen-value", message, fix)


def _host_random_state() -> tuple[Any, ...]:
    _, keys, position, *_ = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), position


@contextmanager
def host_randomness_kept() -> Iterator[Callable[[], bool]]:
    """Yield a test of whether Python's or NumPy's generator has been used, and rewind both afterwards."""
    python, numpy, before = random.getstate(), np.random.get_state(), _host_random_state()
    try:
        yield lambda: _host_random_state() != before
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextmanager
def reporting_host_randomness(recorder: Recorder) -> Iterator[None]:
    """Watch the user's code line by line, which is slow, to learn which line draws."""
    state, last = _host_random_state(), Source()

    def trace(frame: Any, event: str, argument: Any) -> Any:
        nonlocal state, last
        if not is_model_code(frame.f_code.co_filename):
            return None
        if state != (state := _host_random_state()):
            message = "The step draws a random number in Python; the graph would repeat the first draw."
            fix = "Draw it with torch (torch.rand), and branch with torch.where."
            recorder.findings.append(Finding.at(last, "python-random", message, fix))
        last = recorder.source_of(frame)
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(previous)
