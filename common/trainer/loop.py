"""The training loop. It is the same for every model and device."""

import math
import signal
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from modelzoo.common.pytorch import summaries
from modelzoo.common.trainer import randomness
from modelzoo.common.trainer.batches import Batch, split, weigh, weighted_loss
from modelzoo.common.trainer.callbacks import Callback, listeners
from modelzoo.common.trainer.checkpointing import Checkpointing, EvaluationStatus
from modelzoo.common.trainer.compiling import workload
from modelzoo.common.trainer.ending import forget_last_evaluation, owed_evaluation, write_last_evaluation
from modelzoo.common.trainer.evaluation import Evaluator, summed_metrics
from modelzoo.common.trainer.keeping_best import BestKeeper
from modelzoo.common.trainer.optimization import Optimization
from modelzoo.common.trainer.profile import Profile
from modelzoo.common.trainer.reporter import Interval, Reporter
from modelzoo.common.trainer.results import recorded_evaluation
from modelzoo.common.trainer.run import Loaded, Run
from modelzoo.common.trainer.signals import stop_requests
from modelzoo.common.trainer.sparsity import SparseTraining, check_stored_masks
from modelzoo.common.trainer.splitting import halved
from modelzoo.common.trainer.state import Stateful
from modelzoo.common.trainer.stream import BatchStream
from modelzoo.console import log, progress
from modelzoo.device import Workload
from modelzoo.device.host import discarding_host_calls
from modelzoo.errors import Diverged, InputError, RunError


class Trainer:
    """Takes a built run from its first step to its last: it updates, logs, saves and evaluates, and calls the callbacks.

    `fit` is the whole loop and `train_step` one update. The arithmetic is the `Stepper`'s, on whichever device.
    Callbacks see this object through the protocol `Training`.
    """

    def __init__(
        self,
        run: Run,
        loaded: Loaded,
        reporter: Reporter,
        evaluator: Evaluator,
        callbacks: Sequence[Callback],
        last_step: int,
    ) -> None:
        assert run.spec.recipe and run.inputs.training
        self.run, self.reporter, self.evaluator, self.callbacks = run, reporter, evaluator, callbacks
        self.config, self.recipe, self.device = run.spec.config, run.spec.recipe, run.device
        self._step, self.last_step = run.start.step, last_step
        self.micro_batch_size: int | None = None  # the device's compile decides it
        self.signal: int | None = None  # the one that stopped the run

        self.model.train()
        self.source = run.inputs.training
        self.stream = BatchStream(
            self.source.loader, run.seed, self.device.ranks, self.config.steps_per_epoch, self.device.asynchronous
        )
        self.optimization = Optimization(self.device, self.recipe, run.offer.rate_groups, run.sparsity)
        self.stepper = self.optimization.stepper
        check_stored_masks(run, loaded.source)
        self.sparse = SparseTraining(run, self.stepper, loaded.source, last_step) if run.sparsity else None
        others: dict[str, Stateful] = {"grad_scaler": self.stepper.loss_scale, "dataloader": self.stream}
        self.checkpointing = Checkpointing(run, loaded, self.optimization, callbacks, others, self.sparse)
        self.checkpointing.restore()
        self.best = BestKeeper(run)
        self.profile = Profile(run.spec.model_dir, self.config.profile and self.device.ranks.leads)

        self._stopping = False
        self._hooks_have_run = False  # since the last step
        self._evaluation: EvaluationStatus = None  # of this step
        self._unchecked_losses: list[tuple[int, Tensor]] = []
        self._interval = Interval()  # since the last log line

    @property
    def step(self) -> int:
        """The updates done so far."""
        if self.device.is_capturing:
            raise RunError(
                f"The model or one of its hooks reads trainer.step, which {self.device.name} would fix at its present "
                "value. Set an attribute or a buffer of the model in on_step_end, and read that."
            )
        return self._step

    @property
    def model(self) -> nn.Module:
        return self.device.model

    @model.setter
    def model(self, model: nn.Module) -> None:
        if model is not self.device.model:
            raise InputError("A callback cannot replace trainer.model. Change its modules, or wrap it in model_fn.")

    @property
    def optimizer(self) -> Optimizer:
        return self.stepper.optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Optimizer) -> None:
        self.stepper.optimizer = optimizer

    @property
    def checkpoint(self) -> Path | None:
        return self.checkpointing.newest

    def stop(self) -> None:
        """Save and end the run after this step."""
        self._stopping = True

    def workload(self) -> Workload:
        return workload(self.run, self.source, self.stream.peek)

    def fit(self) -> None:
        config = self.config
        # Before signals are put off, since this may wait for a busy server.
        self.stepper.start(host_access_follows=bool(self.callbacks))
        with (
            stop_requests() as requests,
            closing(self.stream),
            closing(self.profile),
            progress("train", self.last_step, self.step) as show,
        ):
            self._begin()
            if config.save_initial_checkpoint and not self.run.start.resumed:
                self.save()
            self._make_up_evaluation(requests)
            self._agree_on_stop(requests)
            while self.step < self.last_step and not self._stopping:
                began = time.perf_counter()
                logs = self._is_due(self.step + 1, config.log_steps)
                with self.profile.phase("data"):
                    batches = [self.stream.next() for _ in range(self.recipe.config.grad_accum_steps)]
                with summaries.collecting(logs) as collected:
                    loss, values = self.train_step(batches)
                self._step += 1
                self._check_loss(loss, wait=logs)
                if logs:
                    float(loss)  # wait for a GPU, or the rate would be that of queueing its work
                self._interval.add_step(batches, time.perf_counter() - began)
                if logs:
                    self.log(loss, values, collected)
                if listeners(self.callbacks, "on_step_end"):
                    self._notify("on_step_end", self.device.ranks.sum(loss))
                self.profile.step()
                show(self.step, f"step {self.step}/{self.last_step}")

                self._agree_on_stop(requests)
                evaluates = self._evaluation_is_due()
                self._evaluation = "owed" if evaluates and listeners(self.callbacks, "on_eval_end") else None
                # Saving comes first, so that a failure in evaluation costs no training.
                if self._is_due(self.step, config.checkpoint_steps):
                    self.save()
                    self._agree_on_stop(requests)
                if evaluates and not self.signal:
                    self.evaluate(requests)
                    if self.best.is_exhausted and not logs:  # this has turned out to be the last step
                        self.log(loss, values, collected)
            if self._stopping and self.step > self.run.start.step:
                self.save()
                self.best.note_regular_save(self.step)
        self._end()

    def train_step(self, batches: list[Batch]) -> tuple[Tensor, dict[str, Tensor]]:
        """One update. Returns this rank's part of the loss, and other values worth logging."""
        if self._hooks_have_run:
            self.optimization.adopt_new_weights()
            self._hooks_have_run = False
        self.optimization.set_rates(self.step)

        with self.profile.phase("forward and backward"):
            while (loss := self._accumulate(batches)) is None:
                self.model.zero_grad()
                self.optimizer.zero_grad()

        with self.profile.phase("optimizer"):
            edits_gradients = listeners(self.callbacks, "on_before_update")
            update = self.stepper.update((lambda: self._notify("on_before_update")) if edits_gradients else None)
        return loss, self.optimization.values_to_log(update)

    def _accumulate(self, batches: list[Batch]) -> Tensor | None:
        """Sum the pieces' gradients, and return the loss. None if a GPU ran out of memory and the pieces were halved."""
        loss = torch.zeros((), device=self.device.host)
        pieces = weigh(self.run.offer.loss_count, split(batches, self.micro_batch_size), self.device.ranks)
        try:
            for number, (piece, share) in enumerate(pieces, 1):
                with discarding_host_calls(not piece.rows):
                    part = self.stepper.accumulate(weighted_loss, (piece.data, share), last=number == len(pieces))
                if piece.rows:
                    loss = loss + part
        except torch.OutOfMemoryError:
            if (rows := halved(self.run, max(piece.rows for piece, _ in pieces))) is None:
                raise
            self.micro_batch_size = self.checkpointing.rows_at_once = rows
            return None
        return loss

    def log(self, loss: Tensor, values: dict[str, Tensor], collected: list[summaries.Summary]) -> None:
        interval, self._interval = self._interval, Interval()
        own = torch.tensor([float(loss), interval.rows, interval.tokens], dtype=torch.float64)
        total, rows, tokens = self.device.ranks.sum(own).tolist()
        rate = self.optimization.logged_rate(self.step - 1)
        numbers = {"loss": total, "lr": rate, "samples_per_sec": rows / interval.seconds}
        numbers |= {name: float(value) for name, value in values.items()}
        amounts = {"samples_per_step": rows / interval.steps} | (
            {"tokens_per_step": tokens / interval.steps} if tokens else {}
        )
        details = self.device.statistics()
        if self.sparse:
            details |= self.device.updater.transform_statistics()
            numbers |= {name: details[name] for name in ("sparsity/target", "sparsity/actual")}
            self.sparse.check_actual(details)
        self._notify("on_log", self.reporter.record("train", self.step, numbers, collected, details, amounts=amounts))

    def evaluate(self, requests: list[int], records: bool = True) -> None:
        metrics = self.evaluator.evaluate(self.step, requests, records=records)
        if metrics is not None:
            self.best.observe(self.step, metrics, self.checkpointing.is_saved(self.step), self.save)
            self._stopping |= self.best.is_exhausted
        is_saved = self.checkpointing.is_saved(self.step)
        if metrics is not None and is_saved and self.device.ranks.leads:
            write_last_evaluation(self.run.spec, self.run.inputs, self.step, metrics)
        if metrics is not None and self._evaluation == "owed":
            self._notify("on_eval_end", metrics)
            self._evaluation = "seen"
            if is_saved:  # again, or a resume would lose what the callbacks have made of it
                self.checkpointing.save(self.step, self.last_step, self._evaluation, self._advice)
        self._agree_on_stop(requests)

    def save(self) -> None:
        if not self.checkpointing.is_saved(self.step):
            self._check_loss(None, wait=True)
            path = self.checkpointing.save(self.step, self.last_step, self._evaluation, self._advice)
            log.info("Saved %s", path)
            if listeners(self.callbacks, "on_checkpoint"):
                self._notify("on_checkpoint", path)
                self.checkpointing.save_again_if_changed(self.step, self.last_step, self._evaluation, self._advice)

    def _begin(self) -> None:
        self.reporter.rewind(self.step)
        self.best.start_at(self.step)
        if self.step < self.last_step and self.device.ranks.leads:
            forget_last_evaluation(self.run.spec)
        with self.stepper.host_access() if self.callbacks else nullcontext():
            with self._draws_undone_on_resume():
                self._notify("on_train_start")
            self.checkpointing.restore_callbacks_work()
        self._hooks_have_run = True
        self.checkpointing.check_savable()
        if self.optimization.ends_at_zero(self.step, self.last_step):
            log.warning(
                "The learning rate is 0 before step %d, and then nothing is learnt. Lengthen the schedule.",
                self.last_step,
            )

    def _draws_undone_on_resume(self) -> AbstractContextManager[None]:
        """The restored generators are already past what `on_train_start` drew when the run began."""
        return randomness.kept() if self.run.start.resumed else nullcontext()

    def _make_up_evaluation(self, requests: list[int]) -> None:
        resumed, model_dir = self.run.start.resumed, self.run.spec.model_dir
        if not resumed or not self.step or not self.evaluator.sets:
            return
        found = self.device.ranks.leads and recorded_evaluation(model_dir, self.step) is not None
        is_recorded = bool(self.device.ranks.max(int(found)))
        is_due = self._evaluation_is_due() and self.run.start.is_in(model_dir)
        owed = owed_evaluation(resumed, self.last_step, is_due, is_recorded)
        self._evaluation = resumed.state("run", "evaluation")
        if owed.to_callbacks and listeners(self.callbacks, "on_eval_end"):
            self._evaluation = "owed"
        if owed.to_records or self._evaluation == "owed" or (is_due and self.best.lacks(self.step)):
            self.evaluate(requests, owed.to_records)

    def _end(self) -> None:
        if not self.evaluator.sets and (metrics := summed_metrics(self.device)):  # ones that are updated in training
            shown = ", ".join(f"{name} {value:.5g}" for name, value in metrics.items())
            log.info("Metrics over the training steps: %s", shown)
            self.reporter.scalars("train", self.step, metrics)
        self.best.report()
        self._notify("on_train_end")

    def _notify(self, hook: str, *args: object) -> None:
        if methods := listeners(self.callbacks, hook):
            with self.stepper.host_access():
                for method in methods:
                    method(self, *args)
            self.optimization.notice_callbacks()
            self._hooks_have_run = True

    def _is_due(self, step: int, every: int | None) -> bool:
        return step == self.last_step or bool(every and step % every == 0)

    def _evaluation_is_due(self) -> bool:
        return bool(self.evaluator.sets) and self.config.evaluates_at(self.step, self.last_step)

    def _check_loss(self, loss: Tensor | None, wait: bool) -> None:
        """Stop on a loss that is not finite. Where reading it would stall the device, that is put off unless `wait`."""
        if self.config.check_loss_values and loss is not None:
            self._unchecked_losses.append((self.step, loss))
        if not self._unchecked_losses or (self.device.asynchronous and not wait):
            return
        steps, losses = zip(*self._unchecked_losses, strict=True)
        self._unchecked_losses = []
        for step, value in zip(steps, self.device.ranks.sum(torch.stack(losses).cpu()).tolist(), strict=True):
            if not math.isfinite(value):
                raise Diverged(f"The loss is {value} at step {step}, so the run stops. {self._advice()}")

    def _advice(self) -> str:
        kept = f"{self.checkpoint} is intact." if self.checkpoint else "No checkpoint had been written."
        fix = "Lower the learning rate, set max_gradient_norm, or look for NaN or fully masked batches in the data."
        return f"{self.device.diagnosis() or fix} {kept}"

    def _agree_on_stop(self, requests: list[int]) -> None:
        """All ranks stop at the same step, whichever of them got a signal or a callback's request."""
        number, is_asked = requests[0] if requests else 0, self._stopping
        if self.device.ranks.size > 1:
            number, is_asked = self.device.ranks.rows(torch.tensor([number, is_asked])).amax(0).tolist()
        self._stopping = bool(number or is_asked)
        if number and not self.signal:
            self.signal = number
            log.info("Got %s: saving step %d, then stopping.", signal.Signals(number).name, self.step)
