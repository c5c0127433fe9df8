"""The base class of metrics, and finding a model's metrics."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from modelzoo.device import on_host
from modelzoo.device.torch_internals import tree_leaves, tree_map_only, unsaved_attributes


@dataclass
class DeviceOutputs:
    """What `update_on_device` hands to `update_on_host`."""

    args: Sequence[Any] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)


class CBMetric(nn.Module, ABC):
    """Construct one in a module's `__init__` and call it in `forward`; the harness resets, computes and logs it.

    A subclass declares its totals in `init_state`, adds to them in `update_on_host`, and reads them in `compute`.
    The totals stay on the host, outside the weights.
    """

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.name = name or type(self).__name__
        self.num_updates = 0
        self._initial: dict[str, Any] = {}
        with torch.device("cpu"):  # real totals, even in a model that is built on the meta device
            self.init_state()

    def init_state(self) -> None:
        """Declare the totals with `register_state`."""

    def register_state(self, name: str, initial: float | Tensor = 0.0) -> None:
        """Declare a total: a float64 tensor that starts each evaluation at `initial` and is summed across ranks."""
        self._initial[name] = torch.as_tensor(initial, dtype=torch.float64, device="cpu").numpy().copy()
        setattr(self, name, torch.tensor(self._initial[name], device="cpu"))

    def update_on_device(self, *args: Any, **kwargs: Any) -> DeviceOutputs:
        """Optional: reduce a batch with tensor ops, so that little has to leave the device."""
        return DeviceOutputs(args, kwargs)

    @abstractmethod
    def update_on_host(self, *args: Any, **kwargs: Any) -> None:
        """Add one batch to the totals. The tensors are on the CPU, and any Python is allowed."""

    @abstractmethod
    def compute(self) -> Any:
        """The value over all batches so far: a number, or a dict of numbers."""

    def __float__(self) -> float:
        return float(self.compute())

    def reset_state(self) -> None:
        """Override this if the metric keeps anything that it did not register."""
        self.init_state()
        for name, initial in self._initial.items():
            setattr(self, name, torch.tensor(initial, device="cpu"))

    def reset(self) -> None:
        self.num_updates = 0
        self.reset_state()

    def reduce(self, sum_across_ranks: Callable[[Tensor], Tensor]) -> None:
        """Replace each total with its sum over all ranks."""
        for name in self._initial:
            setattr(self, name, sum_across_ranks(torch.as_tensor(getattr(self, name), dtype=torch.float64)))
        self.num_updates = int(sum_across_ranks(torch.tensor(self.num_updates)))

    def forward(self, *args: Any, **kwargs: Any) -> None:
        with torch.no_grad():
            outputs = self.update_on_device(*args, **kwargs)
        on_host(self._receive, tuple(outputs.args), outputs.kwargs)

    def _receive(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        args, kwargs = tree_map_only(Tensor, Tensor.cpu, (args, kwargs))
        self.num_updates += 1
        self.update_on_host(*args, **kwargs)


class Metric(CBMetric):
    """Release 2's spelling: a subclass declares its totals in `reset`, and adds to them in `update`, on the host."""

    def init_state(self) -> None:
        self.reset()

    def register_state(self, name: str, initial: float | Tensor = 0.0, persistent: bool = False) -> None:
        super().register_state(name, initial)

    def update_on_host(self, *args: Any, **kwargs: Any) -> None:
        self.update(*args, **kwargs)

    @abstractmethod
    def update(self, *args: Any, **kwargs: Any) -> None:
        """Add one batch to the totals."""

    @abstractmethod
    def reset(self) -> None:
        """Declare the totals with `register_state`."""


def get_all_metrics(model: nn.Module) -> dict[str, CBMetric]:
    """Every metric in the model, also inside plain lists and dicts. A repeated name gets `_1`, `_2` and so on."""
    found: dict[str, CBMetric] = {}
    for module in model.modules():
        for metric in [module, *tree_leaves(list(unsaved_attributes(module).values()))]:
            if isinstance(metric, CBMetric) and metric not in found.values():
                name, repeats = metric.name, 0
                while name in found:
                    name = f"{metric.name}_{(repeats := repeats + 1)}"
                found[name] = metric
    return found


def compute_all_metrics(model: nn.Module) -> dict[str, float]:
    """The value of each metric that has been updated. A metric that computes a dict gives `name/key` entries."""
    values: dict[str, float] = {}
    for name, metric in get_all_metrics(model).items():
        if metric.num_updates:
            value = metric.compute()
            parts = {f"{name}/{key}": part for key, part in value.items()} if isinstance(value, dict) else {name: value}
            values |= {key: float(part) for key, part in parts.items()}
    return values


def reset_all_metrics(model: nn.Module) -> None:
    """Clear the totals of every metric in the model."""
    for metric in get_all_metrics(model).values():
        metric.reset()
