"""`--profile`: trace a few steps, and say where their time goes."""

import os
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from modelzoo.console import log

WARM_UP, TRACED, TOP_OPS = 2, 5, 12
_NOTHING = nullcontext()


class Profile:
    """Traces the steps after the first two, if it is `wanted`. Otherwise its phases cost nothing."""

    def __init__(self, model_dir: Path, wanted: bool) -> None:
        self.path, self.wanted = model_dir / "trace.json", wanted
        self._steps = 0
        self._profiler: Any = None

    def phase(self, name: str) -> AbstractContextManager[Any]:
        return torch.profiler.record_function(name) if self._profiler else _NOTHING

    def step(self) -> None:
        self._steps += 1
        if self.wanted and self._steps == WARM_UP:
            quiet = {"KINETO_LOG_LEVEL": os.environ.get("KINETO_LOG_LEVEL", "6")}  # or it prints its every move
            with mock.patch.dict(os.environ, quiet):
                self._profiler = torch.profiler.profile(acc_events=True)
                self._profiler.start()
        elif self._profiler and self._steps == WARM_UP + TRACED:
            self.close()

    def close(self) -> None:
        profiler, self._profiler = self._profiler, None
        if profiler:
            profiler.stop()
        if self.wanted and self._steps <= WARM_UP:
            log.warning("Nothing was profiled: that takes more than %d steps.", WARM_UP)
        elif profiler:
            profiler.export_chrome_trace(str(self.path))
            log.info(
                "%s\nThe trace is in %s; ui.perfetto.dev opens it.", summary(profiler, self._steps - WARM_UP), self.path
            )


def summary(profiler: Any, steps: int) -> str:
    events = profiler.key_averages()
    phases = dict.fromkeys(("data", "forward and backward", "optimizer", "backward"), 0.0)
    for event in events:
        if event.key.startswith("autograd::engine::evaluate_function"):
            phases["backward"] += event.cpu_time_total
        elif event.key in phases:
            phases[event.key] += event.cpu_time_total
    data, both, optimizer, backward = phases.values()
    whole = data + both + optimizer

    def row(name: str, microseconds: float, total: float) -> str:
        return f"  {name:<52}{microseconds / steps / 1000:>10.2f} ms {microseconds / total:>5.0%}"

    # A GPU works while the host goes on, so the two clocks are shown apart.
    on_gpu = any(event.self_device_time_total for event in events)

    def own_time(event: Any) -> float:
        return event.self_device_time_total if on_gpu else event.self_cpu_time_total

    ops = sorted(
        (event for event in events if event.key.startswith(("aten::", "mkldnn::", "modelzoo::"))),
        key=own_time,
        reverse=True,
    )
    times = {"data": data, "forward": both - backward, "backward": backward, "optimizer": optimizer}
    all_ops = sum(map(own_time, ops)) if on_gpu else whole
    return "\n".join(
        [
            f"{'Host time' if on_gpu else 'Time'} per step, over {steps} steps:",
            *(row(name, time, whole) for name, time in times.items()),
            "Top ops, by their time on the GPU:" if on_gpu else "Top ops:",
            *(row(event.key, own_time(event), all_ops or 1) for event in ops[:TOP_OPS]),
        ]
    )
