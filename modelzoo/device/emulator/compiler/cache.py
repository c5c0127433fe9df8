"""Keeping plans on disk, since placing a large pipeline takes seconds."""

import hashlib
import json
from contextlib import suppress
from functools import cache
from pathlib import Path

from modelzoo import __version__
from modelzoo.device.emulator.compiler.plan import Plan
from modelzoo.device.emulator.compiler.target import Target
from modelzoo.device.emulator.findings import Finding
from modelzoo.device.emulator.program import Program
from modelzoo.files import cache_dir, write_text


class PlanCache:
    """Plans in a folder, by default the user's cache. The key includes the graph, so changed code is a new key."""

    def __init__(self, folder: str | Path | None = None) -> None:
        self.folder = Path(folder).expanduser() if folder else cache_dir() / "compile"

    def get(self, program: Program, target: Target) -> Plan | None:
        """None if there is no entry, or a damaged one."""
        with suppress(OSError, ValueError):
            checksum, text = self._path(program, target).read_text().split("\n", 1)
            if checksum == _sha256(text):
                fields = json.loads(text)
                return Plan(**fields | {"findings": [Finding(**finding) for finding in fields["findings"]]})
        return None

    def put(self, program: Program, target: Target, plan: Plan) -> None:
        text = json.dumps(vars(plan) | {"findings": [vars(finding) for finding in plan.findings]})
        with suppress(OSError):  # a cache that cannot be written costs only time
            self.folder.mkdir(parents=True, exist_ok=True)
            write_text(self._path(program, target), f"{_sha256(text)}\n{text}")

    def _path(self, program: Program, target: Target) -> Path:
        batch = program.batch.size, sorted(program.batch.storages), program.micro_batch_size
        key = _sha256(f"{program.graph.digest()}{batch}{sorted(program.zeros.items())}{target}{_planner_version()}")
        return self.folder / f"{key[:32]}.json"


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


@cache
def _planner_version() -> str:
    """The release, and for a checkout between releases the planner's own source."""
    here = Path(__file__).parent
    return __version__ + "".join(path.read_text() for path in [*sorted(here.glob("*.py")), here.parent / "ops.py"])
