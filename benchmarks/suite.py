"""The regression benchmark suite. docs/benchmarks.md has the method and the current figures."""

import argparse
import sys
import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import measures
import preprocessing
import quality
import speed
from measures import Measure
from processes import describe_machine
from workloads import ON_CPU

GROUPS: dict[str, Callable[[speed.Bench], Iterable[Measure]]] = {
    **{name: partial(speed.against_peer, name) for name in ON_CPU},
    "finetune": speed.fine_tuning,
    "generation": speed.generation,
    "start_up": speed.start_up,
    "emulator": speed.emulator,
    "sparsity": speed.sparsity,
    "estimator": speed.estimator,
    "disk_store": speed.disk_store,
    "starting_memory": speed.starting_memory,
    "compile": speed.compiling,
    "scaling": speed.scaling,
    "preprocessing": lambda bench: preprocessing.measure(bench.scratch),
    "reading": lambda bench: preprocessing.reading(bench.scratch),
    "curves": lambda bench: quality.curves(bench.scratch),
    "cbfloat16": lambda bench: quality.cbfloat16(bench.scratch),
}
EXAMPLES = f"""groups: {", ".join(GROUPS)}

examples:
  python benchmarks/suite.py gpt_small bert --compare before/results.json
  python benchmarks/suite.py --run my_model/run.py --params my_model/params.yaml
  python benchmarks/suite.py --real_data DIR --recipes MNIST SST-2"""


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=EXAMPLES, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("groups", nargs="*", metavar="GROUP", help="by default all")
    parser.add_argument(
        "--out", type=Path, default=Path("runs/bench"), metavar="DIR", help="for the JSON, table and chart"
    )
    parser.add_argument(
        "--compare", type=Path, metavar="BASELINE", help="an earlier results.json; exit 1 on a regression"
    )
    parser.add_argument("--device", choices=("CPU", "GPU"), help="by default a GPU if there is one")
    parser.add_argument(
        "--rounds", type=int, default=7, metavar="N", help="timed turns for each contender (default: 7)"
    )
    parser.add_argument("--run", type=Path, metavar="SCRIPT", help="time your own run.py")
    parser.add_argument("--params", type=Path, metavar="FILE", help="its params")
    parser.add_argument(
        "--real_data", type=Path, metavar="DIR", help="run the model READMEs' recipes on the data sets in DIR"
    )
    parser.add_argument("--recipes", nargs="+", choices=quality.RECIPES, metavar="NAME", help="only these of them")
    parser.add_argument(
        "--plant_slowdown", type=float, default=0.0, metavar="SHARE", help="slow our steps, to try --compare"
    )
    args = parser.parse_args()
    if unknown := set(args.groups) - GROUPS.keys():
        parser.error(f"there is no group {min(unknown)}. Choose from: {', '.join(GROUPS)}")
    if bool(args.run) != bool(args.params) or args.rounds < 3:
        parser.error("--run and --params go together, and --rounds is at least 3")
    try:
        args.baseline = args.compare and measures.load(args.compare)
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"{args.compare} is not a results.json of this suite: {error!r}")
    return args


def main() -> None:
    args = arguments()
    machine = describe_machine()
    jobs = [GROUPS[name] for name in args.groups or (() if args.run or args.real_data else GROUPS)]
    if args.run:
        jobs.append(partial(speed.own_run, args.run, args.params))
    if args.real_data:
        jobs.append(lambda bench: quality.real_data(bench.scratch, args.real_data, args.recipes))
    args.out.mkdir(parents=True, exist_ok=True)
    found: list[Measure] = []
    with tempfile.TemporaryDirectory(dir=args.out.resolve()) as scratch:  # not /tmp, which may be memory
        bench = speed.Bench(
            Path(scratch), args.device or ("GPU" if machine["gpu"] else "CPU"), args.rounds, args.plant_slowdown
        )
        for job in jobs:
            print(measures.table(new := list(job(bench))), end="\n\n", flush=True)
            found += new
            measures.save(args.out / "results.json", found, machine)
    (args.out / "results.md").write_text(measures.table(found) + "\n", encoding="utf-8")
    measures.chart(args.out / "results.png", found)
    print(f"Wrote the results to {args.out}. Targets missed: {sum(one.misses for one in found)}.")
    if args.compare:
        regressions = measures.regressions(found, args.baseline)
        print("\n".join(f"Regression: {line}" for line in regressions) or f"No regression against {args.compare}.")
        sys.exit(bool(regressions))


if __name__ == "__main__":
    main()
