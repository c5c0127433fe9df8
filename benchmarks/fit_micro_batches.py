"""Check that every micro-batch which is known to have run fits, and show what `auto` would choose in its place.

python benchmarks/fit_micro_batches.py micro-batches.csv

The table has the columns system, model, seq_len, batch, batch_per_system, micro_batch, hidden, layers, heads, filter and
vocab. Where it names no system, the smaller CS-2 is taken.
"""

import sys
from collections.abc import Iterator
from typing import NamedTuple

from published_models import model_of, read_table, step_profile

from modelzoo.common.params.system_file import read_system
from modelzoo.device.emulator.compiler.micro_batches import MicroBatches
from modelzoo.device.emulator.compiler.planner import plan_batch
from modelzoo.device.emulator.compiler.target import Target


class Outcome(NamedTuple):
    model: str
    stated: int
    fits: bool
    memory_share: float  # at the stated size
    auto: int


def outcomes(path: str, most_layers: int | None = None) -> Iterator[Outcome]:
    for row in read_table(path):
        if (model := model_of(row)) is None:
            continue
        if most_layers and model.sizes:
            width, layers, *others = model.sizes
            model = model._replace(sizes=(width, min(layers, most_layers), *others))
        profile = step_profile(model)
        target = Target(read_system(row["system"].replace("not stated", "cs2")), "bfloat16", optimizer_slots=2)
        batch_size, stated = int(row["batch_per_system"] or row["batch"]), max(map(int, row["micro_batch"].split("|")))
        sizes = MicroBatches(profile, target, batch_size)
        fits = stated <= sizes.most_rows and plan_batch(profile, target, batch_size).memory["fits"]
        share = sizes.occupancy(stated).at(stated).max() / target.system.memory_bytes
        yield Outcome(row["model"], stated, fits, share, sizes.choose("auto"))


if __name__ == "__main__":
    all_fit = True
    for one in outcomes(sys.argv[1]):
        all_fit &= one.fits
        verdict = "fits" if one.fits else "DOES NOT FIT"
        print(
            f"{one.model:<40} {one.stated:>5} {verdict}, in {one.memory_share:>4.0%} of the wafer; auto takes {one.auto}"
        )
    sys.exit(not all_fit)
