"""Running a captured whole step again, on a new batch."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from modelzoo.device.csx import Emulator
from modelzoo.device.emulator.arguments import decode
from modelzoo.device.emulator.graph import Node
from modelzoo.device.emulator.runtime.executor import resolve
from modelzoo.device.emulator.slots import named_tensors
from modelzoo.device.emulator.tracing.whole_step import HostPart, WholeStep
from modelzoo.device.host import HostCall
from modelzoo.device.stepper import Stepper
from modelzoo.device.torch_internals import tree_leaves


class Replay:
    """One run of a `WholeStep`: `run_on_device`, then `update` if it has gradients, then `finish`."""

    def __init__(self, step: WholeStep, device: Emulator) -> None:
        self.step, self.device, self.graph = step, device, step.program.graph
        self._values: list[Any] = [None] * len(self.graph.values)
        self._is_before_update = True

    def run_on_device(self, inputs: list[Tensor], loss_scale: Tensor | None) -> None:
        graph, constants = self.graph, self.step.program.constants
        tensors = named_tensors(self.device.model) | constants
        for name, value in self.step.held.items():
            self._values[value] = tensors[name].detach()
        own = dict(zip(graph.inputs, inputs, strict=True)) | {
            value: self._values[value] for value in self.step.held.values()
        }

        used = {name: tensor for name, tensor in constants.items() if name in graph.state}
        outputs = self.device.execute(graph, list(self.device.as_inputs(tuple(inputs))), loss_scale, used)
        for value, tensor in zip(graph.outputs, outputs, strict=True):
            self._values[value] = tensor
        for value in self.step.written:  # the device has worked on a copy
            own[value].detach().copy_(self._values[value])

    def update(self, stepper: Stepper, is_applied: bool) -> None:
        """Without `is_applied`, the gradients are only looked at."""
        before, after = self.step.before_update, self.step.after_update
        needs_host = before.touches_gradients or before.touches_model or after.touches_gradients or not is_applied
        if not needs_host:
            self._run_before_update()
        stepper.update((lambda: self._edit_gradients(is_applied)) if needs_host else None)
        if self._is_before_update:  # the update overflowed, so it was skipped and its gradients are gone
            for value in self.graph.gradients.values():
                self._values[value] = torch.full(self.graph.values[value].shape, torch.nan)

    def _edit_gradients(self, is_applied: bool) -> None:
        weights = dict(self.device.model.named_parameters())
        for name, value in self.graph.gradients.items():
            self._values[value] = weights[name].grad
        self._run_before_update()
        for name in self.graph.gradients.keys() | self.step.applied.keys():
            is_stepped = is_applied and name in self.step.applied
            weights[name].grad = self._values[self.step.applied[name]] if is_stepped else None

    def _run_before_update(self) -> None:
        if self._is_before_update:
            self._is_before_update = False
            self._run(self.step.before_update)

    def finish(self, stepper: Stepper) -> tuple[Any, list[HostCall]]:
        """The step's result, and its calls of `on_host`."""
        parts = [self.step.after_update]
        if self._is_before_update:
            parts.append(self.step.before_update)
        returns_weights = not set(self.step.results).isdisjoint(self.graph.parameters.values())
        needs_model = returns_weights or any(part.touches_model for part in parts)
        with stepper.host_access() if needs_model else nullcontext():
            self._run_before_update()
            self._run(self.step.after_update)
        return self.step.program.unpack([self._values[value] for value in self.step.results])

    @torch.no_grad()
    def _run(self, part: HostPart) -> None:
        for work in part.work:
            if isinstance(work, Node):
                self._run_node(work)
            else:
                work()

    def _run_node(self, node: Node) -> None:
        args = decode(node.args, self._values, self.device.host)
        kwargs = {name: decode(argument, self._values, self.device.host) for name, argument in node.kwargs.items()}
        result = resolve(node.op)(*args, **kwargs)
        for output, tensor in zip(node.outputs, tree_leaves(result), strict=True):
            if output is not None:
                self._values[output] = tensor
