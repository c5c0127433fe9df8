"""Timing other processes. This one stays small: a child's peak memory starts from its parent's."""

import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent.resolve()
MARK = "turn: "
MACHINE = """
import json, torch, transformers
print(json.dumps({"torch": torch.__version__, "transformers": transformers.__version__, "threads": torch.get_num_threads(),
                  "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None}))
"""


_started: list[subprocess.Popen[str]] = []


def end_contenders() -> None:
    """Also those that other threads are waiting for."""
    for process in _started:
        process.kill()


@dataclass
class Timing:
    seconds: list[float] = field(default_factory=list)  # for each round
    peak_bytes: int = 0
    ready_after: float = 0  # seconds from the start of the process to the end of its first round
    output: str = ""


def whole(*arguments: Any) -> Timing:
    """Run Python to its end. The peak is that of its largest process."""
    began = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        assert process.stdout is not None
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = status
    if status:
        raise SystemExit(f"{' '.join(map(str, arguments))} failed:\n{output[-3000:]}")
    return Timing([time.perf_counter() - began], _bytes(usage.ru_maxrss), output=output)


def describe_machine() -> dict[str, Any]:
    found = json.loads(whole("-c", MACHINE).output.splitlines()[-1])
    return found | {"platform": platform.platform(), "cores": os.cpu_count()}


def _bytes(maxrss: int) -> int:
    return maxrss * (1 if sys.platform == "darwin" else 1024)


def contest(contenders: dict[str, list[Any]], rounds: int, start_together: bool = False) -> dict[str, Timing]:
    """Each is a script that calls `Turns.step`. They take turns, and the first round of each only warms it up.

    With `start_together` they warm up at the same time, which saves waiting for one compile after another.
    """
    timings, processes = {name: Timing() for name in contenders}, {}
    with ExitStack() as stack:
        errors = stack.enter_context(tempfile.TemporaryFile("w+"))

        def turn(name: str) -> dict[str, Any]:
            lines = []
            for line in processes[name].stdout:
                if line.startswith(MARK):
                    return json.loads(line.removeprefix(MARK))
                lines.append(line)
            errors.seek(0)
            raise SystemExit(f"{name} ended before its rounds did:\n{''.join(lines[-20:])}{errors.read()[-3000:]}")

        for name, arguments in contenders.items():
            began, command = time.perf_counter(), [sys.executable, *map(str, arguments)]
            process: Any = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, text=True
            )
            processes[name] = stack.enter_context(process)
            stack.callback(process.kill)
            _started.append(process)
            if not start_together:
                turn(name)
                timings[name].ready_after = time.perf_counter() - began
        for name in contenders if start_together else ():
            turn(name)
        for number in range(rounds):
            for name in list(contenders)[:: -1 if number % 2 else 1]:
                print(file=processes[name].stdin, flush=True)
                result = turn(name)
                timings[name].seconds.append(result["seconds"])
                timings[name].peak_bytes = result["peak_bytes"]
    return timings


class Turns:
    """In a contender: after every `steps` steps, report their mean time and wait for the next turn."""

    def __init__(self, steps: int) -> None:
        self.steps, self.taken, self.began = steps, 0, time.perf_counter()

    def step(self) -> None:
        import resource

        import torch

        self.taken += 1
        if self.taken % self.steps:
            return
        peak = _bytes(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
            peak = torch.cuda.max_memory_allocated()
            if self.taken == self.steps:  # without the trials of cuDNN and of the compiler
                torch.cuda.reset_peak_memory_stats()
        print(
            MARK + json.dumps({"seconds": (time.perf_counter() - self.began) / self.steps, "peak_bytes": peak}),
            flush=True,
        )
        if not sys.stdin.readline():
            os._exit(0)
        self.began = time.perf_counter()
