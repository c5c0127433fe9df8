"""The interface between the training loop and whatever executes a step."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from modelzoo.device.emulator.compiler.systems import System
from modelzoo.device.optimizing import step_optimizer
from modelzoo.device.ranks import Ranks
from modelzoo.errors import RunError

Step = Callable[..., Any]  # step(model, *inputs): takes and returns tensors, or nests of them

EMULATOR_OPTIONS = (
    "system",
    "execution_strategy",
    "num_csx",
    "multireplica",
    "compile_dir",
    "precision_opt_level",
    "weight_store",
)
EAGER_OPTIONS = ("torch_compile", "allow_tf32", "distributed_strategy", "sync_batchnorm")


@dataclass(frozen=True)
class Workload:
    """A step that a run will take, for a device that compiles ahead."""

    step: Step
    example: Callable[[], tuple[Any, ...]]  # inputs for one whole batch
    training: bool
    micro_batch_size: int | Literal["auto", "disable"] = "auto"
    short_batch: int | None = None  # the rows of a smaller last batch


@dataclass(frozen=True)
class DeviceOptions:
    half: str | None = None  # the 16-bit format asked for; None is float32
    torch_compile: bool = False
    allow_tf32: bool = True
    distributed_strategy: str = "ddp"
    sync_batchnorm: bool = False
    # The rest is for the emulator.
    model_dir: Path | None = None  # where its reports go
    system: System | None = None  # by default cs2, or with `cs_ip` the server's
    execution_strategy: str = "weight_streaming"
    num_csx: int = 1
    multireplica: bool = False
    precision_opt_level: int = 1
    optimizer: str = "SGD"
    optimizer_arguments: tuple[tuple[str, Any], ...] = ()
    validate_only: bool = False
    compile_only: bool = False
    compile_dir: str | None = None
    weight_store: str | None = None
    cs_ip: str | None = None


class Device(ABC):
    """Holds one model, runs its steps and applies its optimizer."""

    name: str
    half: str | None = None  # the 16-bit format really in use
    host = torch.device("cpu")  # where weights and batches are kept
    asynchronous = False  # whether reading a result stalls work that is still queued
    ranks = Ranks()
    model: nn.Module

    def build(self, make_model: Callable[[], nn.Module]) -> nn.Module:
        return self.adopt(make_model().to(self.host))

    def adopt(self, model: nn.Module) -> nn.Module:
        self.model = model
        self.weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        return self.model

    def idle_options(self) -> tuple[str, ...]:
        """The options that do nothing on this device."""
        return (*EMULATOR_OPTIONS, "distributed_strategy", "sync_batchnorm")

    def placing(self) -> AbstractContextManager[Any]:
        """Inside, tensors made in the likeness of a weight, as an optimizer's are, go where the weights are kept."""
        return nullcontext()

    def compile(self, workloads: list[Workload]) -> list[int | None]:
        """Get ready for these steps, and return for each the most rows to give it at once."""
        return [work.micro_batch_size if isinstance(work.micro_batch_size, int) else None for work in workloads]

    def start(self, optimizer: Optimizer | None) -> None:
        """The weights and the optimizer's state have been set from outside; steps follow."""
        return None

    def sync(self) -> None:
        """Bring the model and the optimizer on the host up to date, so that they can be read."""
        return None

    def statistics(self) -> dict[str, float]:
        """Scalars about the steps since the last call, for TensorBoard."""
        return {}

    def diagnosis(self) -> str:
        """What the device knows about a value that was not finite."""
        return ""

    def explain(self, error: RuntimeError) -> RunError | None:
        """A clear error for a failure of the device itself."""
        return None

    @abstractmethod
    def train(self, step: Step, inputs: tuple[Any, ...], loss_scale: Tensor | None = None, last: bool = True) -> Tensor:
        """Return the step's loss, and add its gradient times `loss_scale` to the weights' gradients.

        `last` is false when more gradients follow before the update.
        """

    @abstractmethod
    def infer(self, step: Step, inputs: tuple[Any, ...]) -> Any:
        """Return the step's result, without gradients."""

    def gradient_norm(self) -> Tensor:
        return torch.nn.utils.get_total_norm(self._gradients())

    def update(
        self,
        optimizer: Optimizer,
        divisor: Tensor | None = None,
        clip_value: float | None = None,
        skip: Tensor | None = None,
    ) -> None:
        """Divide the gradients, clip each element, step the optimizer unless `skip`, and clear the gradients."""
        step_optimizer(optimizer, self._gradients(), divisor, clip_value, skip)
        for weight in self.weights:
            weight.grad = None

    def _gradients(self) -> list[Tensor]:
        return [weight.grad for weight in self.weights if weight.grad is not None]

    def read(self, tensor: Tensor) -> Tensor:
        """The whole value of a weight or of optimizer state, on the CPU."""
        return tensor.detach().cpu()

    def write(self, tensor: Tensor, value: Tensor) -> None:
        """Set a weight from its whole value."""
        tensor.detach().copy_(value)

    def place(self, value: Tensor, weight: Tensor) -> Tensor:
        """Put a whole tensor of optimizer state where the state of `weight` is kept."""
        return value.to(weight.device)

    def random_state(self) -> Tensor | None:
        """The state of the device's own generator, if it has one apart from the host's."""
        return None

    def set_random_state(self, state: Tensor) -> None:
        return None

    def close(self) -> None:
        return None

    def feed(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        """Move a batch to the device, in types torch's kernels take: loaders for the wafer give int32 and float16."""
        floating = self.weights[0].dtype if self.weights else torch.float32

        def convert(tensor: Tensor) -> Tensor:
            if self.asynchronous and tensor.is_cpu and not tensor.is_sparse:
                tensor = tensor.contiguous().pin_memory()
            tensor = tensor if tensor.is_meta else tensor.to(self.host, non_blocking=True)
            if tensor.is_floating_point():
                return tensor.to(floating)
            return tensor.long() if tensor.dtype == torch.int32 else tensor

        return tree_map_only(Tensor, convert, inputs)
