"""The entry point: find the command and hand over to it."""

import importlib
import sys
from collections.abc import Sequence

from modelzoo import __version__, console
from modelzoo.errors import InputError, suggest

COMMANDS = {
    "run": ("modelzoo.cli.run", "train, evaluate or compile a reference model"),
    "fit": ("modelzoo.cli.fit:fit", "train the model that a params file names, with cszoo's flags"),
    "validate": ("modelzoo.cli.fit:validate", "evaluate it"),
    "validate_all": ("modelzoo.cli.fit:validate_all", "evaluate each of its checkpoints"),
    "plan": ("modelzoo.cli.plan", "estimate a job's hours on several systems and batch sizes"),
    "compare": ("modelzoo.cli.compare", "set runs side by side, and draw their curves"),
    "preprocess": ("modelzoo.data_preprocessing.command", "turn raw files into shards, or train a tokenizer"),
    "new": ("modelzoo.cli.new", "start a model of your own from one of ours"),
    "inspect": ("modelzoo.cli.inspection", "describe and check a checkpoint or a folder of shards"),
    "convert": ("modelzoo.cli.convert", "convert weights for Hugging Face, or a job for the cluster"),
    "generate": ("modelzoo.cli.generate", "write text with a decoder or T5"),
    "evaluate": ("modelzoo.cli.evaluate", "score a decoder on the tasks of EleutherAI's lm-eval"),
    "serve": ("modelzoo.cli.serve", "be the emulated system, for runs with --cs_ip"),
    "analyze-input": ("modelzoo.cli.analyze_input", "say whether the input pipeline would keep the device busy"),
}


def overview() -> str:
    from modelzoo.models.catalog import MODELS, shipped_params

    lines = ["usage: modelzoo COMMAND [flags]        (COMMAND --help says more)", "", "commands:"]
    lines += [f"  {name:<15}{about}" for name, (_, about) in COMMANDS.items()]
    lines += ["", "models, and the params that each ships:"]
    lines += [f"  {name:<23}{about}\n{'':<25}{', '.join(shipped_params(name))}" for name, about in MODELS.items()]
    return "\n".join([*lines, "", "example:", "  modelzoo run fc_mnist"])


def _run(command: str, argv: Sequence[str]) -> None:
    try:
        module, _, function = COMMANDS[command][0].partition(":")
        getattr(importlib.import_module(module), function or "main")(argv)
    except (FileExistsError, NotADirectoryError) as error:
        raise InputError(
            f"Cannot write to {error.filename}: a file stands where a folder is needed. Choose another name."
        ) from error


def main(argv: Sequence[str] | None = None) -> None:
    argv = list(sys.argv[1:] if argv is None else argv)
    with console.command():
        if not argv or argv[0] in ("-h", "--help"):
            print(overview())
        elif argv[0] == "--version":
            print(__version__)
        elif argv[0] in COMMANDS:
            _run(argv[0], argv[1:])
        else:
            raise InputError(f"There is no command {argv[0]!r}. {suggest(argv[0], COMMANDS)}")
