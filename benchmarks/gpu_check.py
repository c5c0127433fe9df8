"""The GPU tests, and then five models in bfloat16 against their peers. docs/benchmarks.md has the method.

It runs from a checkout that is not installed, and needs no network.
"""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import measures
from measures import Measure, ratio
from processes import HERE, Timing, contest, describe_machine, end_contenders, whole
from speed import Bench
from workloads import ON_GPU, shrunk

ROOT = HERE.parent
SPEED_TARGET, MEMORY_TARGET = 1.15, 0.7  # compiled, over the compiled peer
FILLS_THE_GPU = ("llama_1b",)  # so that only two contenders fit at once


class OutOfTime(Exception):
    """The limit of --minutes has passed."""


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"by default all: tests, {', '.join(ON_GPU)}")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu_check"), metavar="DIR", help="for the results")
    parser.add_argument("--wheels", type=Path, metavar="DIR", help="wheels of the packages that the machine lacks")
    parser.add_argument("--minutes", type=float, default=8, help="stop then, and keep what is measured (default: 8)")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, in float32, with shrunk models")
    args = parser.parse_args()
    if unknown := set(args.names) - {"tests", *ON_GPU}:
        parser.error(f"there is no {min(unknown)}. Choose from: tests, {', '.join(ON_GPU)}")
    if args.wheels and not any(args.wheels.glob("*.whl")):
        parser.error(f"{args.wheels} has no .whl file")
    return args


def make_importable(scratch: Path, wheels: Path | None) -> None:
    """For the processes that this one starts. The machine's own environment is left as it is."""
    if wheels:
        whole("-m", "pip", "install", "--no-index", "--no-deps", "--target", scratch / "site", *wheels.glob("*.whl"))
    paths = [str(ROOT), str(scratch / "site"), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


def run_tests(log: Path, seconds: float, is_rehearsal: bool) -> bool:
    """Only the files that have such tests are collected, since others import packages that may be missing."""
    files = [path for path in sorted(ROOT.glob("tests/**/test_*.py")) if "needs_gpu" in path.read_text("utf-8")]
    command: list[Any] = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-n", "1" if is_rehearsal else "6", *files]
    with log.open("w") as output:
        status = subprocess.run(command, cwd=ROOT, stdout=output, stderr=output, timeout=seconds).returncode
    print(f"Tests: {log.read_text().splitlines()[-1]}. See {log}.", flush=True)
    return status == 0


def contenders(name: str, bench: Bench) -> dict[str, list[Any]]:
    work, is_mixed = ON_GPU[name], bench.device == "GPU"
    steps = 1 if bench.is_shrunk else work.steps
    settings = [f"model.mixed_precision={is_mixed}", "model.fp16_type=bfloat16", "runconfig.cudnn_benchmark=true"]
    peer = bench.peer(work.model, bench.folder(name), steps, *["bfloat16"] * is_mixed)
    return {
        "ours, compiled": bench.ours(name, *settings, "runconfig.torch_compile=true", steps=steps),
        "peer, compiled": [*peer, "compiled"],
        "ours, eager": bench.ours(name, *settings, steps=steps),
        "peer, eager": peer,
    }


def prepare(name: str, bench: Bench) -> None:
    """The data, and the compiler's cache for the peer, whose whole-model compile is the longest wait."""
    commands = contenders(name, bench)
    if name not in FILLS_THE_GPU and not bench.is_shrunk:
        contest({"peer": commands["peer, compiled"]}, 0)


def ceiling(bench: Bench) -> float:
    """In FLOP/s."""
    command = bench.peer("product", HERE, *([3] if bench.is_shrunk else [50, "bfloat16"]))
    return bench.product_flops / statistics.median(contest({"product": command}, bench.rounds)["product"].seconds)


def measure(name: str, bench: Bench, most_flops: float) -> Iterator[Measure]:
    work = shrunk(ON_GPU[name]) if bench.is_shrunk else ON_GPU[name]
    commands = list(contenders(name, bench).items())
    timings: dict[str, Timing] = {}
    for group in (commands[:2], commands[2:]) if name in FILLS_THE_GPU else (commands,):
        timings |= contest(dict(group), bench.rounds, start_together=True)

    rows = work.data["batch_size"]
    flops = rows * json.loads((bench.folder(name) / "compile/report.json").read_text())["flops_per_sample"]
    per_row, unit = (1, "images/s") if work.model == "unet" else (work.length, "tokens/s")
    for who, timing in timings.items():
        seconds = statistics.median(timing.seconds)
        yield Measure(f"{work.title}: rate, {who}", rows * per_row / seconds, unit)
        yield Measure(f"{work.title}: peak, {who}", timing.peak_bytes / 1e9, "GB")
        yield Measure(f"{work.title}: share of the ceiling, {who}", 100 * flops / seconds / most_flops, "%")
    for way, speed, memory in (("eager", None, None), ("compiled", SPEED_TARGET, MEMORY_TARGET)):
        ours, peer = timings[f"ours, {way}"], timings[f"peer, {way}"]
        yield ratio(f"{work.title}: speed, {way}", peer.seconds, ours.seconds, "higher", speed)
        yield Measure(f"{work.title}: memory, {way}", ours.peak_bytes / peer.peak_bytes, "x", "lower", memory)


def check(args: argparse.Namespace, bench: Bench, left: list[str]) -> None:
    """Takes each name out of `left` once it has passed. One that fails does not stop the others."""
    machine = describe_machine()
    if not (machine["gpu"] or args.rehearse):
        raise SystemExit("torch finds no GPU. To try this script without one, pass --rehearse.")
    print(machine, flush=True)
    models = [name for name in left if name != "tests"]
    with ThreadPoolExecutor(2 if args.rehearse else len(ON_GPU)) as pool:
        for name in models:
            pool.submit(prepare, name, bench)  # whatever fails here fails again below, and is reported there
        if "tests" in left and run_tests(args.out / "tests.log", 60 * args.minutes, args.rehearse):
            left.remove("tests")

    most_flops = ceiling(bench)
    found = [Measure("Matmul ceiling", most_flops / 1e12, "TFLOP/s")]
    for name in models:
        try:
            new = list(measure(name, bench, most_flops))
        except SystemExit as failure:
            print(failure, flush=True)
            continue
        print(measures.table(new), end="\n\n", flush=True)
        found += new
        measures.save(args.out / "results.json", found, machine | {"rehearsal": args.rehearse})
        (args.out / "results.md").write_text(measures.table(found) + "\n", encoding="utf-8")
        left.remove(name)


def main() -> None:
    def run_out(*_: object) -> None:
        end_contenders()
        raise OutOfTime

    args = arguments()
    args.out.mkdir(parents=True, exist_ok=True)
    left = list(dict.fromkeys(args.names or ["tests", *ON_GPU]))
    signal.signal(signal.SIGALRM, run_out)
    signal.setitimer(signal.ITIMER_REAL, 60 * args.minutes)
    with tempfile.TemporaryDirectory() as scratch:
        make_importable(Path(scratch), args.wheels)
        try:
            check(args, Bench(Path(scratch), "CPU" if args.rehearse else "GPU", 5, is_shrunk=args.rehearse), left)
        except (OutOfTime, subprocess.TimeoutExpired):
            print(f"Stopped after {args.minutes:g} minutes.")
    if left:
        raise SystemExit(f"Failed or not reached: {' '.join(left)}. Name them to run only those.")


if __name__ == "__main__":
    main()
