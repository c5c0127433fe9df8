"""Evaluation: each sample counts once, and training's random numbers are left alone."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import torch
from torch import nn

from modelzoo.common.pytorch import summaries
from modelzoo.common.pytorch.metrics import compute_all_metrics, get_all_metrics, reset_all_metrics
from modelzoo.common.trainer import randomness
from modelzoo.common.trainer.batches import Batch, count_shape, loss_counts, split, weigh, weighted_loss
from modelzoo.common.trainer.session import Session
from modelzoo.common.trainer.stream import BatchStream, length_of
from modelzoo.console import progress
from modelzoo.device import Device, Workload
from modelzoo.device.host import discarding_host_calls
from modelzoo.errors import InputError


def example_inputs(model: nn.Module, batch: Batch) -> tuple[Any, ...]:
    return batch.data, torch.ones(count_shape(model, batch))


@contextmanager
def evaluating(device: Device, seed: int) -> Iterator[None]:
    modes = {module: module.training for module in device.model.modules()}
    state = device.random_state()
    device.model.eval()
    try:
        with randomness.seeded(seed):
            yield
    finally:
        for module, training in modes.items():
            module.training = training
        if state is not None:
            device.set_random_state(state)


def summed_metrics(device: Device) -> dict[str, float]:
    for metric in get_all_metrics(device.model).values():
        metric.reduce(device.ranks.sum)
    return compute_all_metrics(device.model)


class Evaluator:
    def __init__(self, session: Session) -> None:
        self.session, self.device = session, session.device
        self.limits: list[int | None] = [None] * len(session.eval_loaders)  # the most rows at once, for each loader
        self.last: dict[str, float] = {}
        # A loader's own generator would make each evaluation differ from the last, and from a resumed run's.
        self._starts = [self._stream(loader).state_dict() for loader, _ in session.eval_loaders]
        if any(isinstance(loader, Iterator) for loader, _ in session.eval_loaders):
            raise InputError(
                "eval_data_fn returned a generator, which can be read only once. Return a DataLoader or a list."
            )

    def _stream(self, loader: Any) -> BatchStream:
        session = self.session
        return BatchStream(
            loader, session.seed, self.device.ranks, session.settings.run.eval_steps, self.device.asynchronous
        )

    def batches(self, index: int) -> Iterator[Batch]:
        with closing(self._stream(self.session.eval_loaders[index][0])) as stream:
            stream.load_state_dict(self._starts[index])
            yield from stream.one_pass()
            if not stream.batches:
                raise InputError(
                    "The evaluation loader gives no batches. Lower its batch_size, or set drop_last to false."
                )

    def workloads(self) -> list[Workload]:
        def workload(index: int, section: dict[str, Any]) -> Workload:
            def example() -> tuple[Any, ...]:
                return example_inputs(self.device.model, next(self.batches(index)))

            return Workload(weighted_loss, example, False, self.session.settings.micro_batch_size(section))

        return [workload(index, section) for index, (_, section) in enumerate(self.session.eval_loaders)]

    def evaluate(self, step: int, stop_requests: list[int] = []) -> dict[str, float] | None:
        """Returns None, and records nothing, if a request to stop comes first."""
        values: dict[str, float] = {}
        collected: list[summaries.Summary] = []
        with evaluating(self.device, self.session.seed):
            for index in range(len(self.session.eval_loaders)):
                reset_all_metrics(self.device.model)
                loss = self._mean_loss(index, collected, stop_requests)
                if loss is None:
                    return None
                prefix = f"set_{index}/" if index else ""
                values |= {
                    prefix + name: value for name, value in (summed_metrics(self.device) | {"loss": loss}).items()
                }
        reset_all_metrics(self.device.model)
        self.last = {"loss": values["loss"]} | values
        self.session.reporter.record("eval", step, self.last, collected)
        return self.last

    def _mean_loss(self, index: int, collected: list[summaries.Summary], stop_requests: list[int]) -> float | None:
        device, model = self.device, self.device.model
        length, most = length_of(self.session.eval_loaders[index][0]), self.session.settings.run.eval_steps
        total, counted = torch.zeros((), dtype=torch.float64, device=device.host), 0.0
        with progress("eval", min(filter(None, (length, most)), default=None), lines=True) as update:
            for number, batch in enumerate(self.batches(index), 1):
                counts = loss_counts(model, batch)
                own = [batch.rows if counts.dim() else float(counts), len(stop_requests)]
                count, stopping = device.ranks.sum(torch.tensor(own, dtype=torch.float64)).tolist()
                if stopping:
                    return None
                with summaries.collecting(number == 1) as made:
                    for piece, share in weigh(model, split([batch], self.limits[index]), device.ranks):
                        with discarding_host_calls(not piece.rows):
                            loss = device.infer(weighted_loss, (piece.data, share))
                        if piece.rows:
                            total += loss.double() * count
                collected += made
                counted += count
                update(number)
        return float(device.ranks.sum(total.cpu())) / (counted or 1)
