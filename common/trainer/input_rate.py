"""Mode `analyze_input`: how fast a PyTorch loader is."""

import copy
import time
import warnings
from contextlib import closing
from typing import Any

from torch.utils.data import DataLoader

from modelzoo.common import input_analysis
from modelzoo.common.trainer.compiling import compile_only
from modelzoo.common.trainer.results import Results
from modelzoo.common.trainer.run import Run
from modelzoo.common.trainer.stream import BatchStream


def analyze_input(run: Run) -> Results:
    """Compile for the device's estimated rate, then time the training loader against it."""
    assert run.inputs.training is not None
    request = input_analysis.requested.get() or input_analysis.Request()
    loader = run.inputs.training.loader
    current_workers = getattr(loader, "num_workers", 0)
    results = compile_only(run)

    def measure(workers: int) -> float | None:
        if type(loader) is not DataLoader and workers != current_workers:
            return None
        with (
            warnings.catch_warnings(action="ignore"),
            closing(BatchStream(_with_workers(loader, workers), 0, run.device.ranks)) as stream,
        ):
            for _ in range(workers or 1):
                stream.next()
            began, seen = time.perf_counter(), 0
            while (spent := time.perf_counter() - began) < request.seconds:
                seen += stream.next().rows
        return seen / spent

    input_analysis.analyze(request, results.report or {}, measure, current_workers, run.spec.model_dir, as_tasks=False)
    return results


def _with_workers(loader: Any, workers: int) -> Any:
    if type(loader) is not DataLoader:
        return loader
    changed = copy.copy(loader)
    vars(changed).update(
        num_workers=workers, prefetch_factor=2 if workers else None, persistent_workers=bool(workers), timeout=0
    )
    if not workers:
        changed.multiprocessing_context = None
    return changed
