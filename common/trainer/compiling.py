"""Telling the device which steps a run will take, and publishing what it says of them."""

from collections.abc import Callable, Sequence
from contextlib import closing

import torch

from modelzoo.common.trainer.batches import Batch, count_shape, weighted_loss
from modelzoo.common.trainer.inputs import Input
from modelzoo.common.trainer.results import Results
from modelzoo.common.trainer.run import Run
from modelzoo.common.trainer.stream import BatchStream, short_last_batch
from modelzoo.device import Compiled, PlanCache, Workload, publish_report


def workload(run: Run, source: Input, first_batch: Callable[[], Batch]) -> Workload:
    """The step for one loader. Only a device that compiles ahead asks for `first_batch`."""
    training = source is run.inputs.training

    def example() -> tuple[object, torch.Tensor]:
        batch = first_batch()
        return batch.data, torch.ones(count_shape(run.offer.loss_count, batch))

    short_batch = short_last_batch(source.loader) if training else None
    return Workload(weighted_loss, example, training, source.section.micro_batch_size, short_batch)


def compile_workloads(run: Run, workloads: Sequence[Workload]) -> Compiled:
    """Raises `RunError`, after writing the report, if the model does not compile."""
    config = run.spec.config
    compiled = run.device.compile(workloads, validate_only=config.validate_only, cache=PlanCache(config.compile_dir))
    if compiled.report is not None:
        publish_report(compiled.report, run.spec.model_dir, brief=not run.spec.compiles_only)
    return compiled


def compile_only(run: Run) -> Results:
    """For `--validate_only` and `--compile_only`, whose model has no weights and whose data need not exist."""

    def first_batch_of(source: Input) -> Callable[[], Batch]:
        with closing(BatchStream(source.loader, run.seed, run.device.ranks)) as stream:
            batch = stream.next()
        return lambda: batch

    run.model.train()
    report = compile_workloads(run, [workload(run, source, first_batch_of(source)) for source in run.inputs]).report
    assert report is not None
    return Results(run.spec.model_dir, report=report.to_dict())
