"""Checking and planning a run's graphs, and reporting the result."""

import linecache
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from modelzoo import __version__
from modelzoo.console import log
from modelzoo.device.emulator.compiler import report_html, report_text
from modelzoo.device.emulator.compiler.checks import check
from modelzoo.device.emulator.compiler.job import Job, Plan
from modelzoo.device.emulator.compiler.plan import cached_plan, check_options
from modelzoo.device.emulator.findings import Finding, merged
from modelzoo.device.emulator.graph import Graph
from modelzoo.errors import RunError, count
from modelzoo.files import cache_dir, write_json, write_text

_NO_TRUE_GRAPH = ("host-read", "dynamic-shape", "capture-failed", "dynamic-batch")


def compile_graphs(
    title: str,
    graphs: Sequence[tuple[Graph, Job]],
    findings: list[Finding],
    *,
    model_dir: Path | None,
    compile_dir: str | None = None,
    validate_only: bool = False,
    brief: bool = False,
) -> list[Plan]:
    """The report is about the first graph, with the findings of all. `findings` are the front end's own.

    Raises `RunError`, after writing the report, if any finding is an error.
    """
    findings = list(findings)
    for graph, job in graphs:
        findings += [*check(graph, job.pipelined), *check_options(job, graph.loss_scale is not None)]
    plans: list[Plan] = []
    cached = True
    if not validate_only and not any(finding.code in _NO_TRUE_GRAPH for finding in findings):
        folder = Path(compile_dir).expanduser() if compile_dir else cache_dir() / "compile"
        for graph, job in graphs:
            plan, hit = cached_plan(graph, job, folder)
            said = {finding.code for finding in findings}
            findings += [finding for finding in plan.findings if not plans or finding.code not in said]
            plans.append(plan)
            cached &= hit

    findings = merged(findings)
    errors = sum(finding.severity == "error" for finding in findings)
    graph, job = graphs[0]
    report: dict[str, Any] = {
        "ok": not errors,
        "version": __version__,
        "model": title,
        "stage": "compile" if plans else "validate",
        "mode": "eval" if graph.loss_scale is None else "train",
        "parameters": graph.parameter_count,
        "ops": len(graph.nodes),
        "batch_size": job.rows,
        "precision": job.half or "float32",
        "execution_strategy": job.strategy,
        "num_csx": job.num_csx,
        "system": asdict(job.system),
        "findings": [asdict(finding) | {"source": _source(finding)} for finding in findings],
    }
    if plans:
        report |= {key: value for key, value in vars(plans[0]).items() if key != "findings"} | {"cached": cached}
        report["estimate"] = None if errors else report["estimate"]
    page = None
    if model_dir is not None:
        (model_dir / "compile").mkdir(parents=True, exist_ok=True)
        write_json(model_dir / "compile" / "report.json", report)
        write_text(page := model_dir / "compile" / "report.html", report_html.page(report))
    log.info("%s", report_text.summary(report, page, brief and not errors))
    if errors:
        raise RunError(
            f"{title} does not compile: {count(errors, 'error')}.\n\n{report_text.findings(report, 'error')}"
        )
    return plans


def _source(finding: Finding) -> str:
    linecache.checkcache(finding.file)
    return linecache.getline(finding.file, finding.line).strip() if finding.file else ""
