"""The loop over the data, which is also what runs the closures."""

import math
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from modelzoo.common.cstorch.closures import run_closures, step_closure
from modelzoo.common.cstorch.distributed import ClusterConfig
from modelzoo.common.cstorch.results import callers_line
from modelzoo.common.cstorch.session import current_executor, required_backend
from modelzoo.common.cstorch.utils.data.loaders import DataLoader
from modelzoo.common.trainer.stream import length_of, short_last_batch
from modelzoo.device.emulator.findings import Finding
from modelzoo.device.torch_internals import tree_leaves, tree_map, tree_map_only
from modelzoo.errors import InputError, RunError

LATEST_WEIGHT = 0.6  # of a step's own rate in the smoothed one


class RateTracker:
    """Samples a second on this machine: `rate` is smoothed, and `global_rate` is over the executor's whole run."""

    def __init__(self) -> None:
        self.total_samples, self.total_time, self.rate = 0, 0.0, 0.0
        self._last = time.perf_counter()

    def add(self, samples: int) -> None:
        now = time.perf_counter()
        seconds, self._last = now - self._last, now
        latest = samples / seconds
        self.rate = LATEST_WEIGHT * latest + (1 - LATEST_WEIGHT) * self.rate if self.total_samples else latest
        self.total_samples += samples
        self.total_time += seconds

    @property
    def global_rate(self) -> float:
        return self.total_samples / self.total_time if self.total_time else 0.0


class Profiler:
    """`executor.profiler`. Its two methods are release 2.0's spelling."""

    def __init__(self) -> None:
        self.rate_tracker = RateTracker()

    def rate(self) -> float:
        return self.rate_tracker.rate

    def global_rate(self) -> float:
        return self.rate_tracker.global_rate


class DataExecutor:
    """Gives exactly `num_steps` batches, and starts the data again whenever it ends.

    Every `checkpoint_steps`-th step and the last are checkpoint steps. On CSX, step closures run only at every
    `activation_steps`-th and the last.
    """

    def __init__(
        self,
        dataloader: DataLoader,
        num_steps: int | None = None,
        checkpoint_steps: int | None = None,
        activation_steps: int | None = None,
        cs_config: ClusterConfig | None = None,
        writer: Any = None,
        profiler_activities: Any = None,
    ) -> None:
        if not isinstance(dataloader, DataLoader):
            raise TypeError(
                "A DataExecutor takes a cstorch.utils.data.DataLoader. Wrap the function that makes yours in one."
            )
        self.backend = backend = required_backend("A DataExecutor")
        if num_steps is None and (num_steps := length_of(dataloader)) is None:
            raise InputError("The loader has no length, so the DataExecutor needs num_steps.")
        if not isinstance(num_steps, int) or num_steps < 1:
            raise InputError(f"A DataExecutor's num_steps must be a whole number above 0, not {num_steps!r}.")
        if not isinstance(checkpoint_steps, int | None) or not isinstance(activation_steps, int | None):
            raise InputError("A DataExecutor's checkpoint_steps and activation_steps must be whole numbers here.")
        if cs_config:
            backend.cluster_config = cs_config
            backend.report_cluster_options([])
        self.dataloader, self.writer = dataloader, writer
        self.num_steps = min(num_steps, backend.flags.max_steps or num_steps)
        self.checkpoint_steps = checkpoint_steps
        self.activation_steps = math.gcd(activation_steps or 1, checkpoint_steps or 0) if backend.is_csx else 1
        self.iteration = 0
        self.batch: Any = None  # as the loop was given it
        self.profiler = Profiler()
        self.steps: dict[Any, Any] = {}  # on CSX, each traced function's capture
        self.has_fetched = False  # whether any value has left a step
        self._line = callers_line()

    def __len__(self) -> int:
        return self.num_steps

    @property
    def user_iteration(self) -> int:
        return self.iteration + 1

    @property
    def is_initial_step(self) -> bool:
        return self.iteration == 0

    @property
    def on_final_iteration(self) -> bool:
        return self.user_iteration == self.num_steps

    @property
    def is_checkpoint_step(self) -> bool:
        every = self.checkpoint_steps
        return bool(every and (self.user_iteration % every == 0 or self.on_final_iteration))

    @property
    def is_activation_step(self) -> bool:
        return self.user_iteration % self.activation_steps == 0 or self.on_final_iteration

    def __iter__(self) -> Iterator[Any]:
        backend = self.backend
        self._begin()
        backend.executors.append(self)
        try:
            steps = self.num_steps if backend.is_e2e_execution else 1
            for iteration, batch in zip(range(steps), self._batches(), strict=False):
                self.iteration = iteration
                self.batch = tree_map_only(Tensor, self._fed, batch)
                yield tree_map(lambda leaf: leaf, self.batch)  # in containers of its own, which the loop may edit
                self._end_step(batch)
        finally:
            backend.closures.clear()  # as upstream, `break` loses its step's
            if backend.wafer and not backend.is_e2e_execution:
                backend.wafer.publish()
            backend.executors.remove(self)
            self.steps = {}
            if backend.wafer:
                backend.wafer.end_executor()

    def _begin(self) -> None:
        backend = self.backend
        if backend.is_csx and backend.wafer is None:
            from modelzoo.common.cstorch.wafer import Wafer

            backend.wafer = Wafer(backend)
        if backend.sparsity and backend.is_e2e_execution and not backend.executors:
            backend.sparsity.initialize()
        run_closures(backend)
        self.profiler = Profiler()

    def _batches(self) -> Iterator[Any]:
        for number in range(self.num_steps):
            is_empty = True
            for batch in self.dataloader:
                is_empty = False
                yield batch
            if is_empty and number:
                raise RunError(
                    "The data has run out and cannot start again. Return a loader or a list, or an endless generator."
                )
            if is_empty:
                raise RunError("The loader gives no batch. Check its data, and its batch size with drop_last.")

    def _fed(self, tensor: Tensor) -> Tensor:
        """On the backend's device. Loaders for the wafer give int32 labels, which torch's losses do not take."""
        dtype = torch.int64 if tensor.dtype == torch.int32 else tensor.dtype
        return tensor.to(self.backend.torch_device, dtype, copy=self.backend.is_csx)

    def _end_step(self, batch: Any) -> None:
        backend = self.backend
        rows = (len(leaf) for leaf in tree_leaves(batch) if isinstance(leaf, Tensor) and leaf.dim())
        self.profiler.rate_tracker.add(next(rows, 1))
        if self.steps and self.is_initial_step and not self.has_fetched:
            message = (
                "No result of the step reaches a closure. A real CS-3 pruned such a step to nothing, and refused it."
            )
            fix = "Pass the loss to a function that has @cstorch.step_closure."
            backend.wafer.report(Finding.at(self._line, "refused-pattern", message, fix, "warning"))
        for step in self.steps.values():
            if hasattr(step, "end"):
                step.end()
        if backend.sparsity and backend.is_e2e_execution:
            on_device = backend.wafer and self.steps and backend.wafer.device.updater.transform_statistics
            backend.sparsity.call_hooks(on_device or backend.sparsity.chain.statistics)
        run_closures(backend)

    def findings(self) -> Iterator[Finding]:
        """What can be told of the data before it is read."""
        loader = self.dataloader.dataloader
        if (rows := short_last_batch(loader)) and self.num_steps >= len(loader):
            whole = loader.batch_sampler.batch_size
            message = (
                f"Step {len(loader):,} has a batch of {rows} rows, not {whole}, and the device runs one fixed graph."
            )
            yield Finding.at(self._line, "short-batch", message, "Give the loader drop_last=True.")


@step_closure
def _write(method: str, name: str, value: Any) -> None:
    executor = current_executor()
    if executor.writer is None:
        raise RunError(f"The summary {name!r} has nowhere to go. Give the DataExecutor a `writer`.")
    getattr(executor.writer, method)(name, value, getattr(executor.writer, "base_step", 1) + executor.iteration)


def summarize_scalar(name: str, value: Tensor | float) -> None:
    """Release 2.1's way to log from a step, to the executor's `writer`."""
    _write("add_scalar", name, value)


def summarize_tensor(name: str, value: Tensor) -> None:
    _write("add_tensor", name, value)
