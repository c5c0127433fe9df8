"""The compile report in a terminal."""

import textwrap
from pathlib import Path
from typing import Any

from modelzoo.device.emulator.compiler.units import in_hours, in_units, rounded
from modelzoo.errors import count

ReportFields = dict[str, Any]  # from `Report.to_dict`

WIDTH = 120
MOST_OTHER_PLACES = 6  # that a note shows; report.json has them all


def short_path(file: str) -> str:
    path = Path(file)
    if "site-packages" in path.parts:
        return str(Path(*path.parts[path.parts.index("site-packages") + 1 :]))
    return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else file


def grouped_findings(report: ReportFields) -> list[tuple[dict[str, Any], str]]:
    """Each finding, and the other places that it stands for. Only notes are grouped: a model may have dozens alike."""
    groups: dict[object, list[dict[str, Any]]] = {}
    for number, finding in enumerate(report["findings"]):
        groups.setdefault(finding["message"] if finding["severity"] == "note" else number, []).append(finding)
    return [(first, _other_places(others)) for first, *others in groups.values()]


def _other_places(others: list[dict[str, Any]]) -> str:
    lines = ((one["library_file"] or one["file"], one["library_line"] or one["line"]) for one in others)
    places = list(dict.fromkeys(f"{Path(file).name}:{line}" for file, line in lines if file))
    more = len(places) - MOST_OTHER_PLACES
    return ", ".join(places[:MOST_OTHER_PLACES]) + (f" and {more} more" if more > 0 else "")


def places_of(finding: dict[str, Any]) -> list[tuple[str, int, str]]:
    """The user's line and then the library's, each as where it is, its number and its code."""
    module = f", in {finding['module']}" if finding["module"] else ""
    places = []
    if finding["file"]:
        places.append((f"{short_path(finding['file'])}:{finding['line']}{module}", finding["line"], finding["source"]))
    if finding["library_file"]:
        where = f"which leads to {short_path(finding['library_file'])}:{finding['library_line']}"
        places.append((where, finding["library_line"], finding["library_source"]))
    return places


def key_of(finding: dict[str, Any]) -> str:
    return finding["key"] + (f" ({finding['key_origin']})" if finding["key_origin"] else "")


def findings(report: ReportFields, *severities: str) -> str:
    parts = []
    for finding, elsewhere in grouped_findings(report):
        if finding["severity"] not in severities:
            continue
        lines = [f"{finding['severity']}[{finding['code']}]: {finding['message']}"]
        for where, number, code in places_of(finding):
            lines += [f"  {where}", f"  {number:>5} | {code}"] if code else [f"  {where}"]
        if elsewhere:
            lines.append(f"  also at: {elsewhere}")
        if finding["key"]:
            lines.append(f"  params key: {key_of(finding)}")
        parts.append("\n".join([*lines, f"  fix: {finding['fix']}"]))
    return "\n\n".join(parts)


def verdict(report: ReportFields) -> str:
    outcome = "does not compile" if not report["ok"] else "compiles" if report["stage"] == "compile" else "is valid"
    systems = f" x {report['num_csx']}" if report["num_csx"] > 1 else ""
    strategy = report["execution_strategy"].replace("_", " ")
    return f"{report['model']} {outcome} for {report['system']['name']}{systems} ({strategy}, {report['precision']})"


def facts(report: ReportFields) -> dict[str, str]:
    rows = {"model": f"{report['parameters']:,} parameters, {report['ops']:,} ops, a batch of {report['batch_size']:,}"}
    if report.get("memory"):
        rows |= _memory_facts(report)
    if report.get("estimate"):
        rows |= _estimate_facts(report["estimate"], report["system"])
    if report.get("memory") and report["system"]["assumed"]:
        rows["assumed"] = ", ".join(report["system"]["assumed"])
    return rows


def _memory_facts(report: ReportFields) -> dict[str, str]:
    memory = report["memory"]
    share = memory["needed_bytes"] / memory["available_bytes"]
    rows = {
        "arithmetic": f"{in_units(report['flops_per_sample'], 'FLOP')} a sample in {count(len(report['kernels']), 'kernel')}",
        "wafer memory": f"{in_units(memory['needed_bytes'])} of {in_units(memory['available_bytes'])} ({share:.0%})",
    }
    if memory.get("recomputes"):
        rows["wafer memory"] += ", making activations again in the backward pass"
    if memory.get("offloaded_bytes"):
        rows["wafer memory"] += f", while {in_units(memory['offloaded_bytes'])} of activations wait off the wafer"
    if "weight_store_bytes" in memory:
        stored, available = memory["weight_store_bytes"], memory["weight_store_available_bytes"]
        rows["weight store"] = f"{in_units(stored)} of {in_units(available)}"
        whole = "the whole batch" if report["num_csx"] == 1 else "each system's whole share of the batch"
        rows["micro-batch"] = count(size, "row") if (size := report["micro_batch_size"]) else whole
    if "cores_used" in memory:
        cores = report["system"]["fabric_width"] * report["system"]["fabric_height"]
        rows["cores"] = f"{memory['cores_used']:,} of {cores:,}, {count(len(report['replicas']), 'replica')}"
    return rows


def _estimate_facts(estimate: dict[str, Any], system: dict[str, Any]) -> dict[str, str]:
    rate, low, high = (estimate[key] for key in ("samples_per_sec", "low", "high"))
    rows = {"estimate": f"{rounded(rate)} samples/s ({rounded(low)} to {rounded(high)})"}
    if tokens := estimate.get("tokens_per_sample"):
        rows["estimate"] += f", {rounded(rate * tokens)} tokens/s ({rounded(low * tokens)} to {rounded(high * tokens)})"
    if estimate["hours"] is not None:
        rows["time"] = (
            f"{in_hours(estimate['hours'])} hours ({in_hours(estimate['hours_low'])} to {in_hours(estimate['hours_high'])})"
            f" for {count(estimate['steps'], 'step')} and {count(estimate['checkpoints'], 'checkpoint')}, at "
            f"{system['checkpoint_seconds_per_billion']:g} s a checkpoint for each billion parameters"
        )
    return rows | {"bottleneck": estimate["bottleneck"], "basis": estimate["basis"]}


def assumed_ops(report: ReportFields) -> str:
    """Each with the first line that uses it."""
    by_place: dict[str, list[str]] = {}
    assumed = [op for op in report["op_evidence"] if op["evidence"] == "assumed"]
    for op in sorted(assumed, key=lambda op: (op["file"], op["line"])):
        place = f" ({Path(op['file']).name}:{op['line']})" if op["file"] else ""
        by_place.setdefault(place, []).append(op["op"])
    return "; ".join(", ".join(names) + place for place, names in by_place.items())


def labelled(rows: dict[str, str]) -> list[str]:
    """Lines of a name and its text, which wraps beside it."""
    wrapper = textwrap.TextWrapper(WIDTH, subsequent_indent=" " * 16, break_long_words=False, break_on_hyphens=False)
    return [wrapper.fill(f"  {name:<14}{text}") for name, text in rows.items() if text]


def summary(report: ReportFields, page: Path | None, brief: bool) -> str:
    """Everything but the errors. A run that goes on to train gets the `brief` form."""
    rows = facts(report)
    head = verdict(report) + (", from the cache" if report.get("cached") else "")
    if brief:
        split = f", in micro-batches of {report['micro_batch_size']}" if report.get("micro_batch_size") else ""
        text = f"{head}{split}. Estimate for the hardware: {rows.get('estimate', 'none')}."
    else:
        lines = labelled(rows | {"assumed ops": assumed_ops(report)})
        text = "\n".join([head, *lines, *([f"  {'report':<14}{page}"] if page else [])])
    others = findings(report, "warning") if brief else findings(report, "warning", "note")
    return f"{others}\n\n{text}" if others else text
