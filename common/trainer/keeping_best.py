"""`keep_best` and `early_stopping_patience` during a run."""

from collections.abc import Callable

from modelzoo.common.best import Evaluation, Goal, Standing
from modelzoo.common.mdl_file import checkpoint_path
from modelzoo.common.trainer import saving
from modelzoo.common.trainer.changes import ONLY_SPEED
from modelzoo.common.trainer.inputs import Inputs
from modelzoo.common.trainer.results import without_nan
from modelzoo.common.trainer.run import Run
from modelzoo.common.trainer.run_spec import RunSpec
from modelzoo.common.trainer.starting import Start
from modelzoo.console import log
from modelzoo.errors import InputError, count, suggest
from modelzoo.files import as_read_back


def _basis(spec: RunSpec, inputs: Inputs) -> object:
    """All that decides which samples an evaluation sees."""
    fingerprints, steps = inputs.evaluation_fingerprints, spec.config.eval_steps
    ignored = {*ONLY_SPEED, *(["data_dir"] if fingerprints else []), *([] if steps else ["batch_size"])}
    given = spec.resolved.get("eval_input") or {}
    sections = [
        {key: value for key, value in section.items() if key not in ignored}
        for section in (given if isinstance(given, list) else [given])
    ]
    return as_read_back([fingerprints, steps, sections])


def has_stopped_early(spec: RunSpec, start: Start, inputs: Callable[[], Inputs]) -> bool:
    """Whether the folder's run ran out of today's patience at the step that it would go on from."""
    patience = spec.config.early_stopping_patience
    standing = Standing.read(spec.model_dir) if patience and start.is_in(spec.model_dir) else None
    if not (patience and standing and standing.evaluations and standing.goal == spec.config.goal):
        return False
    is_exhausted = standing.evaluations[-1].step == start.step and standing.waited >= patience
    return is_exhausted and standing.basis == _basis(spec, inputs())


class BestKeeper:
    """Follows the evaluations. Every rank gets the same metrics, and so comes to the same decisions."""

    def __init__(self, run: Run) -> None:
        self.model_dir, self.config, self.leads = run.spec.model_dir, run.spec.config, run.device.ranks.leads
        self.goal = self.config.goal if run.inputs.evaluation else None
        every = self.config.eval_frequency  # the integer 1 is every step
        if self.config.goal and not self.goal:
            log.warning("This run does not evaluate, so keep_best and early_stopping_patience have no effect.")
        elif self.config.early_stopping_patience and isinstance(every, float) and every == 1:
            log.warning("The run evaluates only at its end, so it cannot stop early. Set runconfig.eval_frequency.")
        self._stored = Standing.read(self.model_dir)
        run.device.ranks.wait()  # all have read it before the first writes
        self.standing = Standing(self.goal or Goal("loss", "min"), _basis(run.spec, run.inputs))

    def start_at(self, step: int) -> None:
        """Forget the evaluations after `step`, which a killed attempt made and this one will make again."""
        if (stored := self._stored) is None:
            return
        stored.evaluations = [one for one in stored.evaluations if one.step <= step]
        if self.leads:
            stored.write(self.model_dir)
            self._delete_former_bests(stored, step)
        if (stored.goal, stored.basis) == (self.standing.goal, self.standing.basis):
            self.standing = stored

    def _replace_other_search(self) -> None:
        """Only once the new metric has been found, so that a misspelt one loses nothing."""
        stored, self._stored = self._stored, None
        if stored and stored is not self.standing and self.leads and (former := stored.best_checkpoint(self.model_dir)):
            saving.protect_from_pruning(former, f"was the best by {stored.goal.metric}")
            log.warning(
                "The metric or the evaluation data has changed, so the best is sought afresh. %s stays.", former
            )

    def lacks(self, step: int) -> bool:
        return bool(self.goal) and all(one.step != step for one in self.standing.evaluations)

    @property
    def is_exhausted(self) -> bool:
        patience = self.config.early_stopping_patience
        return bool(self.goal and patience and self.standing.waited >= patience)

    def observe(self, step: int, metrics: dict[str, float], is_saved: bool, save: Callable[[], None]) -> None:
        """Note an evaluation, and `save` its step if that is the best so far or the last."""
        if not self.goal:
            return
        if (name := self.goal.name_among(metrics)) is None:
            save()
            raise InputError(
                f"runconfig.keep_best: the evaluation has no metric {self.goal.metric!r}. "
                f"{suggest(self.goal.metric, metrics)} Step {step} is saved, so the run can carry on."
            )
        self._replace_other_search()
        value = without_nan(metrics)[name]
        earlier = [one for one in self.standing.evaluations if one.step != step]
        self.standing.evaluations = [*earlier, Evaluation(step, value, is_extra=not is_saved)]
        if self.leads:
            self.standing.write(self.model_dir)
        is_best = self.standing.waited == 0
        if is_best or self.is_exhausted:
            save()
        if is_best and self.leads:
            self._delete_former_bests(self.standing, step)
        if self.is_exhausted:
            log.info("Stopping early: %s has not improved in %s.", name, count(self.standing.waited, "evaluation"))

    def _delete_former_bests(self, standing: Standing, step: int) -> None:
        newest, best = checkpoint_path(self.model_dir, step), standing.best_checkpoint(self.model_dir)
        for path in standing.extra_checkpoints(self.model_dir) - {newest, best}:
            saving.delete_unless_protected(path)
        if self.config.max_checkpoints and newest.is_file():  # a callback may have moved it
            saving.prune(newest, self.config.max_checkpoints)

    def note_regular_save(self, step: int) -> None:
        """A checkpoint that the user would have had anyway is not ours to delete."""
        last = self.standing.evaluations[-1] if self.standing.evaluations else None
        if self.goal and last and last.step == step and last.is_extra:
            self.standing.evaluations[-1] = last._replace(is_extra=False)
            if self.leads:
                self.standing.write(self.model_dir)

    def report(self) -> None:
        if self.goal and (ranked := self.standing.ranked()):
            step, value, _ = ranked[0]
            log.info("The best %s is %.5g, at step %d: %s", self.goal.metric, value, step, self.model_dir / "best")
