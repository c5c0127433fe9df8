"""Everything that makes a resumed run the same run: into a checkpoint, and out of it."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

from torch import Tensor

from modelzoo.common.checkpoints import Checkpoint, file, masks
from modelzoo.common.checkpoints.weights import layout_of, load_weights, some, stored_layout
from modelzoo.common.mdl_file import checkpoint_path
from modelzoo.common.trainer import saving
from modelzoo.common.trainer.callbacks import Callback, callback_names
from modelzoo.common.trainer.edits import Edits, reshaped_by_callbacks
from modelzoo.common.trainer.optimization import CALLBACKS_OWN, Optimization
from modelzoo.common.trainer.run import Loaded, Run
from modelzoo.common.trainer.sparsity import SparseTraining
from modelzoo.common.trainer.splitting import ROWS_AT_ONCE
from modelzoo.common.trainer.state import CallbackStates, OptimizerState, RandomState, Stateful
from modelzoo.console import log
from modelzoo.errors import Diverged, InputError

# Whether callbacks have seen the evaluation at a checkpoint's step; None if there is none for them to see.
EvaluationStatus = Literal["owed", "seen"] | None


class Checkpointing:
    """Saves and restores a run's `Stateful` parts.

    Restoring takes two calls, either side of `on_train_start`: callbacks get their own state before it, but the
    optimizer or the scheduler that they make in it can be given theirs only afterwards.
    """

    def __init__(
        self,
        run: Run,
        loaded: Loaded,
        optimization: Optimization,
        callbacks: Sequence[Callback],
        others: dict[str, Stateful],
        sparse: SparseTraining | None,
    ) -> None:
        self.run, self.info, self.optimization, self.callbacks = run, loaded.info, optimization, callbacks
        self.lora, self.sparse = loaded.lora, sparse
        self.base = loaded.lora.base if loaded.lora else None
        self.source = run.start.source if isinstance(run.start.source, Checkpoint) else None
        stored_names = self.source.state("run", "callbacks") if self.source else None
        self.callback_states = CallbackStates(callbacks, stored_names)
        self.parts: dict[str, Stateful] = {
            "optimizer": OptimizerState(optimization, run.device),
            **others,
            "random": RandomState(run.device),
            "callbacks": self.callback_states,
        }
        self.edits = Edits(optimization, callbacks)
        self.newest = run.start.resumed.path if run.start.resumed else None
        self.rows_at_once: int | None = None  # in each piece of a batch; None is the whole batch

    def _takes(self, key: str) -> bool:
        return self.source is not None and key in self.run.start.states

    def restore(self) -> None:
        """The weights are loaded already."""
        if self.source is None:
            return
        for key, part in self.parts.items():
            if key != "optimizer" and self._takes(key):
                part.load_state_dict(self.source.state(key))
        if self._takes("optimizer") and not self.source.state("run", "optimizer").startswith(CALLBACKS_OWN):
            self._restore_optimizer(self.source)

    def restore_callbacks_work(self) -> None:
        """Call this after `on_train_start`."""
        source = self.source
        if source and self.run.start.resumed and self._takes("model") and reshaped_by_callbacks(source):
            self._load_callbacks_weights(source)
        if source and self._takes("optimizer"):
            self._check_callbacks_optimizer(source)
        self.edits.note_start(source.state("run", "edits") if source and self._takes("callbacks") else None)
        if source and self._takes("optimizer") and source.state("run", "optimizer") == self.optimization.name:
            self._restore_optimizer(source)

    def _load_callbacks_weights(self, source: Checkpoint) -> None:
        stored, present = stored_layout(source), layout_of(self.run.model)
        if differing := [name for name in stored | present if stored.get(name) != present.get(name)]:
            raise InputError(
                f"A callback had added, renamed, replaced or tied weights in {source.path}, and this run's model "
                f"differs in {some(differing)}. Make the same change in on_train_start, also when trainer.step is above 0."
            )
        load_weights(self.run.model, self.run.open_weights(source), self.run.device.weights.write)

    def _check_callbacks_optimizer(self, source: Checkpoint) -> None:
        stored, name = source.state("run", "optimizer"), self.optimization.name
        if stored == name:
            return
        if stored.startswith(CALLBACKS_OWN):
            raise InputError(
                f"{source.path} was trained with {stored}, and this run has {name}. Have the callback set "
                "trainer.optimizer in on_train_start, also when trainer.step is above 0."
            )
        log.warning("%s holds the state of %s, so %s starts without any.", source.path, stored, name)

    def _restore_optimizer(self, source: Checkpoint) -> None:
        if (stored := source.state("run", "optimizer")) != self.optimization.name:
            raise InputError(
                f"{source.path} was trained with {stored}, and the params ask for {self.optimization.name}. To change "
                "it, start a new run: --checkpoint_path with --load_checkpoint_states model, in another --model_dir."
            )
        self.parts["optimizer"].load_state_dict(source.state_by_key("optimizer"))

    def check_savable(self) -> None:
        """Refuse state that a checkpoint cannot hold now, and not after the training that it would lose."""
        states: dict[str, Callable[[], Any]] = {
            "the model": lambda: self.run.model.state_dict(keep_vars=True),
            "the training loader": self.parts["dataloader"].state_dict,
            "a callback's scheduler": self.edits.state_dict,
        }
        for owner, state in states.items():
            file.check_storable(state(), owner)
        self.callback_states.state_dict()
        # Any other failure may be of a callback that has no state until its first step, so that waits for the save.
        if isinstance(self.callback_states.failure, InputError):
            raise self.callback_states.failure

    def save(self, step: int, last_step: int, evaluation: EvaluationStatus, advice: Callable[[], str]) -> Path:
        """Write the step's checkpoint, or write it again. `advice` is for a weight that is not finite."""
        run, config = self.run, self.run.spec.config
        path = checkpoint_path(run.spec.model_dir, step)

        def check_weight(name: str, value: Tensor) -> None:
            if config.check_loss_values and value.numel() and not all(end.isfinite() for end in value.aminmax()):
                raise Diverged(f"{name} is not finite after step {step}, so nothing was saved. {advice()}")

        if run.device.ranks.leads and not self.is_saved(step):
            saving.set_aside_damaged(path)
        self._check_base()
        saving.write_checkpoint(run.device, self._state(step, last_step, evaluation), self.base, path, check_weight)
        self.newest = path
        if failure := self.callback_states.failure:
            log.warning("%s was written without the state of one callback.", path)
            raise failure
        if self.callbacks:
            saving.check_replicas_agree(run.device, path)
        if run.device.ranks.leads and config.max_checkpoints:
            saving.prune(path, config.max_checkpoints)
        return path

    def _check_base(self) -> None:
        """The frozen weights are still in memory, so nothing is lost if their files have gone."""
        ranks = self.run.device.ranks
        if self.base and ranks.max(int(ranks.leads and not self.base.is_as_found)):
            log.warning(
                "The LoRA base %s has gone or changed, so from now on each checkpoint holds the whole model.",
                self.base.location,
            )
            self.base = None

    def save_again_if_changed(
        self, step: int, last_step: int, evaluation: EvaluationStatus, advice: Callable[[], str]
    ) -> None:
        """For after a hook that was called with the checkpoint already written."""
        path = checkpoint_path(self.run.spec.model_dir, step)
        if saving.is_out_of_date(self.run.device, self._state(step, last_step, evaluation), self.base, path):
            self.save(step, last_step, evaluation, advice)

    def is_saved(self, step: int) -> bool:
        path = checkpoint_path(self.run.spec.model_dir, step)
        return self.newest is not None and self.newest.resolve() == path.resolve()

    def _state(self, step: int, last_step: int, evaluation: EvaluationStatus) -> dict[str, Any]:
        run = self.run
        run.device.sync()
        return {
            "global_step": step,
            "params": run.saved_params,
            "assets": file.pack_assets(self.info.assets),
            "run": {
                "origin": run.start.origin,
                "last_step": last_step,
                "optimizer": self.optimization.name,
                "code": type(run.model).__module__,
                "class": run.spec.model.class_name,
                "data": run.inputs.training_fingerprints,
                "evaluation": evaluation,
                ROWS_AT_ONCE: self.rows_at_once or 0,
                "callbacks": callback_names(self.callbacks),
                "edits": self.edits.state_dict(),
                **({"lora": self.lora.state_dict()} if self.lora else {}),
            },
            **{key: part.state_dict() for key, part in self.parts.items()},
            **({masks.STATE: self.sparse.state_dict()} if self.sparse else {}),
        }
