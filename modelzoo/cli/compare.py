"""`modelzoo compare DIR DIR …`."""

from collections.abc import Sequence
from pathlib import Path

from modelzoo.common.arguments import Parser
from modelzoo.console import aligned
from modelzoo.errors import InputError

EXAMPLES = "examples:\n  modelzoo compare runs/small runs/large\n  modelzoo compare runs/sweep --out sweep.html"


def main(argv: Sequence[str]) -> None:
    about = "Print the params that differ between runs and their best and final metrics, and draw their curves."
    parser = Parser("modelzoo compare", description=about, epilog=EXAMPLES)
    parser.add_argument(
        "folders", nargs="+", metavar="DIR", help="a run's model_dir, or a folder of runs such as a sweep's"
    )
    parser.add_argument(
        "--out", type=Path, default=Path("comparison.html"), metavar="FILE.html", help="the page (default: %(default)s)"
    )
    args = parser.parse_args(argv)
    out = args.out.expanduser()
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise InputError(f"--out {out}: the page needs a file name that ends in .html.")
    from modelzoo.common import comparing
    from modelzoo.files import write_text

    runs = comparing.open_runs(args.folders)
    params = comparing.differing_params(runs)
    # A column for each run would be too wide with their names at the top, so they get numbers.
    print(aligned([[str(number), run.name] for number, run in enumerate(runs, 1)]), end="\n\n")
    for table in filter(None, (params, comparing.metrics(runs))):
        heads = [table[0][0], *map(str, range(1, len(runs) + 1))]
        print(aligned([heads, *table[1:]]), end="\n\n")
    if runs[1:] and not params:
        print("Their params do not differ.")
    out.parent.mkdir(parents=True, exist_ok=True)
    write_text(out, comparing.page(runs))
    print(f"Wrote the curves to {out}")
