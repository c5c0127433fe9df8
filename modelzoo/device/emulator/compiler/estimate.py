"""The estimate as the report gives it: a rate with its range, and the hours that a job takes at that rate."""

from typing import Any, NamedTuple

from modelzoo.device.emulator.compiler.systems import System
from modelzoo.device.emulator.compiler.uncertainty import Uncertainty


class Demand(NamedTuple):
    """Of one step, in seconds at the hardware's peak rates."""

    compute: float
    link: float
    pipelined: bool


class StepSeconds(NamedTuple):
    """A step's time, by what it is spent on."""

    compute: float
    link: float
    fixed: float


def estimate(
    seconds: StepSeconds, demand: Demand, batch_size: int, tokens: int | None, bottleneck: str, uncertainty: Uncertainty
) -> dict[str, Any]:
    rate = batch_size / sum(seconds)
    return {
        "samples_per_sec": rate,
        "low": rate / uncertainty.factor,
        "high": rate * uncertainty.factor,
        **({"tokens_per_sec": rate * tokens, "tokens_per_sample": tokens} if tokens else {}),
        "bottleneck": bottleneck,
        "step_seconds": {"compute": seconds.compute, "link": seconds.link, "fixed cost of a step": seconds.fixed},
        "demand": demand._asdict(),
        "basis": uncertainty.basis,
    }


def with_sparse_gain(rates: dict[str, Any], spared_flops: float, most_gain: float) -> dict[str, Any]:
    """Nobody has published the rate of a sparse run, so the estimate stays the dense one, and only its range grows."""
    basis = (
        f"Sparsity spares {spared_flops:.0%} of the FLOPs. No sparse rate has been published, so the gain is anywhere "
        f"from none to {most_gain:.2f} times: the estimate counts none, and the fast end of its range counts all."
    )
    return rates | {
        "high": rates["high"] * most_gain,
        "sparsity": {"spared_flops": spared_flops, "gain_low": 1.0, "gain_high": most_gain},
        "basis": f"{rates['basis']} {basis}",
    }


class RunLength(NamedTuple):
    """How long a job trains, and how often it saves."""

    steps: int | None = None  # None where the job does not say
    batches_per_step: int = 1
    checkpoint_steps: int | None = None

    @property
    def checkpoints(self) -> int:
        """One is always written at the end."""
        return -(-(self.steps or 1) // self.checkpoint_steps) if self.checkpoint_steps else 1


UNKNOWN_LENGTH = RunLength()


def hours(rates: dict[str, Any], batch_size: int, length: RunLength, parameters: int, system: System) -> dict[str, Any]:
    """Training and checkpoints, for an `estimate`. Waiting in a queue, compiling and evaluating are not counted."""
    if length.steps is None:
        return {"hours": None}
    samples = length.steps * length.batches_per_step * batch_size
    saving = length.checkpoints * system.checkpoint_seconds_per_billion * parameters / 1e9
    return {
        "hours": (samples / rates["samples_per_sec"] + saving) / 3600,
        "hours_low": (samples / rates["high"] + saving) / 3600,
        "hours_high": (samples / rates["low"] + saving) / 3600,
        "steps": length.steps,
        "checkpoints": length.checkpoints,
        "checkpoint_hours": saving / 3600,
    }
