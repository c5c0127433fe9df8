"""What the suite measures, how it is shown, and what counts as a regression."""

import json
import math
import statistics
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

LEAST_CHANGE = 0.10  # of a ratio; two runs on one machine differ by nearly this much
STANDARD_ERRORS = 3
NOISE_OF_ONE_TIMING = 0.05  # assumed
CURVE_TOLERANCE = {"loss": 0.005, "grad_norm": 0.03}


@dataclass
class Measure:
    """Only ratios (the unit `x`) and curves are compared between runs: absolute figures belong to the machine."""

    name: str
    value: Any  # a number, or for a curve a list
    unit: str
    better: Literal["higher", "lower"] | None = None
    target: float | None = None
    noise: float | None = 0.0  # the standard error, as a share of the value; None for a timing taken once

    @property
    def misses(self) -> bool:
        return self.target is not None and (
            self.value < self.target if self.better == "higher" else self.value > self.target
        )


def ratio(name: str, above: list[float], below: list[float], better: Any, target: float | None = None) -> Measure:
    """The median over rounds. Each round's two times were taken side by side, so the machine's drift cancels."""
    logs = [math.log(a / b) for a, b in zip(above, below, strict=True)]
    middle = statistics.median(logs)
    deviation = 1.483 * statistics.median(abs(one - middle) for one in logs)
    return Measure(name, math.exp(middle), "x", better, target, 1.253 * deviation / math.sqrt(len(logs)))


def regressions(now: list[Measure], baseline: list[Measure]) -> list[str]:
    before, found = {measure.name: measure for measure in baseline}, []
    pairs = [(new, before[new.name]) for new in now if new.name in before and new.unit in ("x", *CURVE_TOLERANCE)]
    for new, old in pairs:
        if new.unit in CURVE_TOLERANCE:
            worst = max(abs(a / b - 1) for a, b in zip(new.value, old.value, strict=True))
            if not worst <= CURVE_TOLERANCE[new.unit]:
                found.append(f"{new.name}: differs by up to {worst:.1%}")
        elif new.better:
            worse = old.value / new.value if new.better == "higher" else new.value / old.value
            noise = math.hypot(*(NOISE_OF_ONE_TIMING if one.noise is None else one.noise for one in (new, old)))
            if math.log(worse) > max(math.log1p(LEAST_CHANGE), STANDARD_ERRORS * noise):
                found.append(f"{new.name}: {old.value:.2f}x became {new.value:.2f}x")
    return found if pairs else ["the baseline has none of this run's ratios or curves"]


def save(path: Path, measures: list[Measure], machine: dict[str, Any]) -> None:
    rows = ",\n".join(json.dumps(asdict(measure)) for measure in measures)
    path.write_text(f'{{"machine": {json.dumps(machine)}, "measures": [\n{rows}\n]}}\n')


def load(path: Path) -> list[Measure]:
    return [Measure(**row) for row in json.loads(path.read_text())["measures"]]


def table(measures: list[Measure]) -> str:
    lines = ["| Measure | Value | Target |", "|---|---|---|"]
    for one in measures:
        if one.unit == "loss":
            lines.append(f"| {one.name} | {one.value[0]:.4f} to {one.value[-1]:.4f} | |")
        elif one.unit not in CURVE_TOLERANCE:
            value = (
                f"{one.value:,.0f}"
                if one.value >= 1000
                else f"{one.value:#.3g}"
                if one.unit == "x"
                else f"{one.value:.4g}"
            )
            noise = f" ± {one.noise:.0%}" if one.noise else ""
            bound = "" if one.target is None else f"{'≥' if one.better == 'higher' else '≤'} {one.target:g}"
            lines.append(f"| {one.name} | {value} {one.unit}{noise} | {bound}{', missed' * one.misses} |")
    return "\n".join(lines)


def chart(path: Path, measures: list[Measure]) -> None:
    from matplotlib.figure import Figure

    shown = [one for one in measures if one.unit == "x" and one.better][::-1]
    groups = [(way, own) for way in ("higher", "lower") if (own := [one for one in shown if one.better == way])]
    if not groups:
        return
    figure = Figure((9, 1.6 + 0.27 * len(shown)), layout="constrained")
    panels = figure.subplots(len(groups), squeeze=False, height_ratios=[len(own) + 1 for _, own in groups])[:, 0]
    for axes, (way, own) in zip(panels, groups, strict=True):
        colours = ["#c9506a" if one.misses else "#3b6fb6" if one.target else "#9aa3ad" for one in own]
        bars = axes.barh([one.name for one in own], [one.value - 1 for one in own], left=1, color=colours)
        axes.bar_label(bars, [f"{one.value:.2f}" for one in own], padding=3, fontsize=8)
        targets = [(one.target, row) for row, one in enumerate(own) if one.target]
        axes.plot([x for x, _ in targets], [y for _, y in targets], "k|", markersize=12)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.use_sticky_edges = False
        axes.margins(x=0.1, y=0.02)
        axes.set_title(f"Ratios where {way} is better; a stroke marks the target", fontsize=10)
    figure.savefig(path, dpi=100)
