"""The run harness: give it a model and data, and it trains, evaluates or compiles them."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from modelzoo import console
from modelzoo.common import input_analysis
from modelzoo.common.arguments import parse_run_flags
from modelzoo.common.model_folder import ModelFolder
from modelzoo.common.trainer import Callback, Results
from modelzoo.errors import InputError
from modelzoo.process import keep_freed_memory, spare_memory

if TYPE_CHECKING:
    from argparse import ArgumentParser

__all__ = ["Callback", "ModelFolder", "Results", "run"]

Reader = Callable[[Any], Any]


def run(
    model_fn: Reader,
    train_data_fn: Reader | None = None,
    eval_data_fn: Reader | None = None,
    default_params_fn: Reader | None = None,
    extra_args_parser_fn: Callable[[], Sequence[ArgumentParser]] | None = None,
    *,
    params: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    callbacks: Sequence[Callback] = (),
    overrides: Sequence[str] = (),
    **flags: Any,
) -> Results:
    """Each callable takes the params dict. `model_fn` returns a module whose `forward(batch)` gives the loss.

    Without `params` this is a script's entry point: it reads the command line, and exits on an error. With `params`,
    a dict or a file, it is a library call that raises. `overrides` are then as for `--set`, and `flags` are
    `runconfig` keys, such as `mode="eval"` or `target_device="CSX"`.
    """
    code = (model_fn, train_data_fn, eval_data_fn, default_params_fn)
    if params is not None:
        return _run(code, params, list(overrides), flags, {}, callbacks)
    with console.command():
        typed, extra = parse_run_flags(None, parents=extra_args_parser_fn() if extra_args_parser_fn else ())
        return run_command(lambda: code, flags | typed | {"set": [*overrides, *typed["set"]]}, extra, callbacks)


def run_command(
    load_code: Callable[[], tuple[Any, ...]],
    flags: dict[str, Any],
    extra: dict[str, Any],
    callbacks: Sequence[Callback],
) -> Results:
    """Run with the flags of a command line. This tunes the whole process, which a library call must not."""
    if "params" not in flags:
        raise InputError("Say which params file to run: --params FILE.")
    if str(flags.get("logging")).upper() == "DEBUG":
        console.set_level("DEBUG")
    source, overrides = flags.pop("params"), flags.pop("set")
    results = _run(load_code(), source, overrides, flags, extra, callbacks, owns_process=True)
    if results.signal:
        raise SystemExit(128 + results.signal)
    return results


def _run(
    code: tuple[Any, ...],
    source: Any,
    overrides: list[str],
    flags: dict[str, Any],
    extra: dict[str, Any],
    callbacks: Sequence[Callback],
    owns_process: bool = False,
) -> Results:
    from modelzoo.common.trainer.job import execute
    from modelzoo.common.trainer.settings import Code, read_settings

    if input_analysis.requested.get():
        flags = flags | {"mode": "train", "target_device": "CSX", "validate_only": False, "compile_only": False}
    settings = read_settings(Code(*code), source, overrides, flags, extra)
    console.set_level(settings.run.logging if os.environ.get("RANK", "0") == "0" else "ERROR")
    if owns_process and settings.run.distributed_strategy == "fsdp":
        spare_memory()
    elif owns_process and not settings.run.weight_store:
        keep_freed_memory()
    return execute(Code(*code), settings, callbacks)
