"""The interface between a training loop and whatever executes a step."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from modelzoo.device.emulator.compiler.cache import PlanCache
from modelzoo.device.emulator.compiler.host_split import EarlierRows
from modelzoo.device.emulator.compiler.report import Report
from modelzoo.device.emulator.program import MicroBatchSize, Program
from modelzoo.device.host import Inputs, Step, with_original
from modelzoo.device.options import EMULATOR_OPTIONS
from modelzoo.device.ranks import Ranks
from modelzoo.device.torch_internals import tree_map_only
from modelzoo.device.transforms import TransformChain
from modelzoo.device.updater import Updater
from modelzoo.device.weight_limit import weights_in_memory
from modelzoo.device.weights import Weights
from modelzoo.errors import RunError
from modelzoo.memory import is_out_of_memory


@dataclass(frozen=True)
class Workload:
    """A step that a run will take, for a device that compiles ahead."""

    step: Step
    example: Callable[[], Inputs]  # the inputs for one whole batch
    training: bool
    micro_batch_size: MicroBatchSize = "auto"
    short_batch: int | None = None  # the rows of a smaller last batch
    batch_size: int | None = None  # the rows of the example; by default the length of its first tensor
    earlier_rows: EarlierRows | None = None  # what the run took at once before it was resumed
    zeros: Mapping[str, float] = field(default_factory=dict)  # the pruned share of each sparse weight

    @property
    def asked_limit(self) -> int | None:
        return self.micro_batch_size if isinstance(self.micro_batch_size, int) else None


class Compiled(NamedTuple):
    """The result of `Device.compile`."""

    limits: list[int | None]  # for each workload, the most rows to give it at once; None is no limit
    report: Report | None  # None from a device that runs eagerly
    programs: Sequence[Program] = ()  # for planning again, on other systems and batches


@contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    """Afterwards each module has its own mode again, which `model.train()` would not give it."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


class Device(ABC):
    """Holds one model and runs its steps.

    Give it the model with `build`, then `compile`, `start`, and `train` or `infer`. To train, drive it through a
    `Stepper`. `weights` reads and writes the weights, and `updater` applies the gradients, wherever they are kept.
    """

    name: str
    model: nn.Module
    mixed_dtype: str | None = None  # the 16-bit dtype really in use
    host = torch.device("cpu")  # where weights and batches are kept
    asynchronous = False  # whether reading a result stalls work that is still queued
    is_capturing = False  # whether a step's Python code is running once, to stand for all later steps
    ranks = Ranks()
    weights = Weights()

    def __init__(self) -> None:
        self.optimizer: Optimizer | None = None  # may be replaced inside `host_access`
        self.transforms = TransformChain()
        self.in_host_access = False
        self._host_changed = True
        self._updater: Updater | None = None

    def build(self, make_model: Callable[[], nn.Module]) -> nn.Module:
        """Make the model, with its weights where this device keeps them."""
        with weights_in_memory():
            model = make_model()
        return self.adopt(model.to(self.host))

    def build_for_loading(self, make_model: Callable[[], nn.Module]) -> nn.Module:
        """The same, where every weight is about to be overwritten, so that a device may leave them unset."""
        return self.build(make_model)

    @property
    def weight_shards(self) -> int:
        """The ranks among which each weight is divided."""
        return 1

    def adopt(self, model: nn.Module) -> nn.Module:
        """Take the model as it is, such as one without weights that is only to be compiled."""
        self.model = model
        return model

    def idle_options(self) -> tuple[str, ...]:
        """The options that do nothing on this device."""
        return (*EMULATOR_OPTIONS, "distributed_strategy", "sync_batchnorm")

    def compile(
        self, workloads: Sequence[Workload], *, validate_only: bool = False, cache: PlanCache | None = None
    ) -> Compiled:
        """Get ready for these steps. Nothing is logged or raised for a finding, and only `cache` touches the disk."""
        return Compiled([workload.asked_limit for workload in workloads], None)

    def start(self, optimizer: Optimizer | None = None, transforms: TransformChain | None = None) -> None:
        """The weights and the optimizer's state have been set on the host, and steps follow."""
        self.optimizer = optimizer
        self.transforms = TransformChain() if transforms is None else transforms
        self._host_changed = True
        self._catch_up()

    @abstractmethod
    def train(self, step: Step, inputs: Inputs, loss_scale: Tensor | None = None, last: bool = True) -> Tensor:
        """Return the step's loss, and add its gradient times `loss_scale` to the weights' gradients.

        `last` is false when more gradients follow before the update.
        """

    @abstractmethod
    def infer(self, step: Step, inputs: Inputs) -> Any:
        """Return the step's result, without gradients."""

    @property
    def updater(self) -> Updater:
        self._catch_up()
        if self._updater is None:
            raise RunError("The device has no optimizer to update the weights with. Call Stepper.start() first.")
        return self._updater

    def sync(self) -> None:
        """Bring the model and the optimizer on the host up to date, so that they can be read."""
        return None

    @contextmanager
    def host_access(self) -> Iterator[None]:
        """Inside, the model and the optimizer can be read and changed. See `Stepper.host_access`."""
        if self.in_host_access:
            yield
            return
        with self._watching_host():
            self.in_host_access = True
            try:
                yield
            finally:
                self.in_host_access = False
                self._host_changed = True

    def _watching_host(self) -> AbstractContextManager[None]:
        """What this device does on the way into and out of `host_access`."""
        return nullcontext()

    def _catch_up(self) -> None:
        """Act on the host's changes. This waits until work follows, so that several accesses cost no more than one."""
        if self._host_changed or self.in_host_access:
            self._updater = self._attach()
            self._host_changed = False

    @abstractmethod
    def _attach(self) -> Updater | None:
        """Take over the model and the optimizer as they now are. Return their updater, if there is an optimizer."""

    def statistics(self) -> dict[str, float]:
        """Scalars about the steps since the last call, for TensorBoard."""
        return {}

    def numerics(self) -> dict[str, Any] | None:
        """The contents of `numerics.json`, from a device that has emulated 16-bit arithmetic."""
        return None

    def diagnosis(self) -> str:
        """What the device knows about a value that was not finite."""
        return ""

    @property
    def memory_owner(self) -> str:
        return self.name

    def explain(self, error: RuntimeError) -> RunError | None:
        """A clear error for a failure of the device itself."""
        if not isinstance(error, torch.OutOfMemoryError) and not is_out_of_memory(error):
            return None
        return RunError(
            f"The {self.memory_owner} ran out of memory. Set micro_batch_size in train_input and eval_input, which "
            "keeps a mean loss as it is. If one sample is too much, lower the sequence length or the sizes in `model`."
        )

    def random_state(self) -> Tensor | None:
        """The state of the device's own generator, if it has one apart from the host's."""
        return None

    def set_random_state(self, state: Tensor) -> None:
        return None

    def seed_random(self, seed: int) -> None:
        return None

    def close(self) -> None:
        """Let go of files and connections, and restore whatever the device has changed in torch and the process."""
        return None

    def _feed(self, inputs: Inputs) -> Inputs:
        """Move a batch to the device, in dtypes that torch's kernels take: wafer loaders give int32 and float16."""
        floating = next((weight.dtype for weight in self.model.parameters() if weight.requires_grad), torch.float32)

        def convert(given: Tensor) -> Tensor:
            tensor = given
            if self.asynchronous and tensor.is_cpu and not tensor.is_sparse:
                tensor = tensor.contiguous().pin_memory()
            if not tensor.is_meta:
                tensor = tensor.to(self.host, non_blocking=True)
            if tensor.is_floating_point():
                return tensor.to(floating)
            tensor = tensor.long() if tensor.dtype == torch.int32 else tensor
            return with_original(tensor, given) if self.asynchronous and given.is_cpu else tensor

        return tree_map_only(Tensor, convert, inputs)
