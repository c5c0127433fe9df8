"""The two ways to start a run. A command owns its process, and tunes it; a library call leaves it as it was.

Nothing heavy is imported until the flags have been parsed, so `--help` answers at once.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from modelzoo import console
from modelzoo.common import input_analysis, plan_request, script_flags, sweep
from modelzoo.common.trainer import Callback, Results
from modelzoo.common.trainer.signals import Stopped, stop_requests
from modelzoo.errors import InputError
from modelzoo.process import (
    exit_quickly,
    is_first_rank,
    is_only_rank,
    keep_freed_memory,
    spare_memory,
    without_garbage_collection,
)

if TYPE_CHECKING:
    from modelzoo.common.params.load import Source
    from modelzoo.common.trainer.run_spec import RunSpec

Code = tuple[Any, ...]  # the arguments of `ModelSpec.of`


def run_command(
    load_code: Callable[[], Code], flags: dict[str, Any], own_flags: Mapping[str, Any], callbacks: Sequence[Callback]
) -> Results:
    """Run with the flags of a command line. `own_flags` are those that the user's script has added."""
    if "params" not in flags:
        raise InputError("Say which params file to run: --params FILE.")
    if str(flags.get("logging")).upper() == "DEBUG":
        console.set_level("DEBUG")
    try:
        with stop_requests(at_once=is_only_rank()):
            results = _run_tuned(load_code, flags, own_flags, callbacks)
    except Stopped as stop:
        console.log.info("Got %s, and stopped. No training was lost.", stop)
        raise SystemExit(128 + stop.number) from None
    if results.signal:
        raise SystemExit(128 + results.signal)
    return results


def _run_tuned(
    load_code: Callable[[], Code], flags: dict[str, Any], own_flags: Mapping[str, Any], callbacks: Sequence[Callback]
) -> Results:
    source, overrides, axes = flags.pop("params"), flags.pop("set"), flags.pop("sweep", None)
    points = sweep.grid(axes, {**flags, **own_flags, **script_flags.take().given}) if axes else None
    with without_garbage_collection():
        code = load_code()

    def spec_of(more_overrides: Sequence[str] = (), last_flags: Mapping[str, Any] = {}) -> RunSpec:
        with without_garbage_collection():
            return _run_spec(code, source, [*overrides, *more_overrides], flags, own_flags, last_flags)

    if points is None:
        return _execute_tuned(spec_of(), callbacks)
    if input_analysis.requested.get() or plan_request.requested.get():
        raise InputError(
            "--sweep is for runs. Leave it out; `modelzoo plan` takes lists of its own, such as --batch_size A,B."
        )
    return sweep.sweep(points, _model_dir(source, overrides, flags), spec_of, _execute_tuned, callbacks)


def _model_dir(source: Source, overrides: Sequence[str], flags: Mapping[str, Any]) -> Path:
    from modelzoo.common.params.load import read_params

    given = read_params(source, overrides, {**flags, **script_flags.take().given})["runconfig"].get("model_dir")
    return Path(str(given or "model_dir")).expanduser()


def _execute_tuned(spec: RunSpec, callbacks: Sequence[Callback]) -> Results:
    from modelzoo.device.kernels import fast_products
    from modelzoo.device.lazy_dynamo import lazy_dynamo

    if spec.compiles_only:
        exit_quickly()
        with without_garbage_collection(), lazy_dynamo():
            return _execute(spec, callbacks)
    if spec.config.distributed_strategy == "fsdp":
        spare_memory()
    elif not spec.config.weight_store:
        keep_freed_memory()
    with fast_products():
        return _execute(spec, callbacks)


def run_in_library(
    code: Code, source: Source, overrides: Sequence[str], flags: Mapping[str, Any], callbacks: Sequence[Callback]
) -> Results:
    from modelzoo.common.trainer import randomness

    if isinstance(overrides, str):
        raise InputError(f"overrides is a list of settings. Write overrides=[{overrides!r}].")
    with console.level_kept(), randomness.kept():
        return _execute(_run_spec(code, source, overrides, flags, {}), callbacks)


def _run_spec(
    code: Code,
    source: Source,
    overrides: Sequence[str],
    flags: Mapping[str, Any],
    own_flags: Mapping[str, Any],
    last_flags: Mapping[str, Any] = {},
) -> RunSpec:
    """`last_flags` win over all others."""
    from modelzoo.common.model_spec import ModelSpec
    from modelzoo.common.trainer.run_spec import resolve, translate

    before_script = script_flags.take().given
    if precision := before_script.pop("precision", None):
        overrides = [
            *overrides,
            "model.mixed_precision=false" if precision == "float32" else f"model.fp16_type={precision}",
        ]
    flags = {**flags, **before_script, **last_flags}
    if input_analysis.requested.get():
        flags = {
            **flags,
            "mode": "analyze_input",
            "target_device": "CSX",
            "validate_only": False,
            "compile_only": False,
        }
    if plan := plan_request.requested.get():
        flags = {**flags, **_plan_flags(plan)}
    model = ModelSpec.of(*code)
    request = translate(model, source, overrides, flags, own_flags)
    console.set_level(request.config.logging if is_first_rank() else "ERROR")
    return resolve(model, request)


def _plan_flags(plan: plan_request.PlanRequest) -> dict[str, Any]:
    """A plan compiles the training step, and needs no server and no store."""
    flags = {"mode": "train", "target_device": "CSX", "validate_only": False, "compile_only": True}
    flags |= {"cs_ip": None, "weight_store": None}
    flags |= {"model_dir": plan.model_dir} if plan.model_dir else {}
    return flags | ({"num_csx": 1} if plan.num_csx else {})  # the params' own count may not suit their batch


def _execute(spec: RunSpec, callbacks: Sequence[Callback]) -> Results:
    from modelzoo.common.trainer.modes import execute

    results = execute(spec, callbacks)
    if request := input_analysis.requested.get() or plan_request.requested.get():
        request.when_done()
    return results
