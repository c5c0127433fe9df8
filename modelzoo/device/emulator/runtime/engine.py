"""The emulated system at work: it runs graphs on weights in a store, and applies the optimizer beside that store."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from modelzoo.device.emulator.graph import Graph
from modelzoo.device.emulator.runtime.executor import Executor
from modelzoo.device.emulator.runtime.ledger import Ledger
from modelzoo.device.emulator.runtime.rounding import Rounding
from modelzoo.device.optimizing import step_optimizer
from modelzoo.device.store import Store


class Engine:
    def __init__(self, half: str | None, level: int, store: Store, device: torch.device | None = None) -> None:
        self.half, self.level, self.store, self.device = half, level, store, device
        self.ledger = Ledger(half)
        self._programs: list[tuple[Executor, Rounding | None]] = []
        self._gradients: dict[Tensor, Tensor] = {}  # by weight, since the last update
        self._buffers: dict[Tensor, Tensor] = {}  # on disk, a weight's gradient keeps its place

    def load(self, graph: Graph) -> int:
        rounding = Rounding(graph, self.half, self.level, self.ledger) if self.half else None
        self._programs.append((Executor(graph, self.device), rounding))
        return len(self._programs) - 1

    def run(
        self, program: int, inputs: list[Tensor], tensors: Mapping[str, Tensor], loss_scale: Tensor | None
    ) -> tuple[list[Tensor], dict[str, Tensor]]:
        """Returns the graph's outputs and its rebound state. Gradients add up here until `update`."""
        executor, rounding = self._programs[program]
        random_state = torch.get_rng_state()
        self.ledger.begin(None if loss_scale is None else float(loss_scale))

        def accumulate(name: str, gradient: Tensor) -> None:
            self._accumulate(tensors[name], gradient, name in executor.sole_gradients)

        release = self.store.release if self.store.on_disk else None
        outputs, rebound = executor.run(inputs, tensors, loss_scale, accumulate, rounding, release)
        if rounding is None and outputs and outputs[0].numel() == 1 and not outputs[0].isfinite():
            # Watching every op would slow float32 down, so only a step that has failed is run again to find the cause.
            copies = {
                name: tensor.clone() if name in executor.graph.state else tensor for name, tensor in tensors.items()
            }
            torch.set_rng_state(random_state)
            watcher = Rounding(executor.graph, None, self.level, self.ledger)
            executor.run(inputs, copies, loss_scale, lambda name, gradient: None, watcher, release)
        return outputs, rebound

    def _accumulate(self, weight: Tensor, gradient: Tensor, may_keep: bool) -> None:
        if weight in self._gradients:
            self._gradients[weight] += gradient
        elif weight in self._buffers:
            self._gradients[weight] = self._buffers[weight].copy_(gradient)
        else:
            if not may_keep or gradient.stride() != weight.stride():
                gradient = torch.empty_like(weight).copy_(gradient)
            self._gradients[weight] = self.store.keep(gradient)
            if self.store.on_disk:
                self._buffers[weight] = self._gradients[weight]
        self.store.release(self._gradients[weight])

    def gradient_norm(self, weights: list[Tensor]) -> Tensor:
        norms = []
        for gradient in (self._gradients[weight] for weight in weights if weight in self._gradients):
            norms.append(torch.linalg.vector_norm(gradient))
            self.store.release(gradient)
        return torch.linalg.vector_norm(torch.stack(norms)) if norms else torch.zeros(())

    def update(
        self, optimizer: Optimizer, divisor: Tensor | None, clip_value: float | None, skip: Tensor | None
    ) -> None:
        """An optimizer passes over a weight without a gradient, so on disk each weight gets a step of its own."""
        gradients, self._gradients = self._gradients, {}
        if skip:
            return
        for weights in ([weight] for weight in gradients) if self.store.on_disk else [list(gradients)]:
            for weight in weights:
                weight.grad = gradients[weight]
            step_optimizer(optimizer, [gradients[weight] for weight in weights], divisor, clip_value, None)
            for weight in weights:
                weight.grad = None
                if self.store.on_disk:
                    self._put_away(optimizer.state.get(weight, {}), weight, gradients[weight])

    def _put_away(self, state: dict[str, Any], *others: Tensor) -> None:
        state |= {key: self.store.keep(value) for key, value in state.items() if isinstance(value, Tensor)}
        self.store.release(*state.values(), *others)
