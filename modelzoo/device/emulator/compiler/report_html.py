"""The compile report as one page."""

from html import escape
from pathlib import Path
from typing import Any

from modelzoo import html_page
from modelzoo.device.emulator.compiler import page_parts
from modelzoo.device.emulator.compiler.report_text import ReportFields, facts, short_path, verdict
from modelzoo.device.emulator.compiler.systems import FIGURES
from modelzoo.device.emulator.compiler.turns import layer_group
from modelzoo.device.emulator.compiler.units import in_units, rounded
from modelzoo.html_page import table

_COLOURS = {
    "matmul": "#3b6fb6", "attention": "#e08a2e", "convolution": "#2a9d8f", "embedding": "#8e63b5", "norm": "#6aa84f",
    "loss": "#c9506a", "other": "#9aa3ad", "forward": "#3b6fb6", "backward": "#e08a2e", "weights and gradients": "#3b6fb6",
    "optimizer state": "#8e63b5", "activations a sample": "#e08a2e",
}  # fmt: skip
_MEMORY = {
    "weight_bytes": "weights and gradients",
    "optimizer_bytes": "optimizer state",
    "activation_bytes": "activations a sample",
}


def page(report: ReportFields) -> str:
    sections = {"Findings": page_parts.findings(report) or "<p class=quiet>None.</p>"}
    if report.get("replicas"):
        sections["Floor plan"] = _floor_plan(report)
    if report.get("schedule"):
        sections["Streaming timeline"] = _timeline(report)
    if report.get("kernels"):
        sections |= {"Memory by layer": _memory(report), "Kernels": _kernels(report)}
    sections |= {"Ops": _ops(report), "System": _system(report["system"]) if report.get("kernels") else ""}
    return html_page.document(verdict(report), report["ok"], facts(report), sections)


def _legend(names: list[str], note: str) -> str:
    return page_parts.legend({name: _COLOURS[name] for name in names}, note)


def _box(x: float, y: float, width: float, height: float, colour: str, tip: str) -> str:
    return (
        f"<rect x='{x:.2f}' y='{y:.2f}' width='{width:.2f}' height='{height:.2f}' fill='{_COLOURS[colour]}'>"
        f"<title>{escape(tip)}</title></rect>"
    )


def _floor_plan(report: ReportFields) -> str:
    # The fabric is taller than wide, so it is drawn on its side.
    width, height = report["system"]["fabric_height"], report["system"]["fabric_width"]
    kinds = [kernel["kind"] if kernel["kind"] in _COLOURS else "other" for kernel in report["kernels"]]
    boxes = []
    for kernel, kind in zip(report["kernels"], kinds, strict=True):
        part = kernel["rectangle"]
        tip = f"{kernel['name']}: {kernel['cores']:,} cores, {in_units(kernel['memory_bytes'])}, {kernel['load']:.0%} busy"
        boxes.append(_box(part["y"], part["x"], part["height"], part["width"], kind, tip))
    copies = "".join(f"<use href='#replica' x='{y}' y='{x}' opacity='.55'/>" for x, y in report["replicas"][1:])
    note = (
        f"The fabric of {height:,} x {width:,} cores, on its side. Point at a kernel for its name; replicas are paler."
    )
    return (
        f"{_legend(sorted(kinds), note)}<svg class=wafer viewBox='0 0 {width} {height}' role=img aria-label='Floor plan'>"
        f"<g id=replica>{''.join(boxes)}</g>{copies}</svg>"
    )


def _timeline(report: ReportFields) -> str:
    turns, available = report["schedule"], report["memory"]["available_bytes"]
    total = turns[-1]["start"] + turns[-1]["seconds"] or 1
    tallest = max(turn["wafer_bytes"] for turn in turns) or 1
    top = available if available / 4 < tallest < available else tallest
    boxes = []
    for turn in turns:
        height = 200 * turn["wafer_bytes"] / top
        tip = (
            f"{turn['layer']}, {turn['pass']}: {turn['parameters']:,} weights in, {in_units(turn['wafer_bytes'])} held"
        )
        boxes.append(
            _box(
                70 + 920 * turn["start"] / total, 215 - height, 920 * turn["seconds"] / total, height, turn["pass"], tip
            )
        )
    axes = f"<text x=64 y=20 text-anchor=end>{in_units(top)}</text><text x=64 y=215 text-anchor=end>0</text>"
    axes += (
        f"<text x=70 y=235>0</text><text x=990 y=235 text-anchor=end>{rounded(total * 1000, 3)} ms, estimated</text>"
    )
    if available <= top:
        y = 215 - 200 * available / top
        axes += f"<path d='M70 {y:.1f}H990'/><text x=990 y={y - 4:.1f} text-anchor=end>the wafer's memory</text>"
    note = "One micro-batch. Each bar is a layer's turn: its width is time, and its height the memory in use."
    return (
        f"{_legend([turn['pass'] for turn in turns], note)}"
        f"<svg viewBox='0 0 1000 240' role=img aria-label='Streaming timeline'>{''.join(boxes)}{axes}</svg>"
    )


def _folded(entries: list[dict[str, Any]], equal_in: list[str]) -> list[tuple[str, dict[str, Any]]]:
    """One entry for those of a stack that have the same figures, with a name that says how many it stands for."""
    groups: dict[tuple[object, ...], list[dict[str, Any]]] = {}
    for entry in entries:
        groups.setdefault((layer_group(entry["name"]), *(entry[key] for key in equal_in)), []).append(entry)
    return [
        (f"{name} (each of {len(group)})" if group[1:] else group[0]["name"], group[0])
        for (name, *_), group in groups.items()
    ]


def _memory(report: ReportFields) -> str:
    layers = _folded(report["layers"], list(_MEMORY))
    largest = max(sum(layer[key] for key in _MEMORY) for _, layer in layers) or 1
    rows = []
    for name, layer in layers:
        bar = "".join(
            f"<i style='width:{100 * layer[key] / largest:.1f}%;background:{_COLOURS[part]}'></i>"
            for key, part in _MEMORY.items()
        )
        rows.append([escape(name), *(in_units(layer[key]) for key in _MEMORY), f"<div class=bar>{bar}</div>"])
    note = "Activations are those that the backward pass needs, for one sample, here and in the next table."
    if report["execution_strategy"] != "pipeline":
        note += " The rest is in the weight store."
    return _legend(list(_MEMORY.values()), note) + table(["layer", *_MEMORY.values(), ""], rows)


def _kernels(report: ReportFields) -> str:
    placed = bool(report["replicas"])
    heads = ["kernel", "kind", "ops", "FLOPs a sample", "parameters", *_MEMORY.values()] + ["cores", "busy"] * placed
    rows = [
        [
            f"<span title='{escape(short_path(kernel['file']))}:{kernel['line']}'>{escape(name)}</span>",
            kernel["kind"],
            str(kernel["ops"]),
            in_units(kernel["flops"], ""),
            f"{kernel['parameters']:,}",
            *(in_units(kernel[key]) for key in _MEMORY),
            *([f"{kernel['cores']:,}", f"{kernel['load']:.0%}"] if placed else []),
        ]
        for name, kernel in _folded(report["kernels"], ["kind", "ops", "flops", "parameters", *_MEMORY])
    ]
    note = "<p class=quiet>Cores and load are those of the first kernel of a row.</p>" if placed else ""
    return note + table(heads, rows)


def _ops(report: ReportFields) -> str:
    """The least certain first."""
    order = ("refused", "assumed", "documented", "confirmed")
    rows = [
        [
            escape(op["op"]),
            op["evidence"],
            escape(", ".join(f"{Path(place['file']).name}:{place['line']}" for place in op["places"])),
            escape(op["source"]),
        ]
        for op in sorted(report["op_evidence"], key=lambda op: order.index(op["evidence"]))
    ]
    return table(["op", "evidence", "lines", "source"], rows, "prose") if rows else ""


def _system(system: dict[str, Any]) -> str:
    def shown(value: float) -> str:
        return str(value).lower() if isinstance(value, bool) else f"{value:,.15g}"

    return table(
        ["figure", "value", ""],
        [[name, shown(system[name]), "assumed" * (name in system["assumed"])] for name in FIGURES],
    )
