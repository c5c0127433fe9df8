"""Pipelining: every kernel is on the wafer at once, with its weights, and samples flow through one after another."""

import math

from modelzoo.device.emulator.compiler import placement
from modelzoo.device.emulator.compiler.estimate import Demand, StepSeconds, estimate
from modelzoo.device.emulator.compiler.kernels import Kernel
from modelzoo.device.emulator.compiler.plan import Plan
from modelzoo.device.emulator.compiler.rate import FITTED
from modelzoo.device.emulator.compiler.step_profile import StepProfile
from modelzoo.device.emulator.compiler.target import Target
from modelzoo.device.emulator.compiler.uncertainty import PIPELINE
from modelzoo.device.emulator.compiler.units import in_bytes
from modelzoo.device.emulator.findings import Finding

WORK_PER_CORE = 2048  # assumed: with less of a sample's work than this, a core would only wait for its neighbours
VENDOR_PARAMETER_LIMIT = 10**9
STRATEGY_KEY = "runconfig.execution_strategy"


def _memory(kernels: list[Kernel], batch_size: int, target: Target, recomputing: bool) -> list[float]:
    """A layer holds its activations for each sample that has passed it and not yet come back.

    When `recomputing` it holds only what it passes on, and makes the rest again in the backward pass.
    """
    layers = {layer: index for index, layer in enumerate(dict.fromkeys(kernel.layer for kernel in kernels))}
    needs = []
    for kernel in kernels:
        in_flight = min(batch_size, len(layers) - layers[kernel.layer])
        waiting = kernel.passed_bytes if recomputing else kernel.activation_bytes
        activations = max(kernel.activation_bytes, kernel.largest_bytes) + (in_flight - 1) * waiting
        # Arithmetic reads a copy of its own, unless the kernel holds that weight already in float32.
        copies = 2 * kernel.parameters_read if target.mixed_dtype else 4 * (kernel.parameters_read - kernel.parameters)
        needs.append(kernel.weight_bytes + kernel.optimizer_bytes + copies + activations)
    return needs


def plan_pipeline(plan: Plan, profile: StepProfile, target: Target, batch_size: int) -> None:
    system, kernels = target.system, profile.kernels
    for recomputing in (False, True):
        needs = _memory(kernels, batch_size, target, recomputing)
        work = [kernel.work + recomputing * kernel.forward_flops for kernel in kernels]
        least = [max(1, math.ceil(need / system.usable_core_bytes)) for need in needs]
        most = [math.ceil(one / WORK_PER_CORE) for one in work]
        if placed := placement.balance(least, most, work, system.fabric_width, system.fabric_height):
            break
    state = sum(kernel.weight_bytes + kernel.optimizer_bytes for kernel in kernels)
    plan.memory |= {
        "needed_bytes": round(sum(needs)),
        "activation_bytes": round(sum(needs) - state),
        "recomputes": recomputing,
    }
    if not placed:
        message = f"Pipelined, the model needs {in_bytes(sum(needs))} on {sum(least):,} cores; "
        message += f"{system.name} has {in_bytes(system.memory_bytes)} on {system.cores:,}."
        if sum(least) <= system.cores:
            message += " The kernels' rectangles cannot be packed that tightly."
        fix = "Use --execution_strategy weight_streaming, which keeps the weights off the wafer, or a model "
        fix += f"{max(1.1, math.ceil(10 * sum(least) / system.cores) / 10):.1f} times smaller."
        plan.findings.append(Finding("does-not-fit", "error", message, fix, key=STRATEGY_KEY))
        return
    if sum(kernel.parameters for kernel in kernels) > VENDOR_PARAMETER_LIMIT:
        message = "The vendor gives about a billion parameters as the limit of a pipeline."
        fix = "Use --execution_strategy weight_streaming."
        plan.findings.append(Finding("strategy", "warning", message, fix, key=STRATEGY_KEY))

    copies = batch_size if target.multireplica else 1
    plan.replicas = placement.replicas(placed, system.fabric_width, system.fabric_height, copies)
    seconds = [
        one / (part.cores * system.core_flops(bool(target.mixed_dtype))) for one, part in zip(work, placed, strict=True)
    ]
    for entry, part, need, stage in zip(plan.kernels, placed, needs, seconds, strict=True):
        entry |= {
            "rectangle": part._asdict(),
            "cores": part.cores,
            "memory_bytes": round(need),
            "load": stage / (max(seconds) or 1),
        }
    plan.memory["cores_used"] = sum(part.cores for part in placed) * len(plan.replicas)
    link = batch_size * plan.memory["sample_bytes"] / system.link_bytes_per_sec
    demand = Demand(math.ceil(batch_size / len(plan.replicas)) * max(seconds), link, pipelined=True)
    step = StepSeconds(demand.compute / FITTED.efficiency, link, FITTED.pipeline_step_seconds)
    slowest = kernels[seconds.index(max(seconds))].name
    causes = (f"compute, in the slowest stage, {slowest}", "the link to the wafer", "the fixed cost of a step")
    plan.estimate = estimate(step, demand, batch_size, profile.traits.tokens, causes[step.index(max(step))], PIPELINE)
    if any(profile.program.zeros.values()):
        plan.estimate["basis"] += " It counts no gain from sparsity, which the vendor offers for streamed weights."
