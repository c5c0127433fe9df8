"""Weight streaming: activations stay on the wafer, and the weights pass through it a kernel at a time."""

import math
from dataclasses import dataclass

import numpy as np

from modelzoo.device.emulator.compiler.costs import Block, live_bytes
from modelzoo.device.emulator.compiler.estimate import FITTED, Demand, estimate
from modelzoo.device.emulator.compiler.kernels import Kernel
from modelzoo.device.emulator.compiler.plan import Plan
from modelzoo.device.emulator.compiler.target import Target
from modelzoo.device.emulator.compiler.units import in_bytes, in_units
from modelzoo.device.emulator.findings import Finding
from modelzoo.device.emulator.graph import Graph, Source
from modelzoo.device.emulator.program import Program


@dataclass
class Occupancy:
    """Bytes on the wafer at each node."""

    weights: np.ndarray
    fixed: np.ndarray
    per_row: np.ndarray

    def at(self, rows: int) -> np.ndarray:
        return self.weights + self.fixed + self.per_row * rows

    def most_rows(self, available: int, limit: int) -> int:
        room = (available - self.weights - self.fixed) / np.maximum(self.per_row, 1e-9)
        return int(np.clip(room.min(), 0, limit))


def _occupancy(
    program: Program, blocks: dict[int, Block], kernels: list[Kernel], target: Target, offloading: bool
) -> Occupancy:
    graph = program.graph
    live = list(blocks.values())
    if offloading:  # only what the running op reads and writes
        live = [
            Block(blocks[storage].bytes, position, position, blocks[storage].grows)
            for kernel in kernels
            for position in kernel.positions
            for storage in blocks.keys() & {graph.values[value].storage for value in graph.nodes[position].touched}
        ]
    fixed, growing = live_bytes(len(graph.nodes), live)
    weights = np.zeros_like(fixed)
    for kernel in kernels:
        weights[kernel.positions] = kernel.parameters_read * (2 if target.mixed_dtype else 4)
    return Occupancy(weights, fixed, growing / program.batch.size)


def plan_streaming(
    plan: Plan, program: Program, blocks: dict[int, Block], kernels: list[Kernel], target: Target
) -> None:
    """Choose the largest micro-batch whose activations fit. If not even one row's do, let them wait off the wafer."""
    graph, system = program.graph, target.system
    share = math.ceil(program.batch.size / target.num_csx)  # the rows for each system
    wanted = min(share, program.micro_batch_size) if isinstance(program.micro_batch_size, int) else share
    occupancy = _occupancy(program, blocks, kernels, target, offloading=False)
    fitting, resident = occupancy.most_rows(system.memory_bytes, wanted), occupancy.at(1).max()
    offloading = not fitting and system.offloads_activations
    if offloading:
        occupancy = _occupancy(program, blocks, kernels, target, offloading=True)
        fitting = occupancy.most_rows(system.memory_bytes, wanted)
    rows = share if program.micro_batch_size == "disable" else max(fitting, 1)
    needed, peak = float(occupancy.at(rows).max()), int(occupancy.at(rows).argmax())
    saved = sum(kernel.activation_bytes for kernel in kernels) if offloading else 0
    stored = sum(kernel.weight_bytes + kernel.optimizer_bytes for kernel in kernels)
    plan.micro_batch_size = rows if rows < share else None
    plan.memory |= {
        "needed_bytes": round(needed),
        "activation_bytes": round((occupancy.at(rows) - occupancy.weights).max()),
        "offloaded_bytes": round(saved * rows),
        "weight_store_bytes": round(stored),
        "weight_store_available_bytes": round(system.weight_store_bytes),
    }

    source = graph.nodes[peak].source if graph.nodes else Source()
    if needed > system.memory_bytes:
        message = f"With {rows:,} of the batch's rows on the wafer, the step needs {in_bytes(needed)} here; "
        message += f"{system.name} has {in_bytes(system.memory_bytes)}."
        plan.findings.append(
            Finding.at(source, "does-not-fit", message, _what_would_fit(program, target, fitting, needed))
        )
    elif isinstance(program.micro_batch_size, int) and rows < wanted:
        message = f"A micro-batch of {wanted} needs {in_units(occupancy.at(wanted).max())}, so {rows} is used."
        plan.findings.append(Finding("micro-batch", "warning", message, f"Set micro_batch_size to auto or {rows}."))
    if offloading and needed <= system.memory_bytes:
        message = f"One sample's activations take {in_units(resident)}, more than the wafer's "
        message += f"{in_units(system.memory_bytes)}, so they wait for the backward pass off the wafer."
        plan.findings.append(Finding("offload", "note", message, "Activation checkpointing would keep more on it."))
    if stored > system.weight_store_bytes:
        message = f"Weights, gradients and optimizer state need {in_bytes(stored)}; "
        message += f"the weight store of {system.name} has {in_bytes(system.weight_store_bytes)}."
        fix = f"A model {stored / system.weight_store_bytes:.1f} times smaller would fit. Adafactor keeps the least state."
        plan.findings.append(Finding("does-not-fit", "error", message, fix))

    peak_flops = system.cores * system.core_flops(bool(target.mixed_dtype))
    training = graph.loss_scale is not None
    # The link is charged once a step: the published GPT-J rates are too high for weights sent for each micro-batch.
    weights_in = sum(kernel.parameters_read for kernel in kernels) * (2 if training else 1)  # once for each pass
    gradients_out = sum(kernel.parameters_trained for kernel in kernels)
    streamed = (weights_in + gradients_out) * (2 if target.mixed_dtype else 4)
    link = (streamed + share * (plan.memory["sample_bytes"] + 2 * saved)) / system.link_bytes_per_sec
    demand = Demand(share * sum(kernel.work for kernel in kernels) / peak_flops, link, pipelined=False)
    plan.estimate = estimate(demand, program.batch.size, max(kernels, key=lambda kernel: kernel.work).name)
    plan.schedule = _schedule(graph, kernels, occupancy.at(rows), rows / (peak_flops * FITTED.efficiency))


def _what_would_fit(program: Program, target: Target, fitting: int, needed: float) -> str:
    if fitting:
        systems = math.ceil(program.batch.size / fitting)
        return f"Set micro_batch_size to auto, or to {fitting} or less; or use --num_csx {systems}."
    excess = needed / target.system.memory_bytes
    if not target.mixed_dtype and excess <= 2:
        return "It would fit in 16 bits: set model.mixed_precision to true."
    return (
        f"Make what this line works on {excess:.1f} times smaller: a shorter sequence, a smaller image, fewer channels."
    )


def _schedule(
    graph: Graph, kernels: list[Kernel], occupied: np.ndarray, seconds_per_flop: float
) -> list[dict[str, object]]:
    """Each layer's turn on the wafer for one micro-batch, forward and then backward."""
    turns: dict[tuple[bool, str], list[tuple[Kernel, list[int]]]] = {}
    for kernel in kernels:
        for backward in (False, True):
            if positions := [position for position in kernel.positions if graph.nodes[position].backward == backward]:
                turns.setdefault((backward, kernel.layer), []).append((kernel, positions))
    schedule: list[dict[str, object]] = []
    start = 0.0
    for (backward, layer), parts in sorted(turns.items(), key=lambda turn: min(own[0] for _, own in turn[1])):
        work = sum(
            (kernel.flops - kernel.forward_flops if backward else kernel.forward_flops)
            + kernel.elements * len(own) / kernel.ops
            for kernel, own in parts
        )
        schedule.append(
            {
                "layer": layer,
                "pass": "backward" if backward else "forward",
                "start": start,
                "seconds": work * seconds_per_flop,
                "parameters": sum(kernel.parameters_read for kernel, _ in parts),
                "wafer_bytes": round(max(occupied[own].max() for _, own in parts)),
            }
        )
        start += work * seconds_per_flop
    return schedule
