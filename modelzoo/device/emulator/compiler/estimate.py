"""From a plan's arithmetic and traffic to a rate. `benchmarks/fit_estimate.py` fits the constants to published runs."""

from typing import Any, NamedTuple


class Constants(NamedTuple):
    """The figures of the rate estimate that are fitted to published runs."""

    efficiency: float = 0.196  # the share of the cores' peak that kernels sustain
    streaming_step_seconds: float = 0.0215  # a step's fixed cost, which is all that a tiny model pays
    pipeline_step_seconds: float = 0.00175


FITTED = Constants()


class Demand(NamedTuple):
    """Of one step, in seconds at the hardware's peak rates."""

    compute: float
    link: float
    pipelined: bool


def step_parts(demand: Demand, constants: Constants = FITTED) -> dict[str, float]:
    fixed = constants.pipeline_step_seconds if demand.pipelined else constants.streaming_step_seconds
    return {"compute": demand.compute / constants.efficiency, "link": demand.link, "fixed cost of a step": fixed}


def estimate(demand: Demand, batch: int, slowest: str) -> dict[str, Any]:
    parts = step_parts(demand)
    rate, spread = batch / sum(parts.values()), 4 if demand.pipelined else 2
    limit = max(parts, key=parts.__getitem__)
    if demand.pipelined:
        basis = "There is too little public data to validate the pipeline estimate."
    else:
        basis = "Fitted to published runs of three transformers; other kinds of model are not validated."
    return {
        "samples_per_sec": rate,
        "low": rate / spread,
        "high": rate * spread,
        "bottleneck": {"compute": f"compute, most of all in {slowest}", "link": "the link to the wafer"}.get(
            limit, f"the {limit}"
        ),
        "step_seconds": parts,
        "demand": demand._asdict(),
        "basis": basis,
    }
