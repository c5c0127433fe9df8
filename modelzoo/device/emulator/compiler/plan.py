"""Planning a graph for a system, through a cache."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

from modelzoo import __version__
from modelzoo.device.emulator.compiler.costs import blocks
from modelzoo.device.emulator.compiler.job import Job, Plan
from modelzoo.device.emulator.compiler.kernels import Kernel, kernels_of
from modelzoo.device.emulator.compiler.pipeline import plan_pipeline
from modelzoo.device.emulator.compiler.streaming import plan_streaming
from modelzoo.device.emulator.findings import Finding
from modelzoo.device.emulator.graph import Graph
from modelzoo.files import write_text

_SUMMED = ("flops", "parameters", "weight_bytes", "optimizer_bytes", "activation_bytes")


def check_options(job: Job, training: bool) -> Iterator[Finding]:
    if job.pipelined and job.num_csx > 1:
        yield Finding(
            "strategy", "error", "A pipeline runs on one system.", "Leave out num_csx, or stream the weights."
        )
    elif training and job.rows < job.num_csx:
        message = f"A batch of {job.rows} cannot be shared by {job.num_csx} systems."
        yield Finding("strategy", "error", message, "Raise batch_size, or lower num_csx.")
    if job.multireplica and not job.pipelined:
        fix = "Add --execution_strategy pipeline, or use --num_csx."
        yield Finding("strategy", "warning", "multireplica has no effect on streamed weights.", fix)


def make_plan(graph: Graph, job: Job) -> Plan:
    found = blocks(graph, job.rows, bool(job.half))
    kernels = kernels_of(graph, found, job.rows, job.optimizer_slots) or [Kernel("(model)", "view", "(model)", "", 0)]
    fed = {graph.values[value].storage for value in graph.inputs}
    plan = Plan(flops_per_sample=sum(kernel.flops for kernel in kernels))
    plan.kernels = [{key: value for key, value in vars(kernel).items() if key != "positions"} for kernel in kernels]
    layers: dict[str, dict[str, Any]] = {}
    for kernel in kernels:
        totals = layers.setdefault(kernel.layer, {"name": kernel.layer, **dict.fromkeys(_SUMMED, 0)})
        totals |= {key: totals[key] + getattr(kernel, key) for key in _SUMMED}
    plan.layers = list(layers.values())
    plan.memory = {
        "available_bytes": job.system.memory_bytes,
        "weight_bytes": round(sum(kernel.weight_bytes for kernel in kernels)),
        "optimizer_bytes": round(sum(kernel.optimizer_bytes for kernel in kernels)),
        "sample_bytes": round(sum(found[storage].bytes for storage in fed) / job.rows),
    }
    if job.pipelined:
        plan_pipeline(plan, kernels, job)
    else:
        plan_streaming(plan, graph, found, kernels, job)
    plan.memory["fits"] = not any(finding.code == "does-not-fit" for finding in plan.findings)
    if not plan.memory["fits"]:
        plan.estimate = None
    return plan


@cache
def _planner_version() -> str:
    """The release, and for a checkout between releases the planner's own source."""
    here = Path(__file__).parent
    return __version__ + "".join(path.read_text() for path in [*sorted(here.glob("*.py")), here.parent / "ops.py"])


def cached_plan(graph: Graph, job: Job, folder: Path) -> tuple[Plan, bool]:
    """Also says whether the cache had it. The graph is captured afresh each time, so changed code is a new key."""
    key = hashlib.sha256(f"{graph.digest()}{job}{_planner_version()}".encode()).hexdigest()
    path = folder / f"{key[:32]}.json"
    with suppress(OSError, ValueError):
        checksum, text = path.read_text().split("\n", 1)
        if checksum == hashlib.sha256(text.encode()).hexdigest():
            data = json.loads(text)
            return Plan(**data | {"findings": [Finding(**finding) for finding in data["findings"]]}), True
    plan = make_plan(graph, job)
    text = json.dumps(asdict(plan))
    with suppress(OSError):  # a cache that cannot be written costs only time
        folder.mkdir(parents=True, exist_ok=True)
        write_text(path, f"{hashlib.sha256(text.encode()).hexdigest()}\n{text}")
    return plan, False
