"""Evaluation: each sample counts once, and training's random numbers are left alone."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

import torch

from modelzoo.common.pytorch import summaries
from modelzoo.common.pytorch.metrics import CorrelationMetric, compute_all_metrics, get_all_metrics, reset_all_metrics
from modelzoo.common.trainer import randomness
from modelzoo.common.trainer.batches import Batch, loss_counts, split, weigh, weighted_loss
from modelzoo.common.trainer.compiling import workload
from modelzoo.common.trainer.inputs import Input
from modelzoo.common.trainer.reporter import Reporter
from modelzoo.common.trainer.run import Run
from modelzoo.common.trainer.stream import BatchStream, length_of
from modelzoo.console import progress
from modelzoo.device import Device, Workload
from modelzoo.device.base import in_eval_mode
from modelzoo.device.host import discarding_host_calls
from modelzoo.errors import InputError
from modelzoo.process import return_freed_memory


@contextmanager
def evaluating(device: Device, seed: int) -> Iterator[None]:
    """The model is in eval mode inside, and afterwards the generators are as they were."""
    state = device.random_state()
    try:
        with in_eval_mode(device.model), randomness.seeded(seed):
            device.seed_random(seed)
            yield
    finally:
        if state is not None:
            device.set_random_state(state)


def summed_metrics(device: Device) -> dict[str, float]:
    """The model's metrics over all ranks."""
    for metric in get_all_metrics(device.model).values():
        metric.reduce(device.ranks.sum)
        if isinstance(metric, CorrelationMetric):
            metric.gather(device.ranks.gather)
    return compute_all_metrics(device.model)


class Evaluator:
    """Runs the model over each evaluation set, and reports the mean loss and the model's metrics.

    The results of the second and later sets are named `set_1/…`, `set_2/…` and so on.
    """

    def __init__(self, run: Run, reporter: Reporter) -> None:
        self.run, self.reporter = run, reporter
        self.sets = run.inputs.evaluation
        self.micro_batch_sizes: list[int | None] = [None] * len(self.sets)
        self.last: dict[str, float] = {}
        if any(isinstance(source.loader, Iterator) for source in self.sets):
            raise InputError(
                "eval_data_fn returned a generator, which can be read only once. Return a DataLoader or a list."
            )
        # A loader's own generator would make each evaluation differ from the last, and from a resumed run's.
        self._starts = [self._stream(source).state_dict() for source in self.sets]

    def _stream(self, source: Input) -> BatchStream:
        run = self.run
        return BatchStream(
            source.loader, run.seed, run.device.ranks, run.spec.config.eval_steps, run.device.asynchronous
        )

    def batches(self, index: int) -> Iterator[Batch]:
        with closing(self._stream(self.sets[index])) as stream:
            stream.load_state_dict(self._starts[index])
            yield from stream.one_pass()
            if not stream.batches:
                raise InputError(
                    "The evaluation loader gives no batches. Lower its batch_size, or set drop_last to false."
                )

    def workloads(self) -> list[Workload]:
        def of_set(index: int) -> Workload:
            return workload(self.run, self.sets[index], lambda: next(self.batches(index)))

        return [of_set(index) for index in range(len(self.sets))]

    def evaluate(
        self, step: int, stop_requests: Sequence[int] = (), *, records: bool = True, other_weights: str | None = None
    ) -> dict[str, float] | None:
        """Returns None, and records nothing, if a request to stop comes first."""
        device = self.run.device
        # Training and evaluation free blocks of different sizes, which the other cannot reuse. Kept, they would add up.
        return_freed_memory()
        values: dict[str, float] = {}
        collected: list[summaries.Summary] = []
        with evaluating(device, self.run.seed):
            for index in range(len(self.sets)):
                reset_all_metrics(device.model)
                loss = self._mean_loss(index, collected, stop_requests)
                if loss is None:
                    return None
                prefix = f"set_{index}/" if index else ""
                for name, value in (summed_metrics(device) | {"loss": loss}).items():
                    values[prefix + name] = value
        reset_all_metrics(device.model)
        return_freed_memory()
        self.last = {"loss": values["loss"]} | values
        if records:
            self.reporter.record("eval", step, self.last, collected, other_weights=other_weights)
        return self.last

    def _mean_loss(self, index: int, collected: list[summaries.Summary], stop_requests: Sequence[int]) -> float | None:
        device, loss_count = self.run.device, self.run.offer.loss_count
        bounds = (length_of(self.sets[index].loader), self.run.spec.config.eval_steps)
        total = torch.zeros((), dtype=torch.float64, device=device.host)
        counted = 0.0
        with progress("eval", min(filter(None, bounds), default=None), lines=True) as show:
            for number, batch in enumerate(self.batches(index), 1):
                counts = loss_counts(loss_count, batch)
                own_count = batch.rows if counts.dim() else float(counts)  # a loss of several terms goes by rows
                own = torch.tensor([own_count, len(stop_requests)], dtype=torch.float64)
                count, stopping = device.ranks.sum(own).tolist()
                if stopping:
                    return None
                with summaries.collecting(number == 1) as made:
                    for piece, share in weigh(loss_count, split([batch], self.micro_batch_sizes[index]), device.ranks):
                        with discarding_host_calls(not piece.rows):
                            loss = device.infer(weighted_loss, (piece.data, share))
                        if piece.rows:
                            total += loss.double() * count
                collected += made
                counted += count
                show(number)
        return float(device.ranks.sum(total.cpu())) / (counted or 1)
