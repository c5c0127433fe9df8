"""`modelzoo plan TARGET`."""

import argparse
import math
import re
import sys
from collections.abc import Sequence
from decimal import Decimal

from modelzoo.cli.targets import TARGET_HELP, run_with_request
from modelzoo.common import plan_request
from modelzoo.common.arguments import Parser
from modelzoo.errors import InputError

EXAMPLES = """examples:
  modelzoo plan gpt3 --params cerebras_gpt_1p3b --tokens 26B --num_csx 1,2,4 --batch_size 528,1056 --model_dir runs/plan
  modelzoo plan my_model/run.py --params params.yaml --samples 5M --system cs2,cs3

Flags that are not listed here, such as --params and --set, go to the model's own script."""

MOST_ROWS = 1000
MOST_SYSTEMS = 10_000
LARGEST_BATCH = 10**9
LARGEST_AMOUNT = 10**18
_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}


def amount(text: str) -> int:
    """As in `26B`, `2.6e10` or `26,000,000,000`."""
    number = r"(?:\d{1,3}(?:[,_]\d{3})+|\d+)(?:\.\d+)?(?:e\+?\d{1,2})?"
    match = re.fullmatch(rf"({number}) ?([kmbgt]?)", text.strip().lower())
    value = int(Decimal(re.sub("[,_]", "", match[1])) * _SUFFIXES[match[2]]) if match else 0
    if not 0 < value <= LARGEST_AMOUNT:
        raise argparse.ArgumentTypeError(f"expected a number from 1 to 1e18, such as 26B or 2.6e10, got {text!r}")
    return value


def names(text: str) -> list[str]:
    if parts := [part.strip() for part in text.split(",") if part.strip()]:
        return parts
    raise argparse.ArgumentTypeError("expected at least one value")


def _numbers(flag: str, lists: list[list[str]] | None, most: int) -> list[int]:
    parts = _flattened(lists)
    for part in parts:
        if not re.fullmatch(r"[1-9]\d{0,17}", part) or int(part) > most:  # so that 1,024 is not taken for 1 and 24
            raise InputError(
                f"{flag}: expected whole numbers from 1 to {most:,} with commas only between them, as in 512,1024; "
                f"got {part!r}."
            )
    return list(map(int, parts))


def _fractions(lists: list[list[str]] | None) -> list[float]:
    parts = _flattened(lists)
    for part in parts:
        if not re.fullmatch(r"0|0?\.\d{1,6}", part):
            raise InputError(f"--sparsity: expected fractions from 0 to below 1, as in 0,0.75; got {part!r}.")
    return list(dict.fromkeys(map(float, parts)))


def _flattened(lists: list[list[str]] | None) -> list[str]:
    return list(dict.fromkeys(part for parts in lists or () for part in parts))


def main(argv: Sequence[str]) -> None:
    about = "Estimate how long a job takes on several systems and batch sizes, and name the best."
    parser = Parser("modelzoo plan", description=about, epilog=EXAMPLES)
    parser.add_argument("target", metavar="TARGET", help=TARGET_HELP)
    how_much = parser.add_mutually_exclusive_group()
    how_much.add_argument(
        "--tokens", type=amount, metavar="N", help="to train on, such as 26B; by default the params' steps"
    )
    how_much.add_argument("--samples", type=amount, metavar="N", help="the same, for a model without tokens")
    for flag, help_text in (
        ("--system", "cs1, cs2, cs3 or YAML files"),
        ("--num_csx", "counts of systems"),
        ("--batch_size", "batch sizes, over all systems"),
        ("--sparsity", "fractions of zeros in the masked weights, as in 0,0.75"),
    ):
        parser.add_argument(
            flag, type=names, action="append", metavar="A,B", help=f"{help_text}; by default the params'"
        )
    parser.add_argument(
        "--checkpoint_seconds",
        type=float,
        metavar="S",
        help="of a checkpoint, for each billion parameters (default: 60)",
    )
    parser.add_argument("-o", "--model_dir", metavar="DIR", help="where plan.json and plan.html go")
    if argv and argv[0].startswith("-") and not {"-h", "--help"} & set(argv):
        raise InputError("Name a model or a script first. For example: modelzoo plan gpt2 --params small")
    args, passed = parser.parse_known_args(argv)

    request = plan_request.PlanRequest(
        model_dir=args.model_dir,
        tokens=args.tokens,
        samples=args.samples,
        systems=_flattened(args.system),
        num_csx=_numbers("--num_csx", args.num_csx, MOST_SYSTEMS),
        batch_sizes=_numbers("--batch_size", args.batch_size, LARGEST_BATCH),
        sparsities=_fractions(args.sparsity),
        checkpoint_seconds=args.checkpoint_seconds,
        when_done=lambda: sys.exit(0),
    )
    if not 0 <= (request.checkpoint_seconds or 0) <= 1e6:
        raise InputError(f"--checkpoint_seconds: expected a number from 0 to 1e6, got {request.checkpoint_seconds}.")
    lists = (request.systems, request.num_csx, request.batch_sizes, request.sparsities)
    rows = math.prod(len(values) or 1 for values in lists)
    if rows > MOST_ROWS:
        raise InputError(f"That is {rows:,} rows, and a plan has at most {MOST_ROWS:,}. List fewer values.")
    run_with_request(args.target, passed, plan_request.requested, request)
