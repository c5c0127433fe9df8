"""The training loop. It is the same for every model and device."""

import signal
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from modelzoo.common.pytorch import summaries
from modelzoo.common.pytorch.optim.groups import build_optimizer
from modelzoo.common.trainer import state
from modelzoo.common.trainer.batches import Batch, split, weigh, weighted_loss
from modelzoo.common.trainer.callbacks import Callback
from modelzoo.common.trainer.evaluation import Evaluator, example_inputs, summed_metrics
from modelzoo.common.trainer.loss_scale import LossScale
from modelzoo.common.trainer.profile import Profile
from modelzoo.common.trainer.results import read_records
from modelzoo.common.trainer.session import Session
from modelzoo.common.trainer.signals import stop_requests
from modelzoo.common.trainer.stream import BatchStream, short_last_batch
from modelzoo.console import log, progress
from modelzoo.device import Workload
from modelzoo.device.host import discarding_host_calls
from modelzoo.errors import RunError


class Trainer:
    def __init__(self, session: Session, evaluator: Evaluator, callbacks: Sequence[Callback], last_step: int) -> None:
        assert session.settings.recipe is not None
        self.session, self.evaluator, self.callbacks = session, evaluator, callbacks
        self.run, self.recipe, self.device = session.settings.run, session.settings.recipe, session.device
        self.model = self.device.model
        with self.device.placing():
            self.optimizer, self.schedules = build_optimizer(self.model, self.recipe)
        self.loss_scale = LossScale(self.recipe.config, self.device)
        self.stream = BatchStream(
            session.train_loader, session.seed, self.device.ranks, self.run.steps_per_epoch, self.device.asynchronous
        )
        self.step, self.last_step = session.start.step, last_step
        self.micro_batch_size: int | None = None
        self.checkpoint = session.start.resumed.path if session.start.resumed else None
        self.signal: int | None = None
        self.profile = Profile(session.settings.model_dir, self.run.profile and self.device.ranks.leads)
        self._stopping = False
        self._unchecked: list[tuple[int, Tensor]] = []
        self._rows, self._seconds = 0, 0.0  # since the last log line
        state.restore(self, session.start)

    def fit(self) -> None:
        run, reporter = self.run, self.session.reporter
        evaluates = bool(self.session.eval_loaders)
        reporter.rewind(self.step)
        self._check_rate()
        self.model.train()
        self._notify("on_train_start")
        with (
            stop_requests() as requests,
            closing(self.stream),
            closing(self.profile),
            progress("train", self.last_step, self.step) as show,
        ):
            if run.save_initial_checkpoint and not self.session.start.resumed:
                self.save()
            if evaluates and evaluation_is_owed(self.session, self.last_step):
                self.evaluate(requests)
            while self.step < self.last_step and not self._stopping:
                began = time.perf_counter()
                is_log_step = _due(self.step + 1, run.log_steps, self.last_step)
                with self.profile.phase("data"):
                    batches = [self.stream.next() for _ in range(self.recipe.config.grad_accum_steps)]
                with summaries.collecting(is_log_step) as collected:
                    loss, extras = self.train_step(batches)
                self.step += 1
                self._check(loss, now=is_log_step)
                self._rows += sum(batch.rows for batch in batches)
                self._seconds += time.perf_counter() - began
                if is_log_step:
                    self.log(loss, extras, collected)
                self._notify("on_step_end", loss)
                self.profile.step()
                show(self.step, f"step {self.step}/{self.last_step}")

                self._heed(requests)
                # Saving comes first, so that a failure in evaluation costs no training.
                if _due(self.step, run.checkpoint_steps, self.last_step):
                    self.save()
                if evaluates and run.evaluates_at(self.step, self.last_step) and not self.signal:
                    self.evaluate(requests)
            if self._stopping and self.step > self.session.start.step:
                self.save()
        if not evaluates and (metrics := summed_metrics(self.device)):  # ones that the model updates in training
            log.info("Metrics over the training steps: %s", ", ".join(f"{k} {v:.5g}" for k, v in metrics.items()))
            reporter.scalars("train", self.step, metrics)
        self._notify("on_train_end")

    def train_step(self, batches: list[Batch]) -> tuple[Tensor, dict[str, Tensor]]:
        """One update. Returns this rank's part of the loss, and other values worth logging."""
        device, config, scale = self.device, self.recipe.config, self.loss_scale.value
        for schedule in self.schedules:
            schedule.seek(self.step)

        loss = torch.zeros((), device=device.host)
        pieces = weigh(self.model, split(batches, self.micro_batch_size), device.ranks)
        with self.profile.phase("forward and backward"):
            for number, (piece, share) in enumerate(pieces, 1):
                with discarding_host_calls(not piece.rows):
                    part = device.train(weighted_loss, (piece.data, share), scale, last=number == len(pieces))
                loss = loss + part if piece.rows else loss

        with self.profile.phase("optimizer"):
            divisor, overflowed, extras = scale, None, {}
            if config.max_gradient_norm or config.log_summaries or self.loss_scale.dynamic:
                norm = device.gradient_norm() if scale is None else device.gradient_norm() / scale
                if config.max_gradient_norm:  # clipping and unscaling are one division
                    divisor = ((norm + 1e-6) / config.max_gradient_norm).clamp(min=1) * (1 if scale is None else scale)
                if self.loss_scale.dynamic:
                    self.loss_scale.adjust(overflowed := ~norm.isfinite())
                if config.log_summaries:
                    extras["grad_norm"] = norm
            device.update(self.optimizer, divisor, config.max_gradient_value or None, skip=overflowed)
        if scale is not None and (self.loss_scale.dynamic if config.log_loss_scale is None else config.log_loss_scale):
            extras["loss_scale"] = scale
        return loss, extras

    def log(self, loss: Tensor, extras: dict[str, Tensor], collected: list[summaries.Summary]) -> None:
        total, rows = self.device.ranks.sum(torch.tensor([float(loss), self._rows], dtype=torch.float64)).tolist()
        rate = self.schedules[min(1, len(self.schedules) - 1)].lr_at(self.step - 1)
        values = {"loss": total, "lr": rate, "samples_per_sec": rows / self._seconds}
        values |= {name: float(value) for name, value in extras.items()}
        self._rows, self._seconds = 0, 0.0
        self._notify(
            "on_log", self.session.reporter.record("train", self.step, values, collected, self.device.statistics())
        )

    def evaluate(self, requests: list[int]) -> None:
        if (metrics := self.evaluator.evaluate(self.step, requests)) is not None:
            self._notify("on_eval_end", metrics)
        self._heed(requests)

    def save(self) -> None:
        if self.checkpoint != state.checkpoint_path(self.session.settings.model_dir, self.step):
            self._check(None, now=True)
            self.checkpoint = state.save(self)
            log.info("Saved %s", self.checkpoint)
            self._notify("on_checkpoint", self.checkpoint)

    def stop(self) -> None:
        """Save and end the run after this step."""
        self._stopping = True

    def workload(self) -> Workload:
        size = self.session.settings.micro_batch_size(self.session.settings.params.get("train_input", {}))
        short = short_last_batch(self.session.train_loader)
        return Workload(weighted_loss, lambda: example_inputs(self.model, self.stream.peek()), True, size, short)

    def advice(self) -> str:
        kept = f"{self.checkpoint} is intact." if self.checkpoint else "No checkpoint had been written."
        fix = "Lower the learning rate, set max_gradient_norm, or look for NaN or fully masked batches in the data."
        return f"{self.device.diagnosis() or fix} {kept}"

    def _check_rate(self) -> None:
        """A larger `max_steps` does not stretch the schedule, which may have ended at 0."""
        ends = range(max(self.step, self.last_step - 3), self.last_step)
        if len(ends) > 1 and not any(schedule.lr_at(step) for schedule in self.schedules for step in ends):
            log.warning(
                "The learning rate is 0 before step %d, and then nothing is learnt. Lengthen the schedule.",
                self.last_step,
            )

    def _check(self, loss: Tensor | None, now: bool) -> None:
        """Stop on a loss that is not finite. Where reading it would stall the device, wait for the next log step."""
        if self.run.check_loss_values and loss is not None:
            self._unchecked.append((self.step, loss))
        if self._unchecked and (now or not self.device.asynchronous):
            steps, losses = zip(*self._unchecked, strict=True)
            self._unchecked = []
            for step, value in zip(steps, self.device.ranks.sum(torch.stack(losses).cpu()).tolist(), strict=True):
                if value - value != 0:
                    raise RunError(f"The loss is {value} at step {step}, so the run stops. {self.advice()}")

    def _heed(self, requests: list[int]) -> None:
        """All ranks stop at the same step, whichever of them was asked."""
        number = requests[0] if requests else -1 if self._stopping else 0
        numbers = [int(data) for data in self.device.ranks.gather(str(number).encode())]
        self._stopping = any(numbers)
        if max(numbers) > 0 and not self.signal:
            self.signal = max(numbers)
            log.info("Got %s: saving step %d, then stopping.", signal.Signals(self.signal).name, self.step)

    def _notify(self, event: str, *args: Any) -> None:
        for callback in self.callbacks:
            getattr(callback, event)(self, *args)


def _due(step: int, every: int | None, last: int) -> bool:
    return step == last or bool(every and step % every == 0)


def last_evaluation(model_dir: Path, step: int) -> dict[str, float]:
    records = [record for record in read_records(model_dir) if (record["mode"], record["step"]) == ("eval", step)]
    return {name: value for name, value in records[-1].items() if name not in ("mode", "step")} if records else {}


def evaluation_is_owed(session: Session, last_step: int) -> bool:
    """Whether the run was stopped between a checkpoint and that step's evaluation."""
    settings, resumed = session.settings, session.start.resumed
    if not resumed or settings.mode != "train_and_eval" or resumed.path.parent != settings.model_dir:
        return False
    owed = resumed.step > 0 and settings.run.evaluates_at(resumed.step, last_step)
    owed = owed and not last_evaluation(settings.model_dir, resumed.step)
    return session.device.ranks.gather(bytes([owed]))[0] == b"\1"
