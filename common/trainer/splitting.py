"""The pieces that the host cuts a batch into: keeping them across a resume, and saying what they change."""

import math
import sys

from modelzoo.common.trainer.run import Run
from modelzoo.console import log
from modelzoo.device import Compiled, Workload
from modelzoo.device.emulator.compiler.host_split import EarlierRows
from modelzoo.device.torch_internals import BatchNormBase
from modelzoo.errors import count

ROWS_AT_ONCE = "rows_at_once"  # in a checkpoint's `run`; 0 is the whole batch


def earlier_rows(run: Run) -> EarlierRows | None:
    """None for a new run, and for one whose params now ask for other batches."""
    checkpoint = run.start.resumed
    if checkpoint is None:
        return None
    before, now = (params.get("train_input", {}) for params in (checkpoint.params, run.spec.resolved))
    if any(before.get(key) != now.get(key) for key in ("batch_size", "micro_batch_size")):
        return None
    stored = checkpoint.state("run", ROWS_AT_ONCE)
    return "not recorded" if stored is None else stored or sys.maxsize  # which is no limit


def explain_split(run: Run, workload: Workload, compiled: Compiled) -> None:
    """For the training step, which is the first that was compiled."""
    rows, earlier = compiled.limits[0], workload.earlier_rows
    if rows and rows != workload.asked_limit:
        reason = "as this run did before" if earlier in (rows, "not recorded") else "to fit in the memory here"
        if isinstance(earlier, int) and rows < earlier:
            reason += ", though it took more rows at once before"
        _warn_of_pieces(run, rows, reason)
    if rows or run.device.ranks.size > 1:
        _warn_of_batch_norm(run)


def halved(run: Run, rows: int) -> int | None:
    """The rows to try after a GPU has run out of memory. None if they are fixed, or if other ranks wait for this one."""
    assert run.inputs.training is not None
    is_automatic = run.inputs.training.section.micro_batch_size in ("auto", "explore")
    if not is_automatic or rows < 2 or run.device.name != "GPU" or run.device.ranks.size > 1:
        return None
    rows = math.ceil(rows / 2)
    _warn_of_pieces(run, rows, "since it ran out of memory with more")
    _warn_of_batch_norm(run)
    return rows


def _warn_of_pieces(run: Run, rows: int, reason: str) -> None:
    log.warning(
        "The %s runs each batch in pieces of %s, %s. That gives the whole batch's loss only if it is a mean "
        "over independent rows, or over what the model's loss_count(batch) counts, and it changes dropout's draws. "
        "To get the same pieces on any machine, set train_input.micro_batch_size to %d or less.",
        "GPU" if run.device.name == "GPU" else "emulator",
        count(rows, "row"),
        reason,
        rows,
    )


def _warn_of_batch_norm(run: Run) -> None:
    if any(isinstance(module, BatchNormBase) for module in run.model.modules()):
        log.warning(
            "The batch is split, so BatchNorm sees each part alone and the result differs from a whole batch's."
        )
