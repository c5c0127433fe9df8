"""The emulated system at work: it runs graphs on weights in a store, and applies the optimizer beside that store."""

import cmath
import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from modelzoo.device.emulator.graph import Graph
from modelzoo.device.emulator.runtime.executor import Executor
from modelzoo.device.emulator.runtime.ledger import Ledger
from modelzoo.device.emulator.runtime.rounding import Rounding
from modelzoo.device.store import Store
from modelzoo.device.transforms import TransformChain
from modelzoo.device.updater import StoreUpdater, Updater

# Takes a weight's gradient from one run, and returns what to add to its sum, or None to add nothing.
GradientFilter = Callable[[Tensor], Tensor | None]


class Feed(NamedTuple):
    """What one run of a graph is given."""

    inputs: list[Tensor]
    tensors: Mapping[str, Tensor]  # the model's weights, buffers and tensor attributes
    constants: Mapping[str, Tensor]  # tensors that the step reaches in some other way
    loss_scale: Tensor | None = None
    gradient_filters: Mapping[str, GradientFilter] = {}  # by weight


class Outcome(NamedTuple):
    """What one run of a graph gives back."""

    outputs: list[Tensor]
    rebound: dict[str, Tensor]  # state that the step replaces by assignment


class Engine(Protocol):
    """Where an emulator's graphs run and its weights are updated: in this process, or behind a socket."""

    def restart(self) -> None:
        """Forget any copy of the host's tensors, so that the next `attach` takes them all."""

    def attach(self, model: nn.Module, optimizer: Optimizer | None, transforms: TransformChain) -> Updater | None:
        """Take over whatever the host has changed in these. Returns their updater, if there is an optimizer."""

    def fetch(self) -> None:
        """Bring what was attached up to date on the host."""

    def load(self, graph: Graph) -> int:
        """Returns a handle for `run` and `unload`."""

    def unload(self, handle: int) -> None: ...

    def run(self, handle: int, feed: Feed) -> Outcome:
        """Run a graph once. Its gradients add up until the updater applies them."""

    def statistics(self) -> dict[str, float]:
        """Overflows and flushes for each layer since the last call."""

    def numerics(self) -> dict[str, Any]:
        """The ledger's report on all runs so far."""

    def close(self) -> None: ...


class LocalEngine:
    """The engine in this process. It works on the host's own tensors, and sums their gradients in `.grad`."""

    def __init__(self, mixed_dtype: str | None, level: int, store: Store, device: torch.device | None = None) -> None:
        self.mixed_dtype = mixed_dtype
        self.level = level
        self.store = store
        self.device = device
        self.ledger = Ledger(mixed_dtype)
        self._handles = itertools.count()
        self._loaded: dict[int, tuple[Executor, Rounding | None]] = {}
        self._gradient_places: dict[Tensor, Tensor] = {}  # on disk, a weight's gradient keeps its place

    def restart(self) -> None:
        pass

    def attach(self, model: nn.Module, optimizer: Optimizer | None, transforms: TransformChain) -> Updater | None:
        if optimizer is None:
            return None
        return StoreUpdater(model.named_parameters, optimizer, transforms, self.store)

    def fetch(self) -> None:
        pass

    def load(self, graph: Graph) -> int:
        rounding = Rounding(graph, self.mixed_dtype, self.level, self.ledger) if self.mixed_dtype else None
        handle = next(self._handles)
        self._loaded[handle] = Executor(graph, self.device), rounding
        return handle

    def unload(self, handle: int) -> None:
        del self._loaded[handle]

    def run(self, handle: int, feed: Feed) -> Outcome:
        executor, rounding = self._loaded[handle]
        tensors = {**feed.tensors, **feed.constants}
        random_state = torch.get_rng_state()
        self.ledger.begin(None if feed.loss_scale is None else float(feed.loss_scale))

        def on_gradient(name: str, gradient: Tensor) -> None:
            if name not in feed.gradient_filters:
                self.add_gradient(tensors[name], gradient, may_keep=name in executor.sole_gradients)
            elif (filtered := feed.gradient_filters[name](gradient.clone())) is not None:
                self.add_gradient(tensors[name], filtered)

        release = self.store.release if self.store.on_disk else None
        outputs, rebound = executor.run(feed.inputs, tensors, feed.loss_scale, on_gradient, rounding, release)
        if rounding is None and outputs and outputs[0].numel() == 1 and not cmath.isfinite(outputs[0].item()):
            # Watching every op would slow float32 down, so only a step that has failed is run again to find the cause.
            tensors |= {name: tensors[name].clone() for name in executor.graph.state}
            torch.set_rng_state(random_state)
            watcher = Rounding(executor.graph, None, self.level, self.ledger)
            executor.run(feed.inputs, tensors, feed.loss_scale, rounding=watcher, release=release)
        return Outcome(outputs, rebound)

    def add_gradient(self, weight: Tensor, gradient: Tensor, may_keep: bool = False) -> None:
        """`may_keep` says that nothing else refers to the gradient's memory."""
        place = self._gradient_places.get(weight)
        if weight.grad is not None:
            weight.grad.add_(gradient)
        elif place is not None and (place.shape, place.dtype) == (weight.shape, weight.dtype):
            weight.grad = place.copy_(gradient)
        else:
            if not may_keep or gradient.stride() != weight.stride():
                gradient = torch.empty_like(weight).copy_(gradient)
            weight.grad = gradient = self.store.keep(gradient)
            if self.store.on_disk:
                self._gradient_places[weight] = gradient
        self.store.release(weight.grad)

    def statistics(self) -> dict[str, float]:
        return self.ledger.statistics()

    def numerics(self) -> dict[str, Any]:
        return self.ledger.report()

    def close(self) -> None:
        self._loaded.clear()
