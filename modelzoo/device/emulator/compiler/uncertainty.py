"""How far an estimated rate may be off, and why. `benchmarks/fit_estimate.py` prints the errors that this rests on."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from modelzoo.device.emulator.compiler.systems import SYSTEMS, System
from modelzoo.device.emulator.compiler.target import Target
from modelzoo.device.emulator.compiler.traits import Traits

# Each is a factor either way.
LIKE_MEASURED = 1.4  # nine in ten of the published runs, each estimated without its own model in the fit
BEYOND_MEASURED = 2.0  # the worst of those runs was off by 1.8
UNLIKE_MEASURED = 5.0  # the one published model with small heads is off by 4 if its micro-batch is left to the plan
PIPELINED = 4.0

# What the published runs cover.
WIDTHS = (768, 6144)
LEAST_HEAD_SIZE = 64
POSITIONS = (128, 2048)
MOST_SYSTEMS = 2


class Uncertainty(NamedTuple):
    """The rate lies between the estimate divided by `factor` and the estimate times it."""

    factor: float
    basis: str


PIPELINE = Uncertainty(PIPELINED, "There is too little public data to validate the pipeline estimate.")


def streaming_uncertainty(traits: Traits, target: Target, training: bool, mostly_waits: bool) -> Uncertainty:
    unlike = list(_other_kind(traits))
    beyond = [*([] if unlike else _other_size(traits)), *_other_run(traits, target, training, mostly_waits)]
    if not unlike and not beyond:
        return Uncertainty(LIKE_MEASURED, "Nine in ten published runs of such transformers lie in this range.")
    reasons = "; ".join(unlike + beyond)
    return Uncertainty(
        UNLIKE_MEASURED if unlike else BEYOND_MEASURED, f"The range is wider than for the published runs: {reasons}."
    )


def _other_kind(traits: Traits) -> Iterator[str]:
    if traits.convolution_share > 0.1:
        yield "no model of convolutions was measured"
    elif traits.head_size is None:
        yield "this model has no attention, and only transformers were fitted"
    elif traits.head_size < LEAST_HEAD_SIZE or traits.width < WIDTHS[0]:
        yield (
            f"this model is {traits.width:,} wide with heads of {traits.head_size}, and the only one measured below "
            f"{WIDTHS[0]} or {LEAST_HEAD_SIZE} was much slower than its shape explains"
        )


def _other_size(traits: Traits) -> Iterator[str]:
    if traits.width > WIDTHS[1]:
        yield f"this model is {traits.width:,} wide, and none above {WIDTHS[1]:,} was measured"
    if not POSITIONS[0] <= traits.positions <= POSITIONS[1]:
        yield f"a sample has {traits.positions:,.0f} tokens, and they had {POSITIONS[0]} to {POSITIONS[1]:,}"


def _other_run(traits: Traits, target: Target, training: bool, mostly_waits: bool) -> Iterator[str]:
    if not training:
        yield "they trained, and this step does not"
    elif traits.trained_share < 0.5:
        yield "most of these weights are frozen"
    if not target.mixed_dtype:
        yield "they were in 16 bits, and this is float32"
    if target.num_csx > MOST_SYSTEMS:
        yield f"they used {MOST_SYSTEMS} systems at most"
    if not any(_same_wafer(target.system, SYSTEMS[name]) for name in ("cs2", "cs3")):
        yield f"none was on {target.system.name}"
    if mostly_waits:
        yield "most of this step is the layers' floor or the wait for the link, which are least certain"


def _same_wafer(system: System, measured: System) -> bool:
    """A site's own name, store and checkpoint time do not change the rate."""
    of_the_site = ("name", "assumed", "weight_store_bytes", "checkpoint_seconds_per_billion")
    return replace(system, **{name: getattr(measured, name) for name in of_the_site}) == measured
