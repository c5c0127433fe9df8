"""`modelzoo analyze-input TARGET`."""

import sys
from collections.abc import Sequence

from modelzoo.cli.targets import TARGET_HELP, run_with_request
from modelzoo.common import input_analysis
from modelzoo.common.arguments import Parser, whole_number
from modelzoo.errors import InputError

EXAMPLES = """examples:
  modelzoo analyze-input bert --params tiny
  modelzoo analyze-input my_model/run.py --params params.yaml --system cs3 --workers 0,4,16

Flags that are not listed here go to the model's own script."""


def worker_counts(text: str) -> list[int]:
    return [whole_number(part) for part in text.split(",")]


def main(argv: Sequence[str]) -> None:
    about = "Time the training input at several worker counts, against the device's estimated rate."
    parser = Parser("modelzoo analyze-input", description=about, epilog=EXAMPLES)
    parser.add_argument("target", metavar="TARGET", help=TARGET_HELP)
    parser.add_argument(
        "--workers", type=worker_counts, metavar="N,N", help="by default 0, 1, 2, 4 ... up to the cores"
    )
    parser.add_argument("--seconds", type=float, default=2.0, help="for each count (default: 2)")
    parser.add_argument(
        "--cpus_per_node", type=whole_number, metavar="N", help="of the cluster; by default this machine's"
    )
    args, passed = parser.parse_known_args(argv)
    if (
        not 0 < args.seconds <= 3600
        or not all(0 <= n <= 1024 for n in args.workers or ())
        or (args.cpus_per_node or 1) < 1
    ):
        raise InputError(
            "--seconds must be above 0 and up to 3600, --workers from 0 to 1024, and --cpus_per_node above 0."
        )
    request = input_analysis.Request(args.workers, args.seconds, args.cpus_per_node, when_done=lambda: sys.exit(0))
    run_with_request(args.target, passed, input_analysis.requested, request)
