"""The result of compiling."""

import linecache
from dataclasses import asdict, dataclass
from typing import Any

from modelzoo import __version__
from modelzoo.device.emulator.compiler import report_text
from modelzoo.device.emulator.compiler.estimate import UNKNOWN_LENGTH, RunLength, hours
from modelzoo.device.emulator.compiler.plan import Plan
from modelzoo.device.emulator.compiler.target import Target
from modelzoo.device.emulator.compiler.used_ops import UsedOp
from modelzoo.device.emulator.findings import Finding
from modelzoo.errors import RunError, count


@dataclass(frozen=True)
class Report:
    """Whether a run's programs compile, and their plans. The figures are the first program's, the findings of all."""

    model: str
    target: Target
    training: bool
    parameters: int
    ops: int
    batch_size: int
    findings: tuple[Finding, ...]  # errors first
    plans: tuple[Plan, ...]  # one for each program; none if they were only validated, or are not static
    used_ops: tuple[UsedOp, ...] = ()
    cached: bool = False  # whether every plan came from the cache
    length: RunLength = UNKNOWN_LENGTH  # of the job, which only its params know

    @property
    def errors(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.findings if finding.severity == "error")

    @property
    def ok(self) -> bool:
        return not self.errors

    def raise_errors(self) -> None:
        """Raise `RunError` with each error's line and fix, if there is any."""
        if self.errors:
            details = report_text.findings(self.to_dict(), "error")
            raise RunError(f"{self.model} does not compile: {count(len(self.errors), 'error')}.\n\n{details}")

    def to_dict(self) -> dict[str, Any]:
        """The contents of `report.json`, with each finding's line of source code."""
        target = self.target
        fields = {
            "ok": self.ok,
            "version": __version__,
            "model": self.model,
            "stage": "compile" if self.plans else "validate",
            "mode": "train" if self.training else "eval",
            "parameters": self.parameters,
            "ops": self.ops,
            "batch_size": self.batch_size,
            "precision": target.mixed_dtype or "float32",
            "execution_strategy": target.strategy,
            "num_csx": target.num_csx,
            "system": asdict(target.system) | {"assumed": list(target.system.assumed)},
            "findings": [_finding_fields(finding) for finding in self.findings],
            "op_evidence": [op.to_dict() for op in self.used_ops],
        }
        if self.plans:
            plan = self.plans[0]
            fields |= {key: value for key, value in vars(plan).items() if key != "findings"}
            fields["estimate"] = None
            if self.ok and (rates := plan.estimate):
                fields["estimate"] = rates | hours(rates, self.batch_size, self.length, self.parameters, target.system)
            fields["replicas"] = [list(corner) for corner in plan.replicas]
            fields["cached"] = self.cached
        return fields


def _finding_fields(finding: Finding) -> dict[str, Any]:
    fields = {name: value for name, value in vars(finding).items() if name != "clues"}
    return fields | {
        "source": _source_line(finding.file, finding.line),
        "library_source": _source_line(finding.library_file, finding.library_line),
    }


def _source_line(file: str, line: int) -> str:
    linecache.checkcache(file)
    return linecache.getline(file, line).strip() if file else ""
