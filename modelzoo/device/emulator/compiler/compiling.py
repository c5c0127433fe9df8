"""Checking and planning a run's programs."""

from collections.abc import Iterator, Sequence

from modelzoo.device.emulator.compiler.cache import PlanCache
from modelzoo.device.emulator.compiler.checks import check
from modelzoo.device.emulator.compiler.plan import Plan
from modelzoo.device.emulator.compiler.planner import make_plan
from modelzoo.device.emulator.compiler.report import Report
from modelzoo.device.emulator.compiler.target import Target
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
        if program.other_arms:
            findings += check(program.other_arms, target.pipelined)
        findings += check(program.graph, target.pipelined)
        findings += _check_target(program, target)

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
        cached=bool(plans) and all_cached,
    )


def _check_target(program: Program, target: Target) -> Iterator[Finding]:
    if target.pipelined and target.num_csx > 1:
        fix = "Leave out num_csx, or stream the weights."
        yield Finding("strategy", "error", "A pipeline runs on one system.", fix)
    elif program.training and program.batch.size < target.num_csx:
        message = f"A batch of {program.batch.size} cannot be shared by {target.num_csx} systems."
        yield Finding("strategy", "error", message, "Raise batch_size, or lower num_csx.")
    if target.multireplica and not target.pipelined:
        fix = "Add --execution_strategy pipeline, or use --num_csx."
        yield Finding("strategy", "warning", "multireplica has no effect on streamed weights.", fix)
