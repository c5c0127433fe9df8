"""`modelzoo fit | validate | validate_all FILE`: `cszoo`'s commands, for the model that the file names."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from modelzoo.common.arguments import site_parser
from modelzoo.common.launch import Code, run_command
from modelzoo.common.model_folder import ModelFolder


def fit(argv: Sequence[str]) -> None:
    _run(argv, "fit", mode=None)  # so that it evaluates if it has the data for that


def validate(argv: Sequence[str]) -> None:
    _run(argv, "validate", "eval")


def validate_all(argv: Sequence[str]) -> None:
    _run(argv, "validate_all", "eval_all")


def _run(argv: Sequence[str], command: str, mode: str | None) -> None:
    typed = vars(site_parser(f"modelzoo {command}").parse_args(argv))
    flags: dict[str, Any] = {"mode": mode} | {name: value for name, value in typed.items() if value is not None}
    if flags.pop("cpu", False):
        flags["target_device"] = "CPU"
    folder = flags.pop("model", None)
    code = ModelFolder(folder).code if folder else partial(_code_for, flags["params"], list(flags["set"]))
    run_command(code, flags, {}, ())


def _code_for(params: str, overrides: Sequence[str]) -> Code:
    from modelzoo.common.params.load import read_params
    from modelzoo.models.catalog import model_folder
    from modelzoo.models.recognition import model_of_params

    return model_folder(model_of_params(read_params(params, overrides))).code()
