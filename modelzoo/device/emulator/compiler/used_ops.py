"""The ops that a run's programs use, each with its evidence and its lines."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from modelzoo.device.emulator.evidence import ASSUMED, Evidence, evidence_of
from modelzoo.device.emulator.ops import kind_of
from modelzoo.device.emulator.program import Program


class UsedOp(NamedTuple):
    """One op. It is listed twice if only one of its forms is refused."""

    op: str
    evidence: Evidence
    places: tuple[tuple[str, int], ...]  # the user's files and lines, in the order in which the step reaches them

    def to_dict(self) -> dict[str, Any]:
        file, line = self.places[0] if self.places else ("", 0)
        return {
            "op": self.op,
            "evidence": self.evidence.level,
            "source": self.evidence.source,
            "file": file,
            "line": line,
            "places": [{"file": file, "line": line} for file, line in self.places],
        }


def used_ops(programs: Sequence[Program]) -> tuple[UsedOp, ...]:
    """By name. Left out are ops without a kernel, which are errors, and those by which autograd and the harness keep sums."""
    places: dict[tuple[str, Evidence], dict[tuple[str, int], None]] = {}
    for program in programs:
        for graph in program.graphs:
            for node in filter(kind_of, graph.nodes):
                if program.is_pytorch and not node.source.file:
                    continue
                evidence = evidence_of(graph, node) if program.is_pytorch else ASSUMED
                lines = places.setdefault((node.name.removesuffix("_"), evidence), {})
                if node.source.file:
                    lines[node.source.users_line] = None
    return tuple(UsedOp(op, evidence, tuple(lines)) for (op, evidence), lines in sorted(places.items()))
