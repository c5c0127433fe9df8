"""Fit the rate's constants to published runs, and give each run's error with its own model left out of the fit.

python benchmarks/fit_estimate.py published-throughput.csv

The table has the columns system, mode, model, seq_len, batch, n_systems, value (samples a second), kind and notes, and
where they are known hidden, layers, heads, filter and vocab. The output is the table of docs/planning.md.
"""

import re
import sys
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
from published_models import Model, model_of, read_table, step_profile
from scipy.optimize import least_squares

from modelzoo.common.params.system_file import read_system
from modelzoo.device.emulator.compiler.micro_batches import MicroBatches
from modelzoo.device.emulator.compiler.planner import plan_batch
from modelzoo.device.emulator.compiler.rate import FITTED, Constants
from modelzoo.device.emulator.compiler.systems import CS3_KERNEL_SPEED
from modelzoo.device.emulator.compiler.target import Target
from modelzoo.device.emulator.program import MicroBatchSize

FREE = ("efficiency", "operand_flops", "score_flops", "floor_flops")  # and the CS-3's kernel speed
LEFT_OUT = re.compile(r"OUTLIER|ONE STEP|unsteady|do not fit on it|\bR1\.\d")  # by their notes

# What some rows leave blank, from other rows and from the vendor's params files.
SIZES = {
    "bert-large": (1024, 24, 16, 4096, 30522),
    "gpt": (768, 12, 12, 3072, 50257),
    "gpt-j": (4096, 28, 16, 16384, 50400),
    "llama": (4096, 32, 32, 11008, 32000),
}
LLAMA_LENGTH = 2048
ESM_MICRO_BATCH = 64  # logged on the CS-2; the CS-3's run is the same example at the same site

profile_of_model = cache(step_profile)


class Run(NamedTuple):
    name: str
    model: Model  # runs that share it are left out together
    target: Target
    batch_size: int
    micro_batch_size: MicroBatchSize
    measured: float


class Fit(NamedTuple):
    constants: Constants
    cs3_kernel_speed: float


IN_USE = Fit(FITTED, CS3_KERNEL_SPEED)


def read_runs(path: str, mode: str = "weight_streaming") -> list[Run]:
    """The steady training runs that our models can express. Those that stream weights are of release 2.0 or later."""
    runs = []
    for row in read_table(path):
        model = model_of(row)
        if model is None or (row["kind"], row["mode"]) != ("measured_train", mode):
            continue
        if mode == "weight_streaming" and (LEFT_OUT.search(row["notes"]) or model.family == "fc-mnist"):
            continue
        if model.family != "fc-mnist":
            model = Model(model.family, model.sizes or SIZES[model.family], model.length or LLAMA_LENGTH)
        setting: MicroBatchSize = "disable" if "accumulation disabled" in row["notes"] else "auto"
        strategy = "pipeline" if mode == "pipelined" else mode
        target = Target(read_system(row["system"]), "bfloat16", strategy, int(row["n_systems"]), optimizer_slots=2)
        setting = ESM_MICRO_BATCH if model.family == "esm" else setting
        runs.append(
            Run(row["model"].partition(" (")[0], model, target, int(row["batch"]), setting, float(row["value"]))
        )
    return runs


def ratio(run: Run, fitted: Fit) -> float:
    """The estimated rate over the measured one. The micro-batch is chosen afresh, with these constants."""
    target = run.target
    if target.system.name == "cs3":
        target = replace(target, system=replace(target.system, kernel_speed=fitted.cs3_kernel_speed))
    sizes = MicroBatches(profile_of_model(run.model), target, run.batch_size, fitted.constants)
    return run.batch_size / sizes.seconds(sizes.choose(run.micro_batch_size)) / run.measured


def fit(runs: list[Run]) -> Fit:
    """Least squares on the logarithm, with the same weight for each model however many runs it has."""
    weights = np.array([sum(other.model == run.model for other in runs) ** -0.5 for run in runs])

    def with_values(logarithms: np.ndarray) -> Fit:
        *values, cs3_kernel_speed = map(float, np.exp(logarithms))
        return Fit(FITTED._replace(**dict(zip(FREE, values, strict=True))), cs3_kernel_speed)

    def errors(logarithms: np.ndarray) -> np.ndarray:
        return weights * np.log([ratio(run, with_values(logarithms)) for run in runs])

    start = np.log([0.5, 1e3, 1e3, 1e12, 1])  # round numbers, so that no run reaches a fit through the constants in use
    return with_values(least_squares(errors, start, xtol=1e-4, ftol=1e-6).x)


def held_out_fits(runs: list[Run]) -> dict[Model, Fit]:
    models = dict.fromkeys(run.model for run in runs)
    return {model: fit([run for run in runs if run.model != model]) for model in models}


def stated_range(run: Run) -> float:
    """The factor either way that a report gives for this run."""
    profile = profile_of_model(run.model)
    profile = replace(profile, program=replace(profile.program, micro_batch_size=run.micro_batch_size))
    estimate = plan_batch(profile, run.target, run.batch_size).estimate
    return estimate["high"] / estimate["samples_per_sec"]


def error(ratios: list[float]) -> np.ndarray:
    """As a factor, whichever way."""
    return np.exp(np.abs(np.log(ratios)))


def table(runs: list[Run], held_out: list[float]) -> str:
    lines = [
        "| Model | System | Batch | Measured samples/s | Left out | In use | Range |",
        "|---|---|--:|--:|--:|--:|--:|",
    ]
    for run, own in sorted(
        zip(runs, held_out, strict=True),
        key=lambda pair: (pair[0].model, pair[0].target.system.name, pair[0].batch_size),
    ):
        system = run.target.system.name + f" x {run.target.num_csx}" * (run.target.num_csx > 1)
        figures = f"{run.measured:,.5g} | {own:.2f} | {ratio(run, IN_USE):.2f} | {stated_range(run):.2g}"
        lines.append(f"| {run.name} | {system} | {run.batch_size:,} | {figures} |")
    return "\n".join(lines)


def main(path: str) -> None:
    runs = read_runs(path)
    fits = held_out_fits(runs)
    held_out = [ratio(run, fits[run.model]) for run in runs]
    errors = error(held_out)
    inside = sum(factor <= stated_range(run) for run, factor in zip(runs, errors, strict=True))
    print(f"fitted: {fit(runs)}\nin use: {IN_USE}\n\n{table(runs, held_out)}\n")
    print(f"Of {len(runs)} runs, each with its model left out: the median error is {np.median(errors):.3f}x,")
    print(
        f"{sum(errors <= 1.3)} are within 1.3x, nine in ten within {np.quantile(errors, 0.9):.2f}x, and {inside} in range."
    )
    for run in runs:
        if run.model.family == "esm":
            with_auto = ratio(run._replace(micro_batch_size="auto"), fits[run.model])
            print(
                f"{run.name} on {run.target.system.name}, left out and with auto for its micro-batch: {with_auto:.2f}"
            )

    print("\nIf ESM-2's micro-batch on the CS-3, which is not logged, is taken otherwise:")
    others = [run for run in runs if (run.model.family, run.target.system.name) != ("esm", "cs3")]
    on_auto = [run._replace(micro_batch_size="auto") for run in runs if run not in others]
    for label, variant in (("the run left out", others), ("auto", others + on_auto)):
        fits = held_out_fits(variant)
        errors = error([ratio(run, fits[run.model]) for run in variant])
        print(
            f"  {label}: the median is {np.median(errors):.3f}x, and {sum(errors <= 1.3)} of {len(variant)} are within 1.3x"
        )

    print("\nPipelined, with the constants in use:")
    for run in read_runs(path, "pipelined"):
        estimate = plan_batch(profile_of_model(run.model), run.target, run.batch_size).estimate
        print(f"  {run.name}, batch {run.batch_size}: {estimate['samples_per_sec'] / run.measured:.2f}")


if __name__ == "__main__":
    main(sys.argv[1])
