"""What is to be planned, and what a plan says."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from modelzoo.device.emulator.compiler.systems import System
from modelzoo.device.emulator.findings import Finding


@dataclass(frozen=True)
class Job:
    system: System
    rows: int  # of the batch that the graph was captured on
    half: str | None = None
    strategy: str = "weight_streaming"
    num_csx: int = 1
    multireplica: bool = False
    micro_batch_size: int | Literal["auto", "disable"] = "auto"
    optimizer_slots: float = 0  # numbers of optimizer state for each weight

    @property
    def pipelined(self) -> bool:
        return self.strategy == "pipeline"

    @property
    def rows_per_system(self) -> int:
        return math.ceil(self.rows / self.num_csx)


@dataclass
class Plan:
    """Plain data, as it goes into `report.json`."""

    findings: list[Finding] = field(default_factory=list)
    memory: dict[str, Any] = field(default_factory=dict)
    estimate: dict[str, Any] | None = None
    micro_batch_size: int | None = None  # None where the batch stays whole
    flops_per_sample: float = 0
    kernels: list[dict[str, Any]] = field(default_factory=list)
    layers: list[dict[str, Any]] = field(default_factory=list)
    schedule: list[dict[str, Any]] = field(default_factory=list)  # when streaming
    replicas: list[tuple[int, int]] = field(default_factory=list)  # when pipelined: where each copy starts


def in_units(number: float, unit: str = "B") -> str:
    """As in `27.8 GB`."""
    power = min(5, int(math.log10(max(number, 1))) // 3)
    return f"{number / 1000**power:,.{1 if power else 0}f} {' kMGTP'[power].strip()}{unit}"


def in_bytes(number: float) -> str:
    return f"{in_units(number)} ({round(number):,} bytes)"


_SLOTS = {"Adagrad": 1, "Adafactor": 0, "T5Adafactor": 0, "ASGD": 1, "Lion": 1, "RMSprop": 1, "SGD": 0, "SGDM": 0}


def optimizer_slots(name: str, arguments: dict[str, Any]) -> int:
    """Adafactor's row and column sums are small enough to leave out."""
    extras = sum(bool(arguments.get(key)) for key in ("momentum", "centered", "amsgrad", "beta1"))
    return _SLOTS.get(name, 2) + extras
