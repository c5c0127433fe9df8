"""Turning the summed gradients into new weights, in the place where both are kept."""

from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from modelzoo.device import torch_internals
from modelzoo.device.optimizing import is_stock, step_optimizer
from modelzoo.device.store import Store
from modelzoo.device.transforms import TransformChain

NamedWeights = Callable[[], Iterable[tuple[str, Tensor]]]


class Updater(Protocol):
    """What a `Stepper` asks of the place where the gradients are summed."""

    def gradient_norm(self) -> Tensor:
        """The 2-norm of all gradients together, still multiplied by the loss scale."""

    def expose_gradients(self, divisor: Tensor | None) -> None:
        """Divide the gradients and leave them in `.grad` on the host. What is there later is what counts."""

    def apply(self, divisor: Tensor | None, skip: Tensor | None) -> None:
        """Divide the gradients, and run the transforms and the optimizer unless `skip`. Then clear the gradients."""

    def transform_statistics(self) -> dict[str, float]:
        """What the transforms have to log."""


class LocalUpdater:
    """Updates weights that are in this process and have their gradients in `.grad`.

    It lists the weights afresh for each update, so that one which was frozen or absent at first is not missed.
    """

    def __init__(self, named_weights: NamedWeights, optimizer: Optimizer, transforms: TransformChain) -> None:
        self.named_weights = named_weights
        self.optimizer = optimizer
        self.transforms = transforms
        # A user's optimizer may also train tensors that are no part of the model.
        known = {id(weight) for _, weight in named_weights()}
        others = [weight for group in optimizer.param_groups for weight in group["params"] if id(weight) not in known]
        self._others = [(f"<optimizer's weight {number}>", weight) for number, weight in enumerate(others)]

    def gradient_norm(self) -> Tensor:
        return torch.nn.utils.get_total_norm(list(self._gradients_for_norm(self._with_gradients())))

    def _gradients_for_norm(self, weights: dict[str, Tensor]) -> Iterator[Tensor]:
        for (name, weight), gradient in zip(weights.items(), self._gradients(weights), strict=True):
            yield self.transforms.gradient_for_norm(name, weight, gradient, self.optimizer)

    def transform_statistics(self) -> dict[str, float]:
        return self.transforms.statistics()

    def expose_gradients(self, divisor: Tensor | None) -> None:
        if divisor is not None:
            torch_internals.divide_all(self._gradients(self._with_gradients()), divisor)

    def apply(self, divisor: Tensor | None, skip: Tensor | None) -> None:
        self._step_and_clear(self._with_gradients(), divisor, skip)

    def _with_gradients(self) -> dict[str, Tensor]:
        return {name: weight for name, weight in (*self.named_weights(), *self._others) if weight.grad is not None}

    def _gradients(self, weights: dict[str, Tensor]) -> list[Tensor]:
        return [weight.grad for weight in weights.values() if weight.grad is not None]

    def _step_and_clear(self, weights: dict[str, Tensor], divisor: Tensor | None, skip: Tensor | None) -> None:
        optimizer = self.optimizer
        if not self.transforms and torch_internals.unscales_in_kernel(optimizer) and is_stock(optimizer):
            self._step_fused(divisor, skip)
        elif not skip:
            if divisor is not None:
                torch_internals.divide_all(self._gradients(weights), divisor)
            if self.transforms:
                self.transforms.before_step(weights, optimizer)
            step_optimizer(optimizer)
            if self.transforms:
                self.transforms.after_step(weights, optimizer)
        for weight in weights.values():
            weight.grad = None

    def _step_fused(self, divisor: Tensor | None, skip: Tensor | None) -> None:
        """The optimizer's kernel divides and skips, which saves a pass over the gradients and a wait for the GPU."""
        if skip is not None and skip.is_cpu:
            if skip:
                return
            skip = None
        torch_internals.set_kernel_scaling(self.optimizer, divisor, skip)
        step_optimizer(self.optimizer)
        torch_internals.set_kernel_scaling(self.optimizer, None, None)


class StoreUpdater(LocalUpdater):
    """Updates weights in a `Store`. If that is on disk, only one weight at a time comes into memory."""

    def __init__(
        self, named_weights: NamedWeights, optimizer: Optimizer, transforms: TransformChain, store: Store
    ) -> None:
        super().__init__(named_weights, optimizer, transforms)
        self.store = store

    def gradient_norm(self) -> Tensor:
        norms, weights = [], self._with_gradients()
        for (name, weight), gradient in zip(weights.items(), self._gradients_for_norm(weights), strict=True):
            norms.append(torch.linalg.vector_norm(gradient))
            self.store.release(weight.grad, *torch_internals.tree_leaves(self.transforms.state.get(name)))
        return torch.linalg.vector_norm(torch.stack(norms)) if norms else torch.zeros(())

    def apply(self, divisor: Tensor | None, skip: Tensor | None) -> None:
        if not self.store.on_disk:
            super().apply(divisor, skip)
        elif is_stock(self.optimizer):
            self._step_one_by_one(divisor, skip)
        else:
            self._step_whole(divisor, skip)

    def _step_one_by_one(self, divisor: Tensor | None, skip: Tensor | None) -> None:
        """An optimizer passes over a weight that has no gradient, so each call of `step` is shown only one."""
        weights = self._with_gradients()
        gradients = self._gradients(weights)
        for weight in weights.values():
            weight.grad = None
        for (name, weight), gradient in zip(weights.items(), gradients, strict=True):
            weight.grad = gradient
            self._step_and_clear({name: weight}, divisor, skip)
            self.store.put_away(self.optimizer.state.get(weight, {}), *self.transforms.state.get(name, {}).values())
            self.store.release(weight, gradient)

    def _step_whole(self, divisor: Tensor | None, skip: Tensor | None) -> None:
        """An unknown optimizer may count its calls, or look across weights. Its state stays where it made it."""
        weights = self._with_gradients()
        gradients = self._gradients(weights)
        self._step_and_clear(weights, divisor, skip)
        for name, weight in weights.items():
            self.store.put_away(*self.transforms.state.get(name, {}).values())
            self.store.release(weight, *self.optimizer.state.get(weight, {}).values())
        self.store.release(*gradients)
