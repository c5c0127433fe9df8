"""The emulated wafer as a `Device`."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only

from modelzoo.console import log
from modelzoo.device.base import Device, DeviceOptions, Step
from modelzoo.device.emulator.capture import Capture, capture, tensor_slots
from modelzoo.device.emulator.executor import Executor
from modelzoo.device.emulator.findings import merged
from modelzoo.errors import RunError


class Emulator(Device):
    name = "CSX"

    def __init__(self, options: DeviceOptions) -> None:
        self._programs: dict[Any, tuple[Capture, Executor]] = {}
        if options.half:
            log.info("The emulator computes in float32.")

    def train(self, step: Step, inputs: tuple[Any, ...], loss_scale: Tensor | None = None, last: bool = True) -> Tensor:
        return self._run(step, inputs, True, loss_scale)

    def infer(self, step: Step, inputs: tuple[Any, ...]) -> Any:
        return self._run(step, inputs, False, None)

    def _run(self, step: Step, inputs: tuple[Any, ...], backward: bool, loss_scale: Tensor | None) -> Any:
        inputs = tree_map_only(Tensor, Tensor.contiguous, self.feed(inputs))
        leaves, nesting = tree_flatten(inputs)
        key = (
            step,
            backward,
            self.model.training,
            nesting,
            *((x.shape, x.dtype) if isinstance(x, Tensor) else repr(x) for x in leaves),
        )
        if key not in self._programs:
            captured = capture(self.model, step, inputs, backward)
            if captured.findings:
                raise RunError("\n".join(map(str, merged(captured.findings))))
            self._programs[key] = captured, Executor(captured.graph)
        captured, executor = self._programs[key]
        slots = tensor_slots(self.model)
        state = {name: holder[key] for name, (holder, key) in slots.items()} | captured.constants

        def accumulate(name: str, gradient: Tensor) -> None:
            weight = state[name]
            if weight.grad is None:
                weight.grad = torch.empty_like(weight).copy_(gradient)
            else:
                weight.grad += gradient

        outputs, rebound = executor.run([x for x in leaves if isinstance(x, Tensor)], state, loss_scale, accumulate)
        for name, tensor in rebound.items():
            path, _, attribute = name.rpartition(".")
            setattr(self.model.get_submodule(path), attribute, tensor)
        result, calls = captured.unpack(outputs)
        for call in calls:
            call.function(*call.args, **call.kwargs)
        return result
