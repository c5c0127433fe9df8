"""Weight streaming: a micro-batch stays on the wafer, and the weights pass through it a layer at a time."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from modelzoo.device.emulator.compiler.estimate import Demand, StepSeconds, estimate, with_sparse_gain
from modelzoo.device.emulator.compiler.micro_batches import MicroBatches
from modelzoo.device.emulator.compiler.plan import Plan
from modelzoo.device.emulator.compiler.rate import Times
from modelzoo.device.emulator.compiler.step_profile import StepProfile
from modelzoo.device.emulator.compiler.target import Target
from modelzoo.device.emulator.compiler.turns import layer_group
from modelzoo.device.emulator.compiler.uncertainty import streaming_uncertainty
from modelzoo.device.emulator.compiler.units import in_bytes, in_units
from modelzoo.device.emulator.findings import Finding
from modelzoo.device.emulator.graph import Source

WORTH_EXPLORING = 1.1  # how much faster another micro-batch must be than any divisor, to be worth a note


def plan_streaming(plan: Plan, profile: StepProfile, target: Target, batch_size: int) -> None:
    """Choose the micro-batch, and give its memory and its rate."""
    sizes = MicroBatches(profile, target, batch_size)
    rows = sizes.choose(profile.program.micro_batch_size)
    occupancy = sizes.occupancy(rows)
    passed = sum(kernel.passed_bytes for kernel in profile.kernels)
    plan.micro_batch_size = rows if rows < sizes.share else None
    plan.memory |= {
        "needed_bytes": round(occupancy.at(rows).max()),
        "activation_bytes": round((occupancy.at(rows) - occupancy.weights).max()),
        "offloaded_bytes": round(passed * rows) if sizes.offloads(rows) and profile.program.training else 0,
        "largest_micro_batch": sizes.most_rows,
        "weight_store_bytes": plan.memory["weight_bytes"] + plan.memory["optimizer_bytes"],
        "weight_store_available_bytes": round(target.system.weight_store_bytes),
    }
    if rows > sizes.most_rows:
        plan.findings.append(_too_large(profile, target, batch_size, sizes, rows))
    else:
        plan.findings += _advice(profile, sizes, rows)
    plan.findings += _check_weight_store(plan.memory["weight_store_bytes"], target)
    plan.estimate = _estimate(profile, target, batch_size, sizes, rows)
    if any(profile.program.zeros.values()):
        plan.estimate = with_sparse_gain(plan.estimate, *_sparse_bound(profile, target, batch_size, rows))
    plan.schedule = _schedule(profile, sizes, rows)


def _size_key(profile: StepProfile) -> str:
    return f"{'train' if profile.program.training else 'eval'}_input.micro_batch_size"


def _too_large(profile: StepProfile, target: Target, batch_size: int, sizes: MicroBatches, rows: int) -> Finding:
    system, nodes = target.system, profile.program.graph.nodes
    occupied = sizes.occupancy(rows).at(rows)
    source = nodes[occupied.argmax()].source if nodes else Source()
    message = f"With {rows:,} of the batch's rows on the wafer, the step needs {in_bytes(occupied.max())} here; "
    message += f"{system.name} has {in_bytes(system.memory_bytes)}."
    if sizes.most_rows:
        systems = math.ceil(batch_size / sizes.most_rows)
        fix = f"Set micro_batch_size to auto, or to {sizes.most_rows} or less; or use --num_csx {systems}."
        return Finding.at(source, "does-not-fit", message, fix, key=_size_key(profile))

    one_row = sizes.occupancy(1)
    excess = one_row.at(1).max() / system.memory_bytes
    if not target.mixed_dtype and excess <= 2:
        fix = "It would fit in 16 bits: set model.mixed_precision to true."
        return Finding.at(source, "does-not-fit", message, fix, key="model.mixed_precision")
    room = system.memory_bytes - one_row.at(0)  # for what grows with a sample
    if room.min() <= 0:
        fix = (
            f"Its weights, or what it makes whatever the batch, are too large. Make the layer {_times(excess)} smaller."
        )
        return Finding.at(source, "does-not-fit", message, fix)
    fix = f"Make a sample {_times((one_row.per_row / room).max())} smaller: a shorter sequence, or a smaller image."
    tokens = profile.traits.tokens
    clues = (f"*length={tokens}", f"*position*={tokens}") if tokens else ("crop_size=*", "image_shape=*")
    return Finding.at(source, "does-not-fit", message, fix, clues=clues)


def _times(factor: float) -> str:
    return f"{math.ceil(10 * factor) / 10:.1f} times"


def _advice(profile: StepProfile, sizes: MicroBatches, rows: int) -> Iterator[Finding]:
    setting, key = profile.program.micro_batch_size, _size_key(profile)
    if isinstance(setting, int) and rows < (wanted := min(setting, sizes.share)):
        needed = in_units(sizes.occupancy(wanted).at(wanted).max())
        message = f"A micro-batch of {wanted} needs {needed}, so {rows} is used."
        yield Finding("micro-batch", "warning", message, f"Set micro_batch_size to auto or {rows}.", key=key)
    if setting == "auto" and profile.program.training:
        best = sizes.choose("explore")
        if (gain := sizes.seconds(rows) / sizes.seconds(best)) > WORTH_EXPLORING:
            message = f"auto takes a divisor of the {sizes.share:,} rows of each system, here {rows}. "
            message += f"Micro-batches of {best} would be {gain:.1f} times as fast, by the estimate."
            fix = f"Set micro_batch_size to {best} or explore, or choose a batch with more divisors."
            yield Finding("micro-batch", "note", message, fix, key=key)
    if sizes.tiles_finely:
        needed = in_units(profile.occupancies.tiled.at(1).max())
        message = f"Even one sample needs {needed} for a layer, so all but a layer's input and output waits off the "
        message += "wafer. The vendor's files do this at up to 131,072 tokens; how fast it is has not been published."
        yield Finding("offload", "note", message, "Nothing, unless a shorter sequence will do.")


def _check_weight_store(stored: float, target: Target) -> Iterator[Finding]:
    system = target.system
    if stored > system.weight_store_bytes:
        message = f"Weights, gradients and optimizer state need {in_bytes(stored)}; "
        message += f"the weight store of {system.name} has {in_bytes(system.weight_store_bytes)}."
        fix = f"A model {stored / system.weight_store_bytes:.1f} times smaller would fit. Adafactor keeps the least state."
        yield Finding("does-not-fit", "error", message, fix)


def _estimate(profile: StepProfile, target: Target, batch_size: int, sizes: MicroBatches, rows: int) -> dict[str, Any]:
    table = profile.table
    times = Times(*(part[0] for part in sizes.step_times(np.array([rows]))))
    seconds = StepSeconds(*(float(part.sum()) for part in times))
    link = table.link_seconds(np.array([rows]), np.array([sizes.offloads(rows)]), target)[0] @ table.repeats
    demand = Demand(table.peak_seconds(sizes.share, target), float(link) * sizes.share / rows, pipelined=False)
    mostly_waits = seconds.compute < sum(seconds) / 2
    uncertainty = streaming_uncertainty(profile.traits, target, profile.program.training, mostly_waits)
    return estimate(seconds, demand, batch_size, profile.traits.tokens, _bottleneck(profile, times), uncertainty)


def _sparse_bound(profile: StepProfile, target: Target, batch_size: int, rows: int) -> tuple[float, float]:
    """The share of the FLOPs that pruned weights spare, and how many times as fast the step would be without them."""
    both = (profile, profile.at_sparse_bound)
    dense_flops, sparse_flops = (one.table.peak_seconds(1, target) for one in both)
    dense_seconds, sparse_seconds = (MicroBatches(one, target, batch_size).seconds(rows) for one in both)
    return 1 - sparse_flops / dense_flops if dense_flops else 0, dense_seconds / sparse_seconds


def _bottleneck(profile: StepProfile, times: Times) -> str:
    """What takes most of the step, and in which layers. Those of one stack count together."""
    causes = ("compute", "the link to the wafer", "the fixed cost of each layer, as the micro-batch is small")
    cause, _ = max(zip(causes, times, strict=True), key=lambda pair: pair[1].sum())
    by_group = Counter[str]()
    for group, seconds in zip(profile.table.groups, times.total, strict=True):
        by_group[group] += seconds
    group, seconds = by_group.most_common(1)[0]
    layers = sorted({turn.layer for turn in profile.turns if layer_group(turn.layer) == group})
    where = f"the {len(layers)} layers {group}" if layers[1:] else layers[0]
    return f"{cause}; {seconds / by_group.total():.0%} of the step is in {where}"


def _schedule(profile: StepProfile, sizes: MicroBatches, rows: int) -> list[dict[str, Any]]:
    """Each layer's turn on the wafer for one micro-batch, forward and then backward."""
    occupied = sizes.occupancy(rows).at(rows)
    seconds = sizes.turn_times(np.array([rows])).total[0, profile.table.row_of_turn]
    return [
        {
            "layer": turn.layer,
            "pass": "backward" if turn.backward else "forward",
            "start": end - own,
            "seconds": own,
            "parameters": turn.parameters,
            "wafer_bytes": round(occupied[turn.positions].max()),
        }
        for turn, own, end in zip(profile.turns, seconds.tolist(), seconds.cumsum().tolist(), strict=True)
    ]
