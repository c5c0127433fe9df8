"""Where a training run ends, and what it returns if it has ended already."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from modelzoo.common.checkpoints import Checkpoint
from modelzoo.common.trainer import changes
from modelzoo.common.trainer.callbacks import Callback, callback_names
from modelzoo.common.trainer.inputs import Inputs
from modelzoo.common.trainer.results import Results, recorded_evaluation, without_nan
from modelzoo.common.trainer.run_spec import RunSpec
from modelzoo.common.trainer.starting import Start
from modelzoo.common.trainer.stream import length_of
from modelzoo.console import log
from modelzoo.errors import InputError, MissingData
from modelzoo.files import as_read_back, write_json

# metrics.jsonl also takes what `--mode eval` finds on other data, so a run's own result has a file of its own.
LAST_EVALUATION = "last_evaluation.json"


def last_step(spec: RunSpec, start: Start, inputs: Callable[[], Inputs]) -> int:
    """The earliest end that the params name. The loaders are opened only to count epochs."""
    config, ends = spec.config, [spec.config.max_steps]
    if config.num_epochs:
        training = inputs().training
        assert training
        batches = config.steps_per_epoch or length_of(training.loader)
        if batches is None:
            raise InputError("num_epochs needs a loader with a length. Set steps_per_epoch, or use max_steps.")
        ends.append(steps_in_epochs(spec, batches))
    if config.num_steps:
        ends.append(_end_of_cut_run(spec, start, inputs) or start.step + config.num_steps)
    return min(filter(None, ends))


def steps_in_epochs(spec: RunSpec, batches_per_epoch: int) -> int:
    assert spec.config.num_epochs and spec.recipe
    return max(1, spec.config.num_epochs * (batches_per_epoch // spec.recipe.config.grad_accum_steps))


def _end_of_cut_run(spec: RunSpec, start: Start, inputs: Callable[[], Inputs]) -> int | None:
    """A run of `num_steps` that was cut short finishes its own steps and their evaluation, and adds no more."""
    if not start.resumed or start.resumed.params["runconfig"].get("num_steps") != spec.config.num_steps:
        return None
    aim = start.resumed.state("run", "last_step")
    if aim > start.step:
        return aim
    unevaluated = _wants_evaluation(spec, start) and recorded_evaluation(spec.model_dir, start.step) is None
    return aim if unevaluated and inputs().evaluation else None


def _wants_evaluation(spec: RunSpec, start: Start) -> bool:
    return spec.mode == "train_and_eval" and spec.config.eval_frequency is not None and start.is_in(spec.model_dir)


def finished_results(
    spec: RunSpec, start: Start, seed: int, last: int, inputs: Callable[[], Inputs], callbacks: Sequence[Callback]
) -> Results | None:
    """The results of a run that has nothing left to do, or None if it has a step or an evaluation left."""
    checkpoint = start.resumed
    if not checkpoint or start.step < last:
        return None
    changed = changes.changed_params(checkpoint, spec.saved_params(seed))
    metrics: dict[str, float] | None = {}
    if start.is_in(spec.model_dir):
        opened = None
        if checkpoint.state("run", "data"):  # only then is there something to compare the data with
            with suppress(MissingData):
                opened = inputs()
        changes.refuse_other_run(spec, checkpoint, changed, opened)
        metrics = _last_evaluation(spec, checkpoint, opened)
        is_owed = metrics is None or checkpoint.state("run", "evaluation") == "owed"
        if is_owed and _wants_evaluation(spec, start) and inputs().evaluation:
            return None

    if changed:
        log.info("The run finished before these params changed:%s", changes.listed(changed))
    if checkpoint.state("run", "callbacks") not in (None, callback_names(callbacks)):
        log.warning("The run finished with other callbacks. To train with these, choose another --model_dir.")
    return Results(spec.model_dir, start.step, metrics=metrics or {}, checkpoint=checkpoint.path)


class OwedEvaluation(NamedTuple):
    """Who still lacks the evaluation at the step that a run resumes from."""

    to_records: bool  # metrics.jsonl
    to_callbacks: bool


def owed_evaluation(checkpoint: Checkpoint, last: int, is_due: bool, is_recorded: bool) -> OwedEvaluation:
    """A run can stop after a checkpoint and before its evaluation, or after that and before its callbacks have seen it.

    `is_due` is whether today's params evaluate at this step, and `is_recorded` whether `metrics.jsonl` has the result.
    """
    run = checkpoint.state_by_key("run")
    if run.get("evaluation") == "owed":
        return OwedEvaluation(to_records=not is_recorded, to_callbacks=True)
    # With no step left, only an evaluation that is missing or out of date can have kept the run from being finished.
    if is_due and (not is_recorded or checkpoint.step >= last):
        return OwedEvaluation(to_records=True, to_callbacks=run.get("evaluation") != "seen")
    if "evaluation" in run or not is_recorded:
        return OwedEvaluation(to_records=False, to_callbacks=False)
    # The first release stored no status. Its regular checkpoints came before the evaluation; one for stop() came after.
    every = checkpoint.params["runconfig"].get("checkpoint_steps")
    was_regular = checkpoint.step == run["last_step"] or bool(every and checkpoint.step % every == 0)
    return OwedEvaluation(to_records=False, to_callbacks=was_regular)


def write_last_evaluation(spec: RunSpec, inputs: Inputs, step: int, metrics: dict[str, float]) -> None:
    content = {"step": step, "params": _evaluation_params(spec.resolved), "data": inputs.evaluation_fingerprints}
    write_json(spec.model_dir / LAST_EVALUATION, content | {"metrics": without_nan(metrics)})


def forget_last_evaluation(spec: RunSpec) -> None:
    """Before training on, which may reach the same step again with other weights."""
    (spec.model_dir / LAST_EVALUATION).unlink(missing_ok=True)


def _last_evaluation(spec: RunSpec, checkpoint: Checkpoint, inputs: Inputs | None) -> dict[str, float] | None:
    """What training found at this checkpoint, if it evaluated as today's params would."""
    wanted = _evaluation_params(spec.resolved)
    if "data" not in checkpoint.state_by_key("run") and not (spec.model_dir / LAST_EVALUATION).exists():
        # The first release wrote neither.
        same = _evaluation_params(checkpoint.params) == wanted
        return recorded_evaluation(spec.model_dir, checkpoint.step) if same else None
    stored = _read(spec.model_dir / LAST_EVALUATION)
    same_data = not (inputs and inputs.evaluation) or stored.get("data") == inputs.evaluation_fingerprints
    is_current = stored.get("step") == checkpoint.step and stored.get("params") == wanted and same_data
    return stored.get("metrics") if is_current else None


def _evaluation_params(params: Mapping[str, Any]) -> dict[str, Any]:
    chosen = {"eval_input": params.get("eval_input"), "eval_steps": params["runconfig"].get("eval_steps")}
    return as_read_back(chosen)


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_text()))
    except (FileNotFoundError, ValueError, TypeError):  # then the evaluation is simply run again
        return {}
