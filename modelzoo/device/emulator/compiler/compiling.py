"""Checking and planning a run's programs."""

from collections.abc import Iterator, Sequence

from modelzoo.device.emulator.compiler.cache import PlanCache
from modelzoo.device.emulator.compiler.checks import check, check_refusals
from modelzoo.device.emulator.compiler.plan import Plan
from modelzoo.device.emulator.compiler.planner import make_plan
from modelzoo.device.emulator.compiler.report import Report
from modelzoo.device.emulator.compiler.target import Target
from modelzoo.device.emulator.compiler.used_ops import used_ops
from modelzoo.device.emulator.findings import Finding, merged
from modelzoo.device.emulator.program import Program

# After one of these the graph rests on a guess, so a plan of it would mislead.
_NO_TRUE_GRAPH = ("host-read", "dynamic-shape", "capture-failed", "dynamic-batch")


def compile(
    programs: Sequence[Program],
    target: Target,
    *,
    title: str = "The model",
    validate_only: bool = False,
    cache: PlanCache | None = None,
) -> Report:
    """Check the programs and, unless `validate_only`, plan each for the target.

    This is a pure function: it logs nothing, raises for no finding, and touches the disk only through `cache`.
    """
    findings = [finding for program in programs for finding in program.findings]
    for program in programs:
        for graph in program.graphs:
            findings += check(graph, target.pipelined)
            findings += check_refusals(graph) if program.is_pytorch else ()
        findings += check_target(target, program.batch.size, program.training)

    plans: list[Plan] = []
    all_cached = True
    if not validate_only and not any(finding.code in _NO_TRUE_GRAPH for finding in findings):
        for program in programs:
            plan = cache.get(program, target) if cache else None
            if plan is None:
                all_cached = False
                plan = make_plan(program, target)
                if cache:
                    cache.put(program, target, plan)
            # Evaluation mostly repeats what training has said, in other numbers.
            said = {finding.code for finding in findings} if plans else set()
            findings += [finding for finding in plan.findings if finding.code not in said]
            plans.append(plan)

    first = programs[0]
    return Report(
        model=title,
        target=target,
        training=first.training,
        parameters=first.graph.parameter_count,
        ops=len(first.graph.nodes),
        batch_size=first.batch.size,
        findings=tuple(merged(findings)),
        plans=tuple(plans),
        used_ops=used_ops(programs),
        cached=bool(plans) and all_cached,
    )


def check_target(target: Target, batch_size: int, training: bool) -> Iterator[Finding]:
    if target.pipelined and target.num_csx > 1:
        fix = "Leave out num_csx, or stream the weights."
        yield Finding("strategy", "error", "A pipeline runs on one system.", fix, key="runconfig.num_csx")
    elif training and batch_size < target.num_csx:
        message = f"A batch of {batch_size} cannot be shared by {target.num_csx} systems."
        yield Finding("strategy", "error", message, "Raise batch_size, or lower num_csx.", key="train_input.batch_size")
    if target.multireplica and not target.pipelined:
        fix = "Add --execution_strategy pipeline, or use --num_csx."
        yield Finding(
            "strategy", "warning", "multireplica has no effect on streamed weights.", fix, key="runconfig.multireplica"
        )
