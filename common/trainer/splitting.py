"""The pieces that the host cuts a batch into: keeping them across a resume, and saying what they change."""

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
    return "as first released" if stored is None else stored or sys.maxsize


def explain_split(run: Run, workload: Workload, compiled: Compiled) -> None:
    """For the training step, which is the first that was compiled."""
    rows = compiled.limits[0]
    if rows and rows != workload.asked_limit:
        log.info("The emulator runs each batch in pieces of %s, and sums their gradients.", count(rows, "row"))
        if workload.micro_batch_size == "disable":
            log.warning(
                "micro_batch_size is disable, but the whole batch does not fit in the memory here. The result is the "
                "same only if each row's loss is independent of the other rows."
            )
    if rows and isinstance(workload.earlier_rows, int) and rows < min(workload.earlier_rows, _batch_size(compiled)):
        log.warning(
            "The run took more rows at once before, which do not fit in the memory here. From now on its dropout draws "
            "and its rounding differ from those of a run that had not been moved."
        )
    is_split = rows or run.device.ranks.size > 1
    if is_split and any(isinstance(module, BatchNormBase) for module in run.model.modules()):
        log.warning(
            "The batch is split, so BatchNorm sees each part alone and the result differs from a whole batch's."
        )


def _batch_size(compiled: Compiled) -> int:
    return compiled.report.batch_size if compiled.report else 0
