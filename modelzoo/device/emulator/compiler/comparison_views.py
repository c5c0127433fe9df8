"""A job's rows as a table for the terminal, and as a page with a chart."""

import itertools
import math
import textwrap
from collections.abc import Callable
from html import escape
from typing import NamedTuple

from modelzoo import html_page
from modelzoo.device.emulator.compiler import page_parts, report_text
from modelzoo.device.emulator.compiler.comparison import Row
from modelzoo.device.emulator.compiler.units import in_hours, rounded

_PALETTE = ("#3b6fb6", "#e08a2e", "#2a9d8f", "#8e63b5", "#c9506a")


class Comparison(NamedTuple):
    """All that is shown of a plan."""

    title: str
    facts: dict[str, str]
    rows: list[Row]
    advice: str  # the params for the best row
    report: report_text.ReportFields  # of validating the model


def _compact(number: float) -> str:
    """As in `1.2M`."""
    number = float(f"{number:.2g}")
    for size, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if number >= size:
            return rounded(number / size) + suffix
    return rounded(number)


def _rate_figure(rows: list[Row]) -> str:
    return "tokens_per_sec" if any(row.tokens_per_sec for row in rows) else "samples_per_sec"


def _remarks(rows: list[Row]) -> dict[str, int]:
    """Each different remark, with its number."""
    return {remark: number for number, remark in enumerate(dict.fromkeys(row.remark for row in rows), 1)}


def _cells(rows: list[Row]) -> tuple[list[str], list[list[str]]]:
    rate, remarks = _rate_figure(rows), _remarks(rows)

    def ranged(row: Row, figure: str, shown: Callable[[float], str]) -> str:
        spread = row.spread(figure)
        return "{} ({} to {})".format(*map(shown, spread)) if spread else "-"

    def if_sparse(*cells: str) -> tuple[str, ...]:
        return cells if any(row.sparsity for row in rows) else ()

    heads = [
        "system",
        "batch",
        *if_sparse("sparsity", "its gain"),
        "fits",
        "micro-batch",
        rate.replace("_per_sec", "/s"),
        "hours",
        "system-hours",
        "note",
        "",
    ]
    return heads, [
        [
            f"{row.system} x {row.num_csx}",
            f"{row.batch_size:,}",
            *if_sparse(f"{row.sparsity:.3g}", f"1 to {row.sparse_gain_high:.2f}" if row.sparsity and row.fits else "-"),
            "yes" if row.fits else "no",
            f"{row.micro_batch_size:,}" if row.micro_batch_size else "-",
            ranged(row, rate, _compact),
            ranged(row, "hours", in_hours),
            ranged(row, "system_hours", in_hours),
            str(remarks[row.remark]),
            "best" if row.best else "cheapest" if row.cheapest else "",
        ]
        for row in rows
    ]


def text(comparison: Comparison) -> str:
    heads, cells = _cells(comparison.rows)
    widths = [max(map(len, column)) for column in zip(heads, *cells, strict=True)]

    def line(row: list[str]) -> str:
        first, *middle, mark = row
        figures = (cell.rjust(width) for cell, width in zip(middle, widths[1:], strict=False))
        return "  ".join(["", first.ljust(widths[0]), *figures, mark]).rstrip()

    remarks = [
        textwrap.fill(f"  {number}. {remark}", report_text.WIDTH, subsequent_indent=" " * 5)
        for remark, number in _remarks(comparison.rows).items()
    ]
    parts = [
        report_text.findings(comparison.report, "warning"),
        "\n".join([comparison.title, *report_text.labelled(comparison.facts)]),
        "\n".join(map(line, [heads, *cells])),
        "\n".join(remarks),
        comparison.advice,
    ]
    return "\n\n".join(filter(None, parts))


def page(comparison: Comparison) -> str:
    heads, cells = _cells(comparison.rows)
    marked = [
        [f"<b>{escape(cell)}</b>" if row.best else escape(cell) for cell in line]
        for row, line in zip(comparison.rows, cells, strict=True)
    ]
    remarks = "".join(f"<li>{escape(remark)}" for remark in _remarks(comparison.rows))
    sections = {
        "Estimates": _chart(comparison.rows),
        "Every row": html_page.table(heads, marked, "whole") + f"<ol class=quiet>{remarks}</ol>",
        "The best row": f"<pre>{escape(comparison.advice)}</pre>" if comparison.advice else "",
        "Findings": page_parts.findings(comparison.report),
    }
    return html_page.document(comparison.title, any(row.fits for row in comparison.rows), comparison.facts, sections)


def _chart(rows: list[Row]) -> str:
    """A dot for each row's estimate, on a line for its range. The axis is logarithmic, since ranges are factors."""
    has_hours = any(row.hours for row in rows)
    figure, shown = ("hours", in_hours) if has_hours else (_rate_figure(rows), _compact)
    spreads = [row.spread(figure) for row in rows]
    ends = [end for spread in spreads if spread for end in spread]
    if not ends:
        return ""
    least, most = min(ends) / 1.1, max(ends) * 1.1
    left, right, line_height = 300, 900, 22
    bottom = line_height * len(rows) + 8
    colours = dict(zip(dict.fromkeys(row.system for row in rows), itertools.cycle(_PALETTE), strict=False))

    def x(value: float) -> str:
        return f"{left + (right - left) * math.log(value / least) / math.log(most / least):.1f}"

    marks = []
    for tick in _ticks(least, most):
        marks.append(f"<line x1={x(tick)} x2={x(tick)} y1=0 y2={bottom} />")
        marks.append(f"<text x={x(tick)} y={bottom + 16} text-anchor=middle>{shown(tick)}</text>")
    for number, (row, spread) in enumerate(zip(rows, spreads, strict=True)):
        y = line_height * number + 14
        label = f"{row.system} x {row.num_csx}, batch {row.batch_size:,}"
        label += f", {row.sparsity:.0%} sparse" if row.sparsity else ""
        weight = "font-weight=700" if row.best else ""
        marks.append(f"<text x={left - 10} y={y + 4} text-anchor=end {weight}>{escape(label)}</text>")
        if spread is None:
            marks.append(f"<text x={left} y={y + 4}>does not fit</text>")
            continue
        middle, low, high = spread
        marks.append(f"<line class=range x1={x(low)} x2={x(high)} y1={y} y2={y} />")
        marks.append(f"<circle cx={x(middle)} cy={y} r={7 if row.best else 5} fill='{colours[row.system]}' />")
        marks.append(f"<text x={right + 10} y={y + 4} {weight}>{shown(middle)}{', best' * row.best}</text>")

    name = figure.replace("_per_sec", " a second")
    legend = page_parts.legend(colours, f"Estimated {name}, each with its range, on a logarithmic axis.")
    return (
        f"{legend}<svg viewBox='0 0 1000 {bottom + 24}' role=img aria-label='Estimated {name}'>{''.join(marks)}</svg>"
    )


def _ticks(least: float, most: float) -> list[float]:
    powers = range(math.floor(math.log10(least)), math.ceil(math.log10(most)) + 1)
    steps = (1, 2, 5) if len(powers) < 6 else (1,)
    return [tick for power in powers for step in steps if least <= (tick := step * 10.0**power) <= most]
