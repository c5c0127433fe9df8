"""Planning a program for a target."""

from typing import Any

from modelzoo.device.emulator.compiler.pipeline import plan_pipeline
from modelzoo.device.emulator.compiler.plan import Plan
from modelzoo.device.emulator.compiler.step_profile import StepProfile, profile_of
from modelzoo.device.emulator.compiler.streaming import plan_streaming
from modelzoo.device.emulator.compiler.target import Target
from modelzoo.device.emulator.program import Program

_SUMMED = ("flops", "parameters", "weight_bytes", "optimizer_bytes", "activation_bytes")


def make_plan(program: Program, target: Target) -> Plan:
    """The plan for the batch that the program was captured on."""
    return plan_batch(profile_of(program, target), target, program.batch.size)


def plan_batch(profile: StepProfile, target: Target, batch_size: int) -> Plan:
    """Fit a step's kernels to the target's strategy. Its work and activations are taken to grow in step with the batch."""
    kernels = profile.kernels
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
        "sample_bytes": round(profile.sample_bytes),
    }
    (plan_pipeline if target.pipelined else plan_streaming)(plan, profile, target, batch_size)
    plan.memory["fits"] = not any(finding.code == "does-not-fit" for finding in plan.findings)
    if not plan.memory["fits"]:
        plan.estimate = None
    return plan
