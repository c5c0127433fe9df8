"""How fast a PyTorch loader is, for `modelzoo analyze-input`."""

import copy
import time
import warnings
from contextlib import closing
from typing import Any, NoReturn

from torch.utils.data import DataLoader

from modelzoo.common import input_analysis
from modelzoo.common.trainer.compiling import compile_run
from modelzoo.common.trainer.settings import Code, Settings
from modelzoo.common.trainer.stream import BatchStream
from modelzoo.device import Device


def analyze_input(code: Code, settings: Settings, device: Device, request: input_analysis.Request) -> NoReturn:
    assert code.train_data_fn is not None
    settings.complete(code)
    loader = code.train_data_fn(settings.params.for_section("train_input"))
    report = compile_run(code, settings, device).report or {}

    def measure(workers: int) -> float | None:
        if type(loader) is not DataLoader and workers != getattr(loader, "num_workers", 0):
            return None
        with (
            warnings.catch_warnings(action="ignore"),
            closing(BatchStream(_with_workers(loader, workers), 0, device.ranks)) as stream,
        ):
            for _ in range(workers or 1):
                stream.next()
            began, seen = time.perf_counter(), 0
            while (spent := time.perf_counter() - began) < request.seconds:
                seen += stream.next().rows
        return seen / spent

    input_analysis.analyze(
        request, report, measure, getattr(loader, "num_workers", 0), settings.model_dir, as_tasks=False
    )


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
