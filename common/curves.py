"""A run's logged numbers as curves, and curves as a chart in SVG that needs no script and no style sheet."""

import itertools
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any, NamedTuple

OTHER_WEIGHTS = "other_weights"  # the key that names whose a record is, where it is not of the folder's own run
MOST_POINTS = 400  # of a line. Longer curves are averaged over equal stretches.
COLOURS = ("#3b6fb6", "#e08a2e", "#2a9d8f", "#c9506a", "#8e63b5", "#8c6d31", "#17a2c4", "#7f8a1e", "#d06bb5", "#7a8590")
_DASHES = ("none", "7 3", "2 3")
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 340, 230, 52, 326, 10, 192

Record = Mapping[str, Any]
Points = list[tuple[float, float]]


class Line(NamedTuple):
    """`style` is the run's number, which chooses its colour and its dashes."""

    label: str
    style: int
    points: Points


def own_records(records: Iterable[Record], mode: str) -> list[Record]:
    """The first of each step. Later evaluations of the same step were asked for by `--mode eval`, maybe on other data."""
    first: dict[int, Record] = {}
    for record in records:
        if record["mode"] == mode and OTHER_WEIGHTS not in record:
            first.setdefault(record["step"], record)
    return [first[step] for step in sorted(first)]


def curve(records: Iterable[Record], name: str) -> Points:
    """By step, without the values that were not finite."""
    return [(record["step"], record[name]) for record in records if isinstance(record.get(name), int | float)]


def chart(lines: Sequence[Line], x_name: str, y_name: str) -> str:
    """Empty if no line has a point."""
    lines = [line._replace(points=_thinned(line.points)) for line in lines if line.points]
    if not lines:
        return ""
    xs, ys = zip(*itertools.chain(*(line.points for line in lines)), strict=True)
    across = _Axis(min(0, *xs), max(xs), _LEFT, _RIGHT)
    # A run that has blown up would flatten the others.
    upward = _Axis(min(ys), max(ys), _BOTTOM, _TOP, is_logarithmic=min(ys) > 0 and max(ys) > 100 * min(ys))

    marks = []
    for tick in upward.ticks():
        y = upward.place(tick)
        marks.append(f"<path d='M{_LEFT} {y}H{_RIGHT}' style='stroke:#8884;stroke-dasharray:none'/>")
        marks.append(_text(_LEFT - 5, y + 4, "end", _short(tick)))
    marks += [_text(across.place(tick), _BOTTOM + 16, "middle", _short(tick)) for tick in across.ticks()]
    marks.append(_text((_LEFT + _RIGHT) / 2, _HEIGHT - 5, "middle", x_name))
    for line in lines:
        places = [(across.place(x), upward.place(y)) for x, y in line.points]
        dots = "".join(f"<circle cx='{x}' cy='{y}' r='2.2'/>" for x, y in places if len(places) <= 30)
        marks.append(
            f"<g fill='{COLOURS[line.style % len(COLOURS)]}'><title>{escape(line.label)}</title>{dots}"
            f"<polyline points='{' '.join(f'{x},{y}' for x, y in places)}' {_stroke(line.style)}/></g>"
        )
    return (
        f"<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {_WIDTH} {_HEIGHT}' style='width:{_WIDTH}px;max-width:100%' "
        f"role='img' aria-label='{escape(f'{y_name} by {x_name}')}'>{''.join(marks)}</svg>"
    )


def key(label: str, style: int) -> str:
    """An entry of a legend."""
    sample = f"<svg viewBox='0 0 26 10' style='width:26px'><polyline points='0,5 24,5' {_stroke(style)}/></svg>"
    return f"<span style='margin-right:16px'>{sample} {escape(label)}</span>"


def _stroke(style: int) -> str:
    turn, colour = divmod(style, len(COLOURS))
    return (
        f"fill='none' stroke='{COLOURS[colour]}' stroke-width='1.6' stroke-dasharray='{_DASHES[turn % len(_DASHES)]}'"
    )


def _text(x: float, y: float, anchor: str, text: str) -> str:
    return (
        f"<text x='{x}' y='{y}' text-anchor='{anchor}' fill='currentColor' style='font-size:11px'>{escape(text)}</text>"
    )


def _short(number: float) -> str:
    for size, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if size <= abs(number) < 1e12:
            return f"{number / size:.4g}{suffix}"
    return f"{number:.5g}"


def _thinned(points: Points) -> Points:
    size = math.ceil(len(points) / MOST_POINTS)
    stretches = (zip(*points[start : start + size], strict=True) for start in range(0, len(points), size))
    return [(statistics.fmean(xs), statistics.fmean(ys)) for xs, ys in stretches]


class _Axis:
    """From values to places in the picture."""

    def __init__(self, least: float, most: float, start: int, end: int, is_logarithmic: bool = False) -> None:
        self._scaled = math.log10 if is_logarithmic else float
        self._least, self._most = self._scaled(least), self._scaled(most)
        if math.isclose(self._least, self._most):  # a flat line goes in the middle
            margin = abs(self._most) / 10 or 1
            self._least, self._most = self._least - margin, self._most + margin
        self._start, self._end, self._is_logarithmic = start, end, is_logarithmic

    def place(self, value: float) -> float:
        share = (self._scaled(value) - self._least) / (self._most - self._least)
        return round(self._start + share * (self._end - self._start), 1)

    def ticks(self) -> list[float]:
        """Up to six round values."""
        least_gap = (self._most - self._least) / 5
        power = 10.0 ** math.floor(math.log10(least_gap))
        gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least_gap)
        gap = max(gap, 1) if self._is_logarithmic else gap
        ticks = [gap * number for number in range(math.ceil(self._least / gap), math.floor(self._most / gap) + 1)]
        return [10.0**tick for tick in ticks] if self._is_logarithmic else ticks
