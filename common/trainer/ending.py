"""Where a training run ends, and what it returns if it has ended already."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from modelzoo.common.checkpoints import Checkpoint
from modelzoo.common.trainer import changes
from modelzoo.common.trainer.inputs import Inputs
from modelzoo.common.trainer.results import Results, recorded_evaluation, without_nan
from modelzoo.common.trainer.run_spec import RunSpec
from modelzoo.common.trainer.starting import Start
from modelzoo.common.trainer.stream import length_of
from modelzoo.console import log
from modelzoo.errors import InputError, MissingData
from modelzoo.files import write_json

# metrics.jsonl also takes what `--mode eval` finds on other data, so a run's own result has a file of its own.
FINAL_EVALUATION = "final_evaluation.json"


def last_step(spec: RunSpec, start: Start, inputs: Callable[[], Inputs]) -> int:
    """The earliest end that the params name. The loaders are opened only to count epochs."""
    config, ends = spec.config, [spec.config.max_steps]
    if config.num_epochs:
        training = inputs().training
        assert training and spec.recipe
        batches = config.steps_per_epoch or length_of(training.loader)
        if batches is None:
            raise InputError("num_epochs needs a loader with a length. Set steps_per_epoch, or use max_steps.")
        ends.append(max(1, config.num_epochs * (batches // spec.recipe.config.grad_accum_steps)))
    if config.num_steps:
        ends.append(_end_of_cut_run(spec, start, inputs) or start.step + config.num_steps)
    return min(filter(None, ends))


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


def finished_results(spec: RunSpec, start: Start, seed: int, last: int, inputs: Callable[[], Inputs]) -> Results | None:
    """The results of a run that has nothing left to do, or None if it has a step or an evaluation left."""
    checkpoint = start.resumed
    if not checkpoint or start.step < last:
        return None
    changed = changes.changed_params(checkpoint, spec.saved_params(seed))
    metrics: dict[str, float] | None = {}
    if start.is_in(spec.model_dir):
        opened = None
        if checkpoint.state("run", "data"):
            with suppress(MissingData):
                opened = inputs()
        changes.refuse_other_run(
            spec, checkpoint, changed, bool(opened and changes.data_has_changed(checkpoint, opened))
        )
        metrics = _final_evaluation(spec, checkpoint, opened)
        is_owed = metrics is None or checkpoint.state("run", "evaluation") == "owed"
        if is_owed and _wants_evaluation(spec, start) and inputs().evaluation:
            return None

    if changed:
        log.info(
            "These params differ from the finished run's, and change none of its results:%s", changes.listed(changed)
        )
    log.info("Nothing to do: %s is at step %d of %d. Raise --max_steps to train on.", checkpoint.path, start.step, last)
    return Results(spec.model_dir, start.step, metrics=metrics or {}, checkpoint=checkpoint.path)


def write_final_evaluation(spec: RunSpec, inputs: Inputs, step: int, metrics: dict[str, float]) -> None:
    content = {"step": step, "params": _evaluation_params(spec.resolved), "data": inputs.evaluation_fingerprints}
    write_json(spec.model_dir / FINAL_EVALUATION, content | {"metrics": without_nan(metrics)})


def _final_evaluation(spec: RunSpec, checkpoint: Checkpoint, inputs: Inputs | None) -> dict[str, float] | None:
    """What training found at this checkpoint, if it evaluated as today's params would."""
    wanted = _evaluation_params(spec.resolved)
    if "data" not in checkpoint.state_by_key("run") and not (spec.model_dir / FINAL_EVALUATION).exists():
        # The first release wrote neither.
        same = _evaluation_params(checkpoint.params) == wanted
        return recorded_evaluation(spec.model_dir, checkpoint.step) if same else None
    stored = _read(spec.model_dir / FINAL_EVALUATION)
    same_data = not (inputs and inputs.evaluation) or stored.get("data") == inputs.evaluation_fingerprints
    is_current = stored.get("step") == checkpoint.step and stored.get("params") == wanted and same_data
    return stored.get("metrics") if is_current else None


def _evaluation_params(params: Any) -> dict[str, Any]:
    chosen = {"eval_input": params.get("eval_input"), "eval_steps": params["runconfig"].get("eval_steps")}
    return json.loads(json.dumps(chosen))  # as it reads back from the file


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_text()))
    except (FileNotFoundError, ValueError, TypeError):  # then the evaluation is simply run again
        return {}
