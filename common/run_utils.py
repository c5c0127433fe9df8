"""The run harness: give it a model and data, and it trains, evaluates or compiles them."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from modelzoo import console
from modelzoo.common.arguments import parse_run_flags
from modelzoo.common.launch import run_command, run_in_library
from modelzoo.common.model_folder import ModelFolder
from modelzoo.common.trainer import Callback, Results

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
    a dict or a file, it is a library call that raises, and leaves the process as it was. `overrides` are then as for
    `--set`, and `flags` are `runconfig` keys, such as `mode="eval"` or `target_device="CSX"`.
    """
    code = (model_fn, train_data_fn, eval_data_fn, default_params_fn)
    if params is not None:
        return run_in_library(code, params, overrides, flags, callbacks)
    with console.command():
        typed, own_flags = parse_run_flags(None, parents=extra_args_parser_fn() if extra_args_parser_fn else ())
        return run_command(lambda: code, flags | typed | {"set": [*overrides, *typed["set"]]}, own_flags, callbacks)
