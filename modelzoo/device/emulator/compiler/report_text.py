"""The compile report in a terminal."""

from pathlib import Path
from typing import Any

from modelzoo.device.emulator.compiler.units import in_units
from modelzoo.errors import count

ReportFields = dict[str, Any]  # from `Report.to_dict`


def short_path(file: str) -> str:
    path = Path(file)
    return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else file


def rate(number: float) -> str:
    """Two digits, which is more than an estimate knows."""
    return f"{float(f'{number:.2g}'):,.10g}"


def findings(report: ReportFields, *severities: str) -> str:
    parts = []
    for finding in report["findings"]:
        if finding["severity"] in severities:
            lines = [f"{finding['severity']}[{finding['code']}]: {finding['message']}"]
            if finding["file"]:
                module = f", in {finding['module']}" if finding["module"] else ""
                lines.append(f"  {short_path(finding['file'])}:{finding['line']}{module}")
            if finding["source"]:
                lines.append(f"  {finding['line']:>5} | {finding['source']}")
            parts.append("\n".join([*lines, f"  fix: {finding['fix']}"]))
    return "\n\n".join(parts)


def verdict(report: ReportFields) -> str:
    outcome = "does not compile" if not report["ok"] else "compiles" if report["stage"] == "compile" else "is valid"
    systems = f" x {report['num_csx']}" if report["num_csx"] > 1 else ""
    strategy = report["execution_strategy"].replace("_", " ")
    return f"{report['model']} {outcome} for {report['system']['name']}{systems} ({strategy}, {report['precision']})"


def facts(report: ReportFields) -> dict[str, str]:
    rows = {"model": f"{report['parameters']:,} parameters, {report['ops']:,} ops, a batch of {report['batch_size']:,}"}
    if memory := report.get("memory"):
        rows["arithmetic"] = (
            f"{in_units(report['flops_per_sample'], 'FLOP')} a sample in {count(len(report['kernels']), 'kernel')}"
        )
        share = memory["needed_bytes"] / memory["available_bytes"]
        rows["wafer memory"] = (
            f"{in_units(memory['needed_bytes'])} of {in_units(memory['available_bytes'])} ({share:.0%})"
        )
        if memory.get("recomputes"):
            rows["wafer memory"] += ", making activations again in the backward pass"
        if "weight_store_bytes" in memory:
            rows["weight store"] = (
                f"{in_units(memory['weight_store_bytes'])} of {in_units(memory['weight_store_available_bytes'])}"
            )
            rows["micro-batch"] = count(size, "row") if (size := report["micro_batch_size"]) else "the whole batch"
        if "cores_used" in memory:
            cores = report["system"]["fabric_width"] * report["system"]["fabric_height"]
            rows["cores"] = f"{memory['cores_used']:,} of {cores:,}, {count(len(report['replicas']), 'replica')}"
    if estimate := report.get("estimate"):
        rows["estimate"] = (
            f"{rate(estimate['samples_per_sec'])} samples/s ({rate(estimate['low'])} to {rate(estimate['high'])})"
        )
        rows["bottleneck"] = estimate["bottleneck"]
        rows["basis"] = estimate["basis"]
    if memory and report["system"]["assumed"]:
        rows["assumed"] = ", ".join(report["system"]["assumed"])
    return rows


def summary(report: ReportFields, page: Path | None, brief: bool) -> str:
    """Everything but the errors. A run that goes on to train gets the `brief` form."""
    rows = facts(report)
    head = verdict(report) + (", from the cache" if report.get("cached") else "")
    if brief:
        split = f", in micro-batches of {report['micro_batch_size']}" if report.get("micro_batch_size") else ""
        text = f"{head}{split}. Estimate for the hardware: {rows.get('estimate', 'none')}."
    else:
        rows |= {"report": str(page)} if page else {}
        text = "\n".join([head, *(f"  {name:<14}{value}" for name, value in rows.items())])
    others = findings(report, "warning") if brief else findings(report, "warning", "note")
    return f"{others}\n\n{text}" if others else text
