"""The command line of a run. It imports nothing heavy, so `--help` answers at once."""

import argparse
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NoReturn

from modelzoo.errors import InputError, nearest

EXAMPLES = """examples:
  %(prog)s --params params.yaml
  %(prog)s CSX --params params.yaml --compile_only
  %(prog)s --params params.yaml --mode eval --set eval_input.batch_size=64
"""
SITE_EXAMPLES = """examples:
  %(prog)s params.yaml --validate_only
  %(prog)s params.yaml --target_device CPU --model_dir runs/small --set model.num_hidden_layers=2

The flags for a real cluster, such as --job_labels and --mount_dirs, are accepted and have no effect.
"""
DEVICES = ("CPU", "GPU", "CSX")
LORA_BASE_HELP = "where the base of a LoRA checkpoint now is, if it has moved"
# Flags for a real cluster: accepted, and reported as having no effect.
_CLUSTER_FLAGS = """num_workers_per_csx num_wgt_servers num_act_servers mount_dirs python_paths credentials_path
    mgmt_address mgmt_namespace job_labels job_priority job_time_sec disable_version_check debug_args_path debug_args
    ini cbcore_image wsc_log_level transfer_processes fabric_config_file appliance dist_addr dist_backend init_method"""


class Parser(argparse.ArgumentParser):
    """Reports a mistake in a line, and offers the flag that was probably meant."""

    _typed: list[str] = []

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs.setdefault("formatter_class", argparse.RawDescriptionHelpFormatter)
        kwargs["allow_abbrev"] = False
        super().__init__(*args, **kwargs)

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Not `parse_known_args`, whose caller passes unknown flags on, so that they are no mistake."""
        self._typed = [word.partition("=")[0] for word in (sys.argv[1:] if args is None else args)]
        return super().parse_args(args, namespace)

    def error(self, message: str) -> NoReturn:
        # An unknown flag comes first: argparse would take its value for a positional argument, and blame that.
        known = self._option_string_actions
        for flag in (word for word in self._typed if word.startswith("--") and word not in known):
            match = nearest(flag, known)
            raise InputError(
                f"There is no flag {flag}. " + (f"Did you mean {match}?" if match else f"See `{self.prog} --help`.")
            )
        raise InputError(f"{message}. See `{self.prog} --help`.")


def whole_number(text: str) -> int:
    """Also `1e3` and `1_000`."""
    try:
        return int(text)
    except ValueError:
        if float(text).is_integer():
            return int(float(text))
        raise


whole_number.__name__ = "whole number"  # argparse puts it in its message


def run_parser(prog: str | None = None, parents: Sequence[argparse.ArgumentParser] = ()) -> Parser:
    parser = Parser(prog, description="Train, evaluate or compile a model.", epilog=EXAMPLES, parents=parents)
    parser.add_argument("target_device", nargs="?", type=str.upper, choices=DEVICES, help="CSX is the emulated wafer")
    parser.add_argument("-p", "--params", default=argparse.SUPPRESS, metavar="FILE", help="the params file")
    return _with_run_flags(parser)


def site_parser(prog: str) -> Parser:
    """The same flags in `cszoo`'s form, where the file comes first and names the model."""
    parser = Parser(prog, description="Run the model that a params file names.", epilog=SITE_EXAMPLES)
    parser.add_argument("params", metavar="FILE", help="the params file")
    parser.add_argument("--target_device", type=str.upper, choices=DEVICES, help="CSX is the emulated wafer")
    parser.add_argument(
        "--model", metavar="DIR", help="the folder of your own model, in place of the one that the file names"
    )
    return _with_run_flags(parser)


def _with_run_flags(parser: Parser) -> Parser:
    def add(group: Any, *names: str, **options: Any) -> None:
        group.add_argument(*names, default=argparse.SUPPRESS, **options)

    add(
        parser,
        "-m",
        "--mode",
        choices=("train", "eval", "train_and_eval", "eval_all", "predict", "analyze_input"),
        metavar="MODE",
        help="train, eval, train_and_eval (the default when there is evaluation data), eval_all, predict or analyze_input",
    )
    add(parser, "-o", "--model_dir", metavar="DIR", help="where checkpoints and logs go; a run resumes from there")
    add(parser, "--max_steps", type=whole_number, metavar="N", help="the step to stop at")
    add(parser, "--num_steps", "--steps", type=whole_number, metavar="N", help="steps to add to the last checkpoint")
    add(parser, "--eval_steps", type=whole_number, metavar="N", help="batches for each evaluation")
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="override a key, such as model.dropout_rate=0"
    )
    with suppress(argparse.ArgumentError):  # a script may have a --sweep of its own
        about = "run each value, in a folder under model_dir; repeat it for a grid"
        add(parser, "--sweep", action="append", metavar="KEY=A,B", help=about)
    add(parser, "--logging", metavar="LEVEL", help="DEBUG, INFO, WARNING or ERROR")
    add(parser, "--profile", action="store_true", help="trace a few steps and print where their time goes")

    loading = parser.add_argument_group("checkpoints")
    add(
        loading,
        "--checkpoint_path",
        metavar="PATH",
        help="a checkpoint, MODEL_DIR/best or a Hugging Face model, to start from",
    )
    add(loading, "--load_checkpoint_states", metavar="STATES", help="`model` takes the weights only, from step 0")
    add(loading, "--disable_strict_checkpoint_loading", action="store_true", help="allow missing and unused weights")
    add(loading, "--lora_base", metavar="PATH", help=LORA_BASE_HELP)
    add(loading, "--is_pretrained_checkpoint", action="store_true", help=argparse.SUPPRESS)

    emulator = parser.add_argument_group("the emulated device")
    add(emulator, "--validate_only", action="store_true", help="report what would not compile, and stop")
    add(emulator, "--compile_only", action="store_true", help="also plan memory and estimate speed, and stop")
    add(emulator, "--system", metavar="NAME", help="cs1, cs2 (the default), cs3 or a YAML file")
    add(
        emulator,
        "--execution_strategy",
        choices=("pipeline", "weight_streaming"),
        help="the default is weight_streaming",
    )
    add(emulator, "--num_csx", type=whole_number, metavar="N", help="systems to plan for")
    add(emulator, "--multireplica", action="store_true", help="fill a pipelined wafer with copies of the model")
    add(emulator, "-c", "--compile_dir", metavar="DIR", help="the cache of compile results")
    add(emulator, "--weight_store", metavar="DIR", help="keep weights and optimizer state on disk")
    add(emulator, "-cs", "--cs_ip", metavar="HOST[:PORT]", help="run on a `modelzoo serve` process")
    add(parser, "-cpu", "--cpu", action="store_true", help=argparse.SUPPRESS)
    for name in _CLUSTER_FLAGS.split():
        add(parser, f"--{name}", nargs="*", help=argparse.SUPPRESS)
    return parser


def parse_run_flags(
    argv: Sequence[str] | None, prog: str | None = None, parents: Sequence[argparse.ArgumentParser] = ()
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Our flags that were typed, and the values of the user's own."""
    values = vars(run_parser(prog, parents).parse_args(argv))
    extra = {
        action.dest: values.pop(action.dest)
        for parent in parents
        for action in parent._actions
        if action.dest in values
    }
    if values.pop("cpu", False):
        values["target_device"] = "CPU"
    return {name: value for name, value in values.items() if value is not None}, extra
