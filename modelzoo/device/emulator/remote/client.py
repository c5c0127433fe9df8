"""The device behind `--cs_ip`. It compiles here; the weights then live on the server until `sync` fetches them."""

from contextlib import closing
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from modelzoo.console import log
from modelzoo.device.base import DeviceOptions
from modelzoo.device.emulator.compiler.systems import System
from modelzoo.device.emulator.device import Emulator
from modelzoo.device.emulator.remote.connection import Connection
from modelzoo.device.emulator.remote.job import full_name
from modelzoo.device.emulator.tracing.capture import Capture, tensor_slots
from modelzoo.errors import InputError


def system_at(connection: Connection, asked: System | None) -> System:
    if asked and asked != connection.system:
        connection.close()
        raise InputError(
            f"The run asks for {asked.name}, but {connection.address} is a {connection.system.name}. Leave out --system."
        )
    return connection.system


class RemoteEmulator(Emulator):
    def __init__(self, options: DeviceOptions) -> None:
        self.connection = Connection(str(options.cs_ip))
        system = system_at(self.connection, options.system)
        super().__init__(options)
        self.system = system
        self._opened = False
        self._loaded: dict[int, Capture] = {}
        self._sent: set[str] = set()
        self._optimizer: Optimizer | None = None

    def _ask(self, request: str, **arguments: Any) -> dict[str, Any]:
        if not self._opened:  # not before the model has compiled, so that a job holds the device only to use it
            pipelined = self.options.execution_strategy == "pipeline"
            if self.connection.ask("open", half=self.half, level=self.options.precision_opt_level, pipelined=pipelined):
                log.info("The device at %s is busy with another job; this one waits for it.", self.connection.address)
                self.connection.next_answer()
            self._opened = True
        return self.connection.ask(request, **arguments)

    def start(self, optimizer: Optimizer | None) -> None:
        self._optimizer, self._sent = optimizer, set()
        self._names: dict[Tensor, str] = {weight: name for name, weight in self.model.named_parameters()}
        for weight, name in self._names.items():
            self._put(name, weight)
        if optimizer:
            groups = [
                group | {"params": [self._names[weight] for weight in group["params"]]}
                for group in optimizer.param_groups
            ]
            self._ask("optimize", kind=full_name(type(optimizer)), defaults=optimizer.defaults, groups=groups)
            for weight, state in optimizer.state.items():
                self._put(self._names[weight], weight, state)

    def _put(self, name: str, tensor: Tensor, state: dict[str, Any] = {}) -> None:
        self._ask("put", name=name, value=tensor, state=state)
        self.store.release(tensor, *state.values())
        self._sent.add(name)

    def sync(self) -> None:
        for name, (holder, slot) in tensor_slots(self.model).items():
            if name in self._sent:
                answer, tensor = self._ask("get", name=name), holder[slot]
                self.write(tensor, answer["value"])
                for key, value in answer["state"].items() if self._optimizer else ():
                    state = self._optimizer.state[tensor]  # type: ignore[union-attr]
                    if isinstance(state.get(key), Tensor):
                        self.write(state[key], value)
                    else:
                        state[key] = self.place(value, tensor) if isinstance(value, Tensor) else value

    def _load(self, captured: Capture) -> int:
        program = self._ask("load", graph=captured.graph.to_json())["program"]
        self._loaded[program] = captured
        return program

    def _execute(
        self, program: int, inputs: list[Tensor], tensors: dict[str, Tensor], loss_scale: Tensor | None
    ) -> tuple[list[Tensor], dict[str, Tensor]]:
        graph, constants = self._loaded[program].graph, self._loaded[program].constants
        for name in (graph.parameters | graph.state).keys() - self._sent - constants.keys():
            self._put(name, tensors[name])
        answer = self._ask(
            "run",
            program=program,
            inputs=inputs,
            constants=constants,
            loss_scale=loss_scale,
            random=torch.get_rng_state(),
        )
        torch.set_rng_state(answer["random"])
        return answer["outputs"], answer["rebound"]

    def gradient_norm(self) -> Tensor:
        return self._ask("norm", names=[self._names[weight] for weight in self.weights])["norm"]

    def update(
        self,
        optimizer: Optimizer,
        divisor: Tensor | None = None,
        clip_value: float | None = None,
        skip: Tensor | None = None,
    ) -> None:
        groups = [group | {"params": None} for group in optimizer.param_groups]
        self._ask("update", groups=groups, divisor=divisor, clip_value=clip_value, skip=skip)

    def statistics(self) -> dict[str, float]:
        return self._ask("statistics")["scalars"] if self.half else {}

    def numerics(self) -> dict[str, Any]:
        return self._ask("numerics")["report"]

    def close(self) -> None:
        with closing(self.connection):
            super().close()
