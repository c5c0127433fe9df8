"""The record of a run's numerics, and the report made from it."""

import linecache
import math
from dataclasses import dataclass
from typing import Any

from modelzoo.device.emulator.compiler.report_text import short_path
from modelzoo.device.emulator.graph import Node
from modelzoo.device.numerics import FORMATS

FLUSH_COUNT_INTERVAL = 8  # counting zeros costs as much as rounding, so only some runs of the graph do it
WORRYING_FLUSH_SHARE = 0.01
_LAYERS_SHOWN = 8


@dataclass
class Tally:
    """What rounding did to the values of one layer in one pass."""

    values: int = 0
    overflowed: int = 0
    examined: int = 0  # values other than zero, in the runs that count flushes
    flushed: int = 0
    largest: float = 0
    largest_unscaled: float = 0  # a gradient without the loss scale

    def add(self, other: "Tally") -> None:
        for name, value in vars(other).items():
            setattr(self, name, (max if name.startswith("largest") else sum)((getattr(self, name), value)))

    def shares(self, mixed_dtype: str) -> dict[str, float | None]:
        return {
            "overflowed": self.overflowed / max(1, self.values),
            "flushed": self.flushed / self.examined if self.examined else None,
            "largest": self.largest,
            "headroom_bits": math.log2(FORMATS[mixed_dtype].largest / self.largest) if self.largest else None,
        }


class Ledger:
    """Counts each layer's overflows and flushes over a run, and remembers the op that made the first inf or NaN."""

    def __init__(self, mixed_dtype: str | None) -> None:
        self.mixed_dtype, self.loss_scale, self.counts_flushes = mixed_dtype, 1.0, True
        self.first_fault: dict[str, Any] | None = None
        self.open_fault: dict[str, Any] | None = None  # the first since the last run without one
        self.fault_in_step = False
        self._runs = self._faulty_runs = 0
        self._recent: dict[tuple[str, str], Tally] = {}
        self._earlier: dict[tuple[str, str], Tally] = {}

    def begin(self, loss_scale: float | None) -> None:
        if not self.fault_in_step:
            self.open_fault = None
        self.fault_in_step, self.loss_scale = False, loss_scale or self.loss_scale
        self.counts_flushes = self._runs % FLUSH_COUNT_INTERVAL == 0
        self._runs += 1

    def tally(self, layer: str, part: str) -> Tally:
        return self._recent.get((layer, part)) or self._recent.setdefault((layer, part), Tally())

    def blame(self, node: Node, part: str, what: str, size: float | None = None) -> None:
        if self.fault_in_step:
            return
        fault = {"op": node.name, "pass": part, "what": what, "size": size, **node.source._asdict()}
        self.fault_in_step, self._faulty_runs = True, self._faulty_runs + 1
        self.first_fault = self.first_fault or fault
        # A scale that is still settling overflows gradients harmlessly; a fault of another kind matters more.
        if not self.open_fault or (self.open_fault["pass"] == "backward" and size and part != "backward"):
            self.open_fault = fault

    def statistics(self) -> dict[str, float]:
        """Since the last call."""
        recent, self._recent, scalars = self._recent, {}, {}
        for (layer, part), tally in recent.items():
            self._earlier.setdefault((layer, part), Tally()).add(tally)
            for name, value in tally.shares(str(self.mixed_dtype)).items():
                if value is not None and name != "largest":
                    scalars[f"numerics_{name}/{layer}/{part}"] = value
        return scalars

    def report(self) -> dict[str, Any]:
        self.statistics()
        layers = [
            {"layer": layer, "part": part, **tally.shares(str(self.mixed_dtype))}
            for (layer, part), tally in self._earlier.items()
        ]
        return {
            "format": self.mixed_dtype or "float32",
            "loss_scale": self.loss_scale,
            "graph_runs": self._runs,
            "faulty_graph_runs": self._faulty_runs,
            "first_fault": self.first_fault,
            "open_fault": self.open_fault if self.fault_in_step else None,
            "layers": layers,
            "suggestion": self._suggestion(),
        }

    def _suggestion(self) -> str:
        if not self.mixed_dtype:
            return "Lower the learning rate, guard that op's input, or look for NaN in the data."
        ceiling = FORMATS[self.mixed_dtype].largest
        backward = {layer: tally for (layer, part), tally in self._earlier.items() if part == "backward"}
        forward = max((tally.largest for (_, part), tally in self._earlier.items() if part != "backward"), default=0)
        gradient = max((tally.largest_unscaled for tally in backward.values()), default=0)
        scale = 2.0 ** (math.floor(math.log2(ceiling / gradient)) - 1) if gradient else 1.0  # with a bit to spare
        fault = self.open_fault if self.fault_in_step else None
        if forward > ceiling:
            wider = next((name for name, form in FORMATS.items() if form.largest > forward), None)
            return (
                f"Set model.fp16_type to {wider}, which holds {forward:,.6g}." if wider else "Lower the learning rate."
            )
        if fault and not fault["size"]:
            return "Lower the learning rate, guard that op's input, or look for NaN in the data."
        if fault:
            return f"Gradients overflow: set optimizer.loss_scaling_factor to dynamic, or to {scale:.10g}."
        flushed = max((tally.flushed / max(1, tally.examined) for tally in backward.values()), default=0)
        if flushed > WORRYING_FLUSH_SHARE and scale > self.loss_scale and self.mixed_dtype != "bfloat16":
            return f"Up to {flushed:.0%} of a layer's gradients flush to zero: set optimizer.loss_scaling_factor to {scale:.10g}."
        if self.first_fault:
            return f"Gradients overflowed at times. A loss scale of {scale:.10g} would have held them all."
        return f"{self.mixed_dtype} holds this model at this loss scale."


def describe_fault(fault: dict[str, Any]) -> str:
    where = f" in {fault['module']}" if fault["module"] else ""
    text = f"{fault['op']}{where} ({fault['pass']}) {fault['what']}"
    if not fault["file"]:
        return f"{text}."
    source = linecache.getline(fault["file"], fault["line"]).strip()
    return f"{text}, at {short_path(fault['file'])}:{fault['line']}\n  {fault['line']:>5} | {source}"


def summary(report: dict[str, Any]) -> str:
    """The layers nearest to trouble, at either end of the range."""

    def danger(row: dict[str, Any]) -> tuple[float, float, float]:
        flushed = row["flushed"] or 0
        return -row["overflowed"], -flushed * (flushed > WORRYING_FLUSH_SHARE), -row["largest"]

    def percent(share: float | None) -> str:
        return f"{100 * share:.2g}%" if share and share < 0.1 else f"{share or 0:.0%}"

    rows = sorted(report["layers"], key=danger)[:_LAYERS_SHOWN]
    width = max([5, *(len(row["layer"]) for row in rows)])
    lines = [
        f"Numerics in {report['format']}, the tightest {len(rows)} of {len(report['layers'])} rows:",
        f"  {'layer':<{width}}  {'part':<8}  overflowed   flushed    headroom",
    ]
    for row in rows:
        headroom = "" if row["headroom_bits"] is None else f"{row['headroom_bits']:.1f} bits"
        shares = f"{percent(row['overflowed']):>10}{percent(row['flushed']):>10}"
        lines.append(f"  {row['layer']:<{width}}  {row['part']:<8}  {shares}{headroom:>12}")
    if report["first_fault"]:
        lines.append(f"  First inf or NaN: {describe_fault(report['first_fault'])}")
    return "\n".join([*lines, f"  {report['suggestion']}"])
