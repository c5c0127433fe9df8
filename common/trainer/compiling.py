"""Telling the device which steps a run will take, and publishing what it says of them."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace

import torch

from modelzoo.common.plan_request import PlanRequest
from modelzoo.common.planning import Subject, plan
from modelzoo.common.trainer.batches import Batch, count_shape, weighted_loss
from modelzoo.common.trainer.blame import with_params_keys
from modelzoo.common.trainer.ending import steps_in_epochs
from modelzoo.common.trainer.inputs import Input
from modelzoo.common.trainer.results import Results
from modelzoo.common.trainer.run import Run
from modelzoo.common.trainer.splitting import earlier_rows
from modelzoo.common.trainer.stream import BatchStream, length_of, short_last_batch
from modelzoo.device import Compiled, PlanCache, Report, Workload, publish_report
from modelzoo.device.emulator.compiler.estimate import RunLength


def workload(run: Run, source: Input, first_batch: Callable[[], Batch]) -> Workload:
    """The step for one loader. Only a device that compiles ahead asks for `first_batch`."""
    training = source is run.inputs.training

    def example() -> tuple[object, torch.Tensor]:
        batch = first_batch()
        return batch.data, torch.ones(count_shape(run.offer.loss_count, batch))

    short_batch = short_last_batch(source.loader) if training else None
    earlier = earlier_rows(run) if training else None
    zeros = run.sparsity.mean_shares(run.model, _run_length(run).steps) if training and run.sparsity else {}
    return Workload(
        weighted_loss,
        example,
        training,
        source.section.micro_batch_size,
        short_batch,
        earlier_rows=earlier,
        zeros=zeros,
    )


def compile_workloads(run: Run, workloads: Sequence[Workload]) -> Compiled:
    """Raises `RunError`, after writing the report, if the model does not compile."""
    config = run.spec.config
    compiled = run.device.compile(workloads, validate_only=config.validate_only, cache=PlanCache(config.compile_dir))
    if compiled.report is None:
        return compiled
    report = _with_params(compiled.report, run)
    publish_report(report, run.spec.model_dir, brief=not run.spec.compiles_only)
    return compiled._replace(report=report)


def _with_params(report: Report, run: Run) -> Report:
    """Add what only the params know: the keys behind the findings, and the length of the job."""
    return replace(with_params_keys(report, run.spec), length=_run_length(run))


def _run_length(run: Run) -> RunLength:
    """Of the job that the params describe, from its first step. Its steps are unknown if an epoch's are."""
    config, recipe, training = run.spec.config, run.spec.recipe, run.inputs.training
    if not recipe or not training:
        return RunLength()
    batches_per_step, ends = recipe.config.grad_accum_steps, [config.max_steps, config.num_steps]
    if config.num_epochs:
        batches = config.steps_per_epoch or (length_of(training.loader) if training.has_data else None)
        if batches is None:
            return RunLength(None, batches_per_step, config.checkpoint_steps)
        ends.append(steps_in_epochs(run.spec, batches))
    return RunLength(min(filter(None, ends), default=None), batches_per_step, config.checkpoint_steps)


def example_workload(run: Run, source: Input) -> Workload:
    """For a run that only compiles."""
    with closing(BatchStream(source.loader, run.seed, run.device.ranks)) as stream:
        batch = stream.next()
    return workload(run, source, lambda: batch)


def compile_only(run: Run) -> Results:
    """For `--validate_only` and `--compile_only`, whose model has no weights and whose data need not exist."""
    run.model.train()
    report = compile_workloads(run, [example_workload(run, source) for source in run.inputs]).report
    assert report is not None
    return Results(run.spec.model_dir, report=report.to_dict())


def plan_only(run: Run, request: PlanRequest) -> Results:
    """For `modelzoo plan`: capture the training step once, and plan it for each row."""
    assert run.inputs.training is not None
    config = run.spec.config
    run.model.train()
    compiled = run.device.compile([example_workload(run, run.inputs.training)], validate_only=True)
    assert compiled.report is not None
    other_ends = tuple(key for key in ("num_steps", "num_epochs") if getattr(config, key))
    subject = Subject(
        compiled.programs[0], _with_params(compiled.report, run), config.system, other_ends, run.model, run.sparsity
    )
    plan(request, subject, run.spec.model_dir)
    return Results(run.spec.model_dir)
