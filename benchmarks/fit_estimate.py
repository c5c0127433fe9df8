"""Fit the throughput estimate's constants to published runs, and give the error with each model left out in turn.

python benchmarks/fit_estimate.py published-throughput.csv

The table has the columns system, mode, model, seq_len, batch, n_systems, value (samples a second), kind and notes.
"""

import csv
import sys
import tempfile
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from modelzoo.common.run_utils import run
from modelzoo.device.emulator.compiler.estimate import FITTED, Constants, Demand, step_parts
from modelzoo.models.catalog import model_folder


def _sizes(width: int, layers: int, heads: int, vocabulary: int) -> dict[str, Any]:
    return {
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_heads": heads,
        "filter_size": 4 * width,
        "vocab_size": vocabulary,
    }


SHAPES = {
    "BERT-large": ("bert", _sizes(1024, 24, 16, 30522)),
    "GPT-2 small": ("gpt2", _sizes(768, 12, 12, 50257)),
    "GPT-J": (
        "gpt2",
        _sizes(4096, 28, 16, 50400) | {"position_embedding_type": "rotary", "share_embedding_weights": False},
    ),
    "FC-MNIST": ("fc_mnist", {"depth": 10, "hidden_size": 50}),  # all fixed cost, so its shape does not matter
}


class Run(NamedTuple):
    model: str
    label: str
    seconds: float  # of a step
    demand: Demand


@cache
def demand_of(model: str, system: str, pipelined: bool, length: int, batch: int, systems: int) -> Demand:
    name, keys = SHAPES[model]
    data, positions = ({"max_sequence_length": length}, {"max_position_embeddings": length}) if length else ({}, {})
    params = {
        "model": keys | positions | {"mixed_precision": True},
        "train_input": data | {"batch_size": batch},
        "optimizer": {"optimizer_type": "AdamW"},
    }
    flags: dict[str, Any] = {
        "system": system,
        "num_csx": systems,
        "execution_strategy": "pipeline" if pipelined else "weight_streaming",
    }
    with tempfile.TemporaryDirectory() as folder:
        report: Any = run(
            *model_folder(name).code(), params=params, compile_only=True, model_dir=folder, logging="ERROR", **flags
        ).report
    return Demand(**report["estimate"]["demand"])


def read_runs(path: str) -> list[Run]:
    with open(path, newline="", encoding="utf-8") as file:
        rows = [
            row for row in csv.DictReader(file) if row["kind"] == "measured_train" and "OUTLIER" not in row["notes"]
        ]
    runs = []
    for row in rows:
        if (model := row["model"].partition(" (")[0]) in SHAPES:
            numbers = [int(row[key] or 0) for key in ("seq_len", "batch", "n_systems")]
            demand = demand_of(model, row["system"], row["mode"] == "pipelined", *numbers)
            runs.append(
                Run(
                    model,
                    f"{row['system']} x {numbers[2]}, batch {numbers[1]}",
                    numbers[1] / float(row["value"]),
                    demand,
                )
            )
    return runs


def excess(one: Run, constants: Constants) -> Any:
    """The estimated rate over the measured one."""
    return one.seconds / sum(step_parts(one.demand, constants).values())


def fit(runs: list[Run]) -> Constants:
    """Least squares on the logarithm over a grid, with the same weight for each model however many rows it has."""
    efficiency, fixed = np.meshgrid(np.geomspace(0.02, 1, 400), np.geomspace(1e-5, 1, 400))
    grid: Any = Constants(efficiency, fixed, fixed)  # type: ignore[arg-type]
    error: Any = sum(np.log(excess(one, grid)) ** 2 / sum(other.model == one.model for other in runs) for one in runs)
    return Constants(*(float(values.flat[error.argmin()]) for values in grid))


if __name__ == "__main__":
    runs = read_runs(sys.argv[1])
    streamed, pipelined = ([one for one in runs if one.demand.pipelined is kind] for kind in (False, True))
    best = fit(streamed)._replace(
        pipeline_step_seconds=fit([one for one in pipelined if one.model == "FC-MNIST"]).pipeline_step_seconds
    )
    print(f"fitted: {best}\nin use: {FITTED}\n\nestimated rate over measured, with the model left out of the fit:")
    for one in streamed:
        if one.model != "FC-MNIST":
            print(
                f"  {one.model}, {one.label}: {excess(one, fit([other for other in streamed if other.model != one.model])):.2f}"
            )
    print("pipelined, with the constants in use:")
    for one in pipelined:
        print(f"  {one.model}, {one.label}: {excess(one, FITTED):.2f}")
