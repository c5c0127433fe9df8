"""`modelzoo analyze-input`: would the input pipeline keep the device busy?

The command runs the user's own script. Where that would start to train, it finds the request here, and runs the mode
`analyze_input` instead.
"""

import math
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

from modelzoo.console import log
from modelzoo.errors import count
from modelzoo.files import write_json
from modelzoo.process import usable_cores


class Request(NamedTuple):
    """The flags of `modelzoo analyze-input`."""

    workers: list[int] | None = None  # by default 0, 1, 2, 4 and so on, up to the cores
    seconds: float = 2.0
    cpus_per_node: int | None = None
    when_done: Callable[[], None] = lambda: None  # the command ends the user's script here


requested: ContextVar[Request | None] = ContextVar("input analysis", default=None)


def analyze(
    request: Request,
    report: dict[str, Any],
    measure: Callable[[int], float | None],
    current: int,
    model_dir: Path,
    as_tasks: bool,
) -> None:
    """`measure` gives None for a count of workers that the loader cannot have. Workers are Slurm tasks, or else processes."""
    cores = usable_cores()
    wanted, rates = report["estimate"]["samples_per_sec"], {}
    log.info("\n  workers    samples/s   of the device's estimated rate")
    for workers in sorted({current, *(request.workers or [0, *(2**power for power in range(cores.bit_length()))])}):
        if (rate := measure(workers)) is not None:
            rates[workers] = rate
            log.info(
                "  %7d %12s   %s",
                workers,
                f"{rate:,.0f}",
                f"{rate / wanted:,.0%}" + "  (as set now)" * (workers == current),
            )
    starves, most = rates[current] < wanted, max(rates)
    enough = [workers for workers, rate in rates.items() if rate >= wanted]
    needed = current if not starves else min(enough, default=math.ceil(wanted / (rates[most] / max(most, 1))))
    per_node = request.cpus_per_node or cores
    if as_tasks:
        sbatch = f"--nodes={math.ceil((needed + 1) / per_node)} --ntasks={needed + 1} --cpus-per-task=1"
    else:
        sbatch = f"--nodes=1 --ntasks=1 --cpus-per-task={needed + 1}"

    if starves:
        log.info(
            "\nThe device would starve: it would wait for input %.0f%% of the time.",
            100 * (1 - rates[current] / wanted),
        )
        how = "start that many tasks beside the chief" if as_tasks else "set the loader's num_workers"
        log.info(
            "%s would feed it%s: %s.",
            count(needed, "worker"),
            "" if enough else ", if the rate grows in step (an estimate)",
            how,
        )
        if not as_tasks and needed >= per_node:
            log.info("That is more than this node's %d cores; making shards ahead of time is the other way.", per_node)
    else:
        log.info("\nThe input keeps up with the device, with %s.", count(needed, "worker"))
    log.info("  sbatch %s", sbatch)
    result = {
        "device_samples_per_sec": wanted,
        "samples_per_sec": rates,
        "starves": starves,
        "workers": needed,
        "sbatch": sbatch,
    }
    write_json(model_dir / "input_analysis.json", result)
