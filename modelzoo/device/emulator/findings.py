"""What the compiler has to say about a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from modelzoo.device.emulator.graph import Source

Severity = Literal["error", "warning", "note"]

# Codes are stable: scripts and docs refer to them. A retired code is never reused.
CODES = {
    "unsupported-op": "An op, forward or backward, has no kernel on the device.",
    "refused-op": "Real hardware has refused this op. It runs here, and the fix is a rewrite.",
    "refused-pattern": "One port to real hardware failed on code of this kind. It is a lead, not a rule.",
    "ignore-index": "A loss uses an `ignore_index` other than -100.",
    "embedding-size": "An embedding has 65,536 rows or more: an error when pipelined, a note when streaming.",
    "exact-gelu": "GELU without the tanh approximation may lose precision.",
    "host-read": "The step reads a tensor's value in Python: `item`, `float`, `if`, `tolist`, `numpy`.",
    "print-tensor": "The step prints or formats a tensor.",
    "dynamic-shape": "A result's shape depends on the data: `x[mask]`, `nonzero`, `unique`.",
    "frozen-value": "The step changes and uses what a graph cannot follow: a Python value, a tensor in a list, or `.data`.",
    "python-random": "The step draws from Python's or NumPy's generator, so the graph keeps the first draw.",
    "step-order": "In a loop of your own, the backward pass and the update are not in an order that the device can run.",
    "no-gradient": "A parameter gets no gradient.",
    "short-batch": "The last training batch of an epoch is smaller than the others.",
    "capture-failed": "The step could not be traced to its end.",
    "does-not-fit": "The model needs more memory or cores than the system has.",
    "micro-batch": "The micro-batch that was asked for does not fit, or a size that `auto` does not try would be faster.",
    "offload": "Even one sample is too large for a layer's turn, so most of the layer waits off the wafer.",
    "strategy": "The options do not suit the execution strategy.",
    "dynamic-batch": "TensorFlow: the batch has no fixed shape.",
    "finite-dataset": "TensorFlow: the training set does not repeat.",
    "train-metrics": "TensorFlow: the Metrics API or a user's hook is used in training.",
    "on-host": "TensorFlow: an op cannot run on the device, so it and what follows from it run in TensorFlow.",
    "loss-scale": "The loss scale misses a gradient, or the script's own code sees a gradient that is still scaled.",
}


@dataclass(frozen=True)
class Finding:
    """One problem or note, with a stable code, the user's line and a fix."""

    code: str
    severity: Severity
    message: str
    fix: str
    module: str = ""
    file: str = ""
    line: int = 0
    library_file: str = ""  # where the user's line leads into an installed library
    library_line: int = 0
    key: str = ""  # the params key behind it, as a short path
    key_origin: str = ""  # where that key was written
    clues: Sequence[str] = ()  # where only the params can tell the key: globs for it, such as `*vocab*=70000`

    @classmethod
    def at(
        cls,
        source: Source,
        code: str,
        message: str,
        fix: str,
        severity: Severity = "error",
        key: str = "",
        clues: Sequence[str] = (),
    ) -> "Finding":
        library = (source.file, source.line) if source.caller_file else ("", 0)
        return cls(code, severity, message, fix, source.module, *source.users_line, *library, key=key, clues=clues)


def merged(findings: list[Finding]) -> list[Finding]:
    """One finding for each problem, however many layers repeat it; errors first, then by place."""
    first: dict[tuple[object, ...], Finding] = {}
    for finding in findings:
        place = finding.file, finding.line, finding.library_file, finding.library_line
        first.setdefault((finding.code, finding.message, *place), finding)
    order = {"error": 0, "warning": 1, "note": 2}
    return sorted(first.values(), key=lambda finding: (order[finding.severity], finding.file, finding.line))
