"""`modelzoo run NAME`: a reference model's `run.py`, from any folder."""

from collections.abc import Sequence

from modelzoo.common.arguments import parse_run_flags
from modelzoo.common.launch import run_command
from modelzoo.errors import InputError, suggest
from modelzoo.models.catalog import MODELS, find_params, model_folder


def main(argv: Sequence[str]) -> None:
    if not argv or argv[0].startswith("-"):
        if {"-h", "--help"} & set(argv):
            parse_run_flags(["--help"], "modelzoo run NAME")
        raise InputError(f"Name a model first: {', '.join(MODELS)}. For example: modelzoo run fc_mnist")
    if argv[0] not in MODELS:
        raise InputError(f"There is no model {argv[0]!r}. {suggest(argv[0], MODELS)}")
    folder = model_folder(argv[0])
    flags, _ = parse_run_flags(argv[1:], f"modelzoo run {argv[0]}")
    flags["params"] = find_params(argv[0], flags.get("params", "tiny"))
    run_command(folder.code, flags, {}, ())
