"""One client's job on the server: its graphs, tensors and optimizer, and the requests that it may make."""

import inspect
import os
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from modelzoo.device.emulator.graph import Graph
from modelzoo.device.emulator.remote.admission import admit, check_tensor
from modelzoo.device.emulator.remote.wire import Refused
from modelzoo.device.emulator.runtime.engine import Engine
from modelzoo.device.numerics import FORMATS
from modelzoo.device.optimizing import lies_with_weight
from modelzoo.device.store import Store

MAX_GRAPHS = 64
REQUESTS = ("load", "put", "get", "optimize", "run", "norm", "update", "statistics", "numerics")


def full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


class Job:
    def __init__(
        self,
        optimizers: list[type[Optimizer]],
        store: Store,
        device: torch.device,
        half: str | None,
        level: int,
        pipelined: bool,
    ) -> None:
        if half not in (None, *FORMATS) or level not in (0, 1, 2):
            raise Refused("The job asks for an unknown format or precision_opt_level.")
        self.optimizers = {full_name(kind): kind for kind in optimizers}
        self.store, self.device, self.pipelined = store, device, pipelined
        self.engine = Engine(half, level, store, device)
        self.graphs: list[Graph] = []
        self.tensors: dict[str, Tensor] = {}
        self.optimizer: Optimizer | None = None

    def answer(self, message: dict[str, Any]) -> dict[str, Any]:
        if (request := message.pop("request", None)) not in REQUESTS:
            raise Refused(f"There is no request {request!r:.40}.")
        return getattr(self, request)(**message) or {}

    def load(self, graph: str) -> dict[str, Any]:
        if len(self.graphs) >= MAX_GRAPHS:
            raise Refused(f"A job may load {MAX_GRAPHS} graphs at most.")
        if self.device.type == "cuda":
            memory = torch.cuda.mem_get_info(self.device)[1]
        else:
            memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        self.graphs.append(admit(graph, self.pipelined, memory))
        return {"program": self.engine.load(self.graphs[-1])}

    def put(self, name: str, value: Tensor, state: dict[str, Any] | None = None) -> None:
        """Set a weight or buffer, and with `state` what the optimizer keeps for it."""
        if name in self.tensors and self.tensors[name].shape == value.shape:
            self.store.release(self.tensors[name].copy_(value))
        else:
            self.tensors[name] = self.store.keep(value.to(self.device))
        if state and self.optimizer:
            self.optimizer.state[self.tensors[name]] = {
                key: self.store.keep(item.to(self.device)) if lies_with_weight(self.optimizer, key, item) else item
                for key, item in state.items()
            }

    def get(self, name: str) -> dict[str, Any]:
        tensor = self.tensors[name]
        state = self.optimizer.state.get(tensor, {}) if self.optimizer else {}
        answer = tree_map_only(Tensor, Tensor.clone, {"value": tensor, "state": state})
        self.store.release(tensor, *state.values())
        return answer

    def optimize(self, kind: str, defaults: dict[str, Any], groups: list[dict[str, Any]]) -> None:
        if kind not in self.optimizers:
            known = ", ".join(sorted({known.__name__ for known in self.optimizers.values()}))
            raise Refused(
                f"The optimizer {kind:.80} is not one of modelzoo's, and the server runs no other code. Use {known}."
            )
        make = self.optimizers[kind]
        takes = {name for owner in make.__mro__[:2] for name in inspect.signature(owner.__init__).parameters}  # type: ignore[misc]
        groups = [group | {"params": [self.tensors[name] for name in group["params"]]} for group in groups]
        with self.store.placing():
            self.optimizer = make(groups, **{name: value for name, value in defaults.items() if name in takes})

    def run(
        self,
        program: int,
        inputs: list[Tensor],
        constants: dict[str, Tensor],
        loss_scale: Tensor | None,
        random: Tensor,
    ) -> dict[str, Any]:
        """The client's generator comes and goes with each step, so the draws are those of a run in its own process."""
        graph = self.graphs[program]
        inputs, constants = tree_map_only(Tensor, lambda tensor: tensor.to(self.device), (inputs, constants))
        tensors = self.tensors | constants
        for number, (tensor, value) in enumerate(zip(inputs, graph.inputs, strict=True)):
            check_tensor(f"Input {number}", tensor, graph.values[value])
        for name, value in (graph.parameters | graph.state).items():
            check_tensor(name, tensors.get(name), graph.values[value])
        torch.set_rng_state(random)
        outputs, rebound = self.engine.run(program, inputs, tensors, loss_scale)
        self.tensors |= rebound
        return {"outputs": outputs, "rebound": rebound, "random": torch.get_rng_state()}

    def norm(self, names: list[str]) -> dict[str, Any]:
        return {"norm": self.engine.gradient_norm([self.tensors[name] for name in names])}

    def update(
        self, groups: list[dict[str, Any]], divisor: Tensor | None, clip_value: float | None, skip: Tensor | None
    ) -> None:
        if self.optimizer is None:
            raise Refused("The job has no optimizer.")
        for ours, theirs in zip(self.optimizer.param_groups, groups, strict=True):
            ours |= {key: value for key, value in theirs.items() if key != "params"}
        self.engine.update(self.optimizer, None if divisor is None else divisor.to(self.device), clip_value, skip)

    def statistics(self) -> dict[str, Any]:
        return {"scalars": self.engine.ledger.statistics()}

    def numerics(self) -> dict[str, Any]:
        return {"report": self.engine.ledger.report()}
