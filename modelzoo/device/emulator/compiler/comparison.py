"""One job planned for several systems and batch sizes, from a single capture."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from modelzoo.device.emulator.compiler.compiling import check_target
from modelzoo.device.emulator.compiler.estimate import RunLength, hours
from modelzoo.device.emulator.compiler.planner import plan_batch
from modelzoo.device.emulator.compiler.step_profile import StepProfile
from modelzoo.device.emulator.compiler.systems import System
from modelzoo.device.emulator.compiler.target import Target

NO_SOONER = 1.001  # more systems that save less than this are not better


class Choices(NamedTuple):
    """Every combination of these is a row."""

    systems: Sequence[System]
    num_csx: Sequence[int]
    batch_sizes: Sequence[int]
    sparsities: Mapping[float, Mapping[str, float]]  # each level, with the `zeros` of a program at it


@dataclass
class Row:
    """One way to run the job, as in `plan.json`. The figures are None where it does not fit or cannot be known."""

    system: str
    num_csx: int
    batch_size: int
    sparsity: float = 0.0
    sparse_gain_high: float = 1.0  # the most that sparsity could speed it up; only the fast end of a range counts it
    fits: bool = False
    micro_batch_size: int | None = None  # None in a pipeline
    samples_per_sec: float | None = None
    samples_per_sec_low: float | None = None
    samples_per_sec_high: float | None = None
    tokens_per_sec: float | None = None
    tokens_per_sec_low: float | None = None
    tokens_per_sec_high: float | None = None
    hours: float | None = None
    hours_low: float | None = None
    hours_high: float | None = None
    system_hours: float | None = None
    system_hours_low: float | None = None
    system_hours_high: float | None = None
    steps: int | None = None
    checkpoints: int | None = None
    checkpoint_hours: float | None = None
    best: bool = False  # the fewest hours
    cheapest: bool = False  # the fewest system-hours
    remark: str = ""  # the plan's findings and the basis of its range, or why the row does not fit

    def spread(self, figure: str) -> tuple[float, float, float] | None:
        """A figure, with the low and the high end of its range."""
        middle, low, high = (getattr(self, figure + end) for end in ("", "_low", "_high"))
        return None if middle is None else (middle, low, high)


def compare(profile: StepProfile, base: Target, choices: Choices, samples: int | None, length: RunLength) -> list[Row]:
    """Every row trains on the same number of `samples`, so a larger batch takes fewer steps than `length` has."""
    rows = []
    profiles = {
        level: replace(profile, program=replace(profile.program, zeros=zeros))
        for level, zeros in choices.sparsities.items()
    }
    for system, num_csx, batch_size, sparsity in itertools.product(*choices):
        steps = math.ceil(samples / (batch_size * length.batches_per_step)) if samples else None
        target = replace(base, system=system, num_csx=num_csx)
        rows.append(
            replace(_row(profiles[sparsity], target, batch_size, length._replace(steps=steps)), sparsity=sparsity)
        )

    def duration(row: Row) -> float:
        return row.hours or 1 / (row.samples_per_sec or 1)

    if fitting := [row for row in rows if row.fits]:
        soonest = min(map(duration, fitting))
        as_soon = [row for row in fitting if duration(row) <= soonest * NO_SOONER]
        min(as_soon, key=lambda row: (row.num_csx, duration(row), row.sparsity)).best = True
        min(fitting, key=lambda row: (duration(row) * row.num_csx, duration(row), row.sparsity)).cheapest = True
    return rows


def _row(profile: StepProfile, target: Target, batch_size: int, length: RunLength) -> Row:
    row = Row(target.system.name, target.num_csx, batch_size)
    plan = plan_batch(profile, target, batch_size)
    for finding in (*check_target(target, batch_size, training=True), *plan.findings):
        if finding.severity == "error":
            return replace(row, remark=f"{finding.message} {finding.fix}")

    rates = plan.estimate
    assert rates is not None
    figures: dict[str, Any] = hours(rates, batch_size, length, profile.program.graph.parameter_count, target.system)
    for end, key in (("", "samples_per_sec"), ("_low", "low"), ("_high", "high")):
        figures[f"samples_per_sec{end}"] = rates[key]
        if tokens := profile.traits.tokens:
            figures[f"tokens_per_sec{end}"] = rates[key] * tokens
        if length.steps:
            figures[f"system_hours{end}"] = figures[f"hours{end}"] * target.num_csx
    figures["sparse_gain_high"] = rates.get("sparsity", {}).get("gain_high", 1.0)
    micro_batch_size = None if target.pipelined else plan.micro_batch_size or math.ceil(batch_size / target.num_csx)
    remark = " ".join([*(f"{finding.message} {finding.fix}" for finding in plan.findings), rates["basis"]])
    return replace(row, fits=True, micro_batch_size=micro_batch_size, remark=remark, **figures)
