"""Planning a program for a target."""

from typing import Any

from modelzoo.device.emulator.compiler.costs import memory_blocks
from modelzoo.device.emulator.compiler.kernels import Kernel, kernels_of
from modelzoo.device.emulator.compiler.pipeline import plan_pipeline
from modelzoo.device.emulator.compiler.plan import Plan
from modelzoo.device.emulator.compiler.streaming import plan_streaming
from modelzoo.device.emulator.compiler.target import Target
from modelzoo.device.emulator.program import Program

_SUMMED = ("flops", "parameters", "weight_bytes", "optimizer_bytes", "activation_bytes")


def make_plan(program: Program, target: Target) -> Plan:
    """Group the graph's ops into kernels, count their arithmetic and memory, and fit them to the target's strategy."""
    graph, rows = program.graph, program.batch.size
    blocks = memory_blocks(graph, program.batch.storages, bool(target.mixed_dtype))
    kernels = kernels_of(graph, blocks, rows, target.optimizer_slots) or [Kernel("(model)", "view", "(model)", "", 0)]
    fed = {graph.values[value].storage for value in graph.inputs}
    plan = Plan(flops_per_sample=sum(kernel.flops for kernel in kernels))
    plan.kernels = [{key: value for key, value in vars(kernel).items() if key != "positions"} for kernel in kernels]
    layers: dict[str, dict[str, Any]] = {}
    for kernel in kernels:
        totals = layers.setdefault(kernel.layer, {"name": kernel.layer, **dict.fromkeys(_SUMMED, 0)})
        totals |= {key: totals[key] + getattr(kernel, key) for key in _SUMMED}
    plan.layers = list(layers.values())
    plan.memory = {
        "available_bytes": target.system.memory_bytes,
        "weight_bytes": round(sum(kernel.weight_bytes for kernel in kernels)),
        "optimizer_bytes": round(sum(kernel.optimizer_bytes for kernel in kernels)),
        "sample_bytes": round(sum(blocks[storage].bytes for storage in fed) / rows),
    }
    if target.pipelined:
        plan_pipeline(plan, kernels, rows, target)
    else:
        plan_streaming(plan, program, blocks, kernels, target)
    plan.memory["fits"] = not any(finding.code == "does-not-fit" for finding in plan.findings)
    if not plan.memory["fits"]:
        plan.estimate = None
    return plan
