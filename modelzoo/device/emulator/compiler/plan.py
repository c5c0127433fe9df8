"""What a plan says."""

from dataclasses import dataclass, field
from typing import Any

from modelzoo.device.emulator.findings import Finding


@dataclass
class Plan:
    """Where one program's work goes on a system, and how fast it would run. It is plain data, as in `report.json`."""

    findings: list[Finding] = field(default_factory=list)
    memory: dict[str, Any] = field(default_factory=dict)
    estimate: dict[str, Any] | None = None
    micro_batch_size: int | None = None  # None where the batch stays whole
    flops_per_sample: float = 0
    kernels: list[dict[str, Any]] = field(default_factory=list)
    layers: list[dict[str, Any]] = field(default_factory=list)
    schedule: list[dict[str, Any]] = field(default_factory=list)  # when streaming
    replicas: list[tuple[int, int]] = field(default_factory=list)  # when pipelined: where each copy starts
