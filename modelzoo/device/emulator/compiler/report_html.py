"""The compile report as one page, with no script and no outside file."""

from html import escape
from pathlib import Path
from typing import Any

from modelzoo.device.emulator.compiler.report_text import ReportFields, facts, short_path, verdict
from modelzoo.device.emulator.compiler.systems import FIGURES
from modelzoo.device.emulator.compiler.units import in_units

_COLOURS = {
    "matmul": "#3b6fb6", "attention": "#e08a2e", "convolution": "#2a9d8f", "embedding": "#8e63b5", "norm": "#6aa84f",
    "loss": "#c9506a", "other": "#9aa3ad", "forward": "#3b6fb6", "backward": "#e08a2e", "weights and gradients": "#3b6fb6",
    "optimizer state": "#8e63b5", "saved activations": "#e08a2e",
}  # fmt: skip
_MEMORY = {
    "weight_bytes": "weights and gradients",
    "optimizer_bytes": "optimizer state",
    "activation_bytes": "saved activations",
}


def page(report: ReportFields) -> str:
    summary = "".join(f"<dt>{escape(name)}</dt><dd>{escape(value)}</dd>" for name, value in facts(report).items())
    sections = {"Findings": "".join(map(_finding, report["findings"])) or "<p class=quiet>None.</p>"}
    if report.get("replicas"):
        sections["Floor plan"] = _floor_plan(report)
    if report.get("schedule"):
        sections["Streaming timeline"] = _timeline(report)
    if report.get("kernels"):
        sections |= {
            "Memory by layer": _memory(report),
            "Kernels": _kernels(report),
            "System": _system(report["system"]),
        }
    body = "".join(f"<section><h2>{title}</h2>{content}</section>" for title, content in sections.items())
    style, title = Path(__file__).with_name("report.css").read_text(), escape(verdict(report))
    return (
        "<!doctype html><html lang=en><meta charset=utf-8><meta name=viewport content='width=device-width'>"
        f"<title>{title}</title><style>{style}</style>"
        f"<h1 class={'ok' if report['ok'] else 'error'}>{title}</h1><dl>{summary}</dl>{body}</html>\n"
    )


def _finding(finding: dict[str, Any]) -> str:
    place = f"{short_path(finding['file'])}:{finding['line']}" if finding["file"] else ""
    place += f", in {finding['module']}" if finding["module"] else ""
    source = f"<pre>{escape(finding['source'])}</pre>" if finding["source"] else ""
    return (
        f"<div class='finding {finding['severity']}'><b>{finding['severity']}[{finding['code']}]</b> "
        f"{escape(finding['message'])}<div class=quiet>{escape(place)}</div>{source}Fix: {escape(finding['fix'])}</div>"
    )


def _legend(names: list[str], note: str) -> str:
    keys = "".join(f"<span><i style='background:{_COLOURS[name]}'></i>{name}</span>" for name in dict.fromkeys(names))
    return f"<p class=legend>{keys}</p><p class=quiet>{note}</p>"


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
    axes += f"<text x=70 y=235>0</text><text x=990 y=235 text-anchor=end>{total * 1000:.3g} ms, estimated</text>"
    if available <= top:
        y = 215 - 200 * available / top
        axes += f"<path d='M70 {y:.1f}H990'/><text x=990 y={y - 4:.1f} text-anchor=end>the wafer's memory</text>"
    note = "One micro-batch. Each bar is a layer's turn: its width is time, and its height the memory in use."
    return (
        f"{_legend([turn['pass'] for turn in turns], note)}"
        f"<svg viewBox='0 0 1000 240' role=img aria-label='Streaming timeline'>{''.join(boxes)}{axes}</svg>"
    )


def _table(heads: list[str], rows: list[list[str]]) -> str:
    """Cells are HTML already."""
    lines = ("<tr>" + "".join(f"<td>{cell}" for cell in row) for row in rows)
    return f"<div class=scroll><table><thead><tr>{''.join(f'<th>{head}' for head in heads)}<tbody>{''.join(lines)}</table></div>"


def _memory(report: ReportFields) -> str:
    streams = report["execution_strategy"] != "pipeline"
    rows = report["micro_batch_size"] or -(-report["batch_size"] // report["num_csx"]) if streams else 1
    sizes = [
        {key: layer[key] * (rows if key == "activation_bytes" else 1) for key in _MEMORY} for layer in report["layers"]
    ]
    largest = max(sum(size.values()) for size in sizes) or 1
    table = []
    for layer, size in zip(report["layers"], sizes, strict=True):
        parts = (
            f"<i style='width:{100 * size[key] / largest:.1f}%;background:{_COLOURS[name]}'></i>"
            for key, name in _MEMORY.items()
        )
        table.append([escape(layer["name"]), *map(in_units, size.values()), f"<div class=bar>{''.join(parts)}</div>"])
    note = (
        "Activations are for a micro-batch; the rest is in the weight store."
        if streams
        else "Activations are for a sample."
    )
    return _legend(list(_MEMORY.values()), note) + _table(["layer", *_MEMORY.values(), ""], table)


def _kernels(report: ReportFields) -> str:
    placed = bool(report["replicas"])
    heads = ["kernel", "kind", "ops", "FLOPs a sample", "parameters", *_MEMORY.values()] + ["cores", "busy"] * placed
    rows = [
        [
            f"<span title='{escape(short_path(kernel['file']))}:{kernel['line']}'>{escape(kernel['name'])}</span>",
            kernel["kind"],
            str(kernel["ops"]),
            in_units(kernel["flops"], ""),
            f"{kernel['parameters']:,}",
            *(in_units(kernel[key]) for key in _MEMORY),
            *([f"{kernel['cores']:,}", f"{kernel['load']:.0%}"] if placed else []),
        ]
        for kernel in report["kernels"]
    ]
    return _table(heads, rows)


def _system(system: dict[str, Any]) -> str:
    def shown(value: float) -> str:
        return str(value).lower() if isinstance(value, bool) else f"{value:,.15g}"

    return _table(
        ["figure", "value", ""],
        [[name, shown(system[name]), "assumed" * (name in system["assumed"])] for name in FIGURES],
    )
