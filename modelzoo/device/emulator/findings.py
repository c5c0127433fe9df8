"""What the compiler has to say about a model."""

from dataclasses import dataclass
from typing import Literal

from modelzoo.device.emulator.graph import Source

Severity = Literal["error", "warning", "note"]

# Codes are stable: scripts and docs refer to them. A retired code is never reused.
CODES = {
    "unsupported-op": "An op, forward or backward, has no kernel on the device.",
    "ignore-index": "A loss uses an `ignore_index` other than -100.",
    "embedding-size": "An embedding has 65,536 rows or more: an error when pipelined, a note when streaming.",
    "exact-gelu": "GELU without the tanh approximation may lose precision.",
    "host-read": "The step reads a tensor's value in Python: `item`, `float`, `if`, `tolist`, `numpy`.",
    "print-tensor": "The step prints or formats a tensor.",
    "dynamic-shape": "A result's shape depends on the data: `x[mask]`, `nonzero`, `unique`.",
    "frozen-value": "The step changes a Python value and also uses it, so the graph keeps its first value.",
    "python-random": "The step draws from Python's or NumPy's generator, so the graph keeps the first draw.",
    "no-gradient": "A parameter gets no gradient.",
    "short-batch": "The last training batch of an epoch is smaller than the others.",
    "capture-failed": "The step could not be traced to its end.",
    "does-not-fit": "The model needs more memory or cores than the system has.",
    "micro-batch": "The micro-batch that was asked for does not fit, so a smaller one is used.",
    "offload": "Even one sample's activations do not fit, so they wait off the wafer.",
    "strategy": "The options do not suit the execution strategy.",
    "dynamic-batch": "TensorFlow: the batch has no fixed shape.",
    "finite-dataset": "TensorFlow: the training set does not repeat.",
    "train-metrics": "TensorFlow: the Metrics API or a user's hook is used in training.",
    "on-host": "TensorFlow: an op cannot run on the device, so it and what follows from it run in TensorFlow.",
    "loss-scale": "TensorFlow: the loss scale misses a gradient, or the script's own gradient function sees it.",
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

    @classmethod
    def at(cls, source: Source, code: str, message: str, fix: str, severity: Severity = "error") -> "Finding":
        return cls(code, severity, message, fix, *source)


def merged(findings: list[Finding]) -> list[Finding]:
    """One finding for each problem, however many layers repeat it; errors first, then by place."""
    first: dict[tuple[str, str, int, str], Finding] = {}
    for finding in findings:
        first.setdefault((finding.code, finding.file, finding.line, finding.message), finding)
    order = {"error": 0, "warning": 1, "note": 2}
    return sorted(first.values(), key=lambda finding: (order[finding.severity], finding.file, finding.line))
