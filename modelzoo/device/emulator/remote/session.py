"""One client's turn on the server: its graphs, tensors and optimizer, and the requests that it may make."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from modelzoo.device.emulator.graph import Graph
from modelzoo.device.emulator.remote.admission import admit, check_tensor
from modelzoo.device.emulator.remote.wire import Message, Refused, class_name
from modelzoo.device.emulator.runtime.engine import Feed, LocalEngine
from modelzoo.device.numerics import FORMATS
from modelzoo.device.optimizing import lies_with_weight
from modelzoo.device.store import Store, same_layout
from modelzoo.device.torch_internals import tree_leaves, tree_map_only
from modelzoo.device.transforms import State, TransformChain, make_transform
from modelzoo.device.updater import StoreUpdater
from modelzoo.memory import usable_memory
from modelzoo.signatures import constructor_arguments

MAX_GRAPHS = 64
REQUESTS = (
    *("load", "unload", "run", "statistics", "numerics"),
    *("put", "get", "drop"),
    *("optimize", "take_diverted", "take_gradient", "add_gradient", "norm", "update", "transform_statistics"),
)


class ClientSession:
    """The server's side of a `RemoteEngine`. Each name in `REQUESTS` is a method, whose arguments are the message's."""

    def __init__(
        self,
        optimizers: Sequence[type[Optimizer]],
        store: Store,
        device: torch.device,
        mixed_dtype: str | None,
        level: int,
        pipelined: bool,
        memory_bytes: int | None = None,
    ) -> None:
        if mixed_dtype not in (None, *FORMATS) or level not in (0, 1, 2):
            raise Refused("The job asks for an unknown format or precision_opt_level.")
        self.optimizers = {class_name(kind): kind for kind in optimizers}
        self.store = store
        self.device = device
        self.pipelined = pipelined
        self.memory_bytes = memory_bytes or usable_memory()
        self.engine = LocalEngine(mixed_dtype, level, store, device)
        self.graphs: dict[int, Graph] = {}
        self.tensors: dict[str, Tensor] = {}
        self._diverted: dict[str, Tensor] = {}  # the last run's gradients that the client has hooks for
        self._updater: StoreUpdater | None = None

    def answer(self, message: Message) -> Message:
        if (request := message.pop("request", None)) not in REQUESTS:
            raise Refused(f"There is no request {request!r:.40}.")
        return getattr(self, request)(**message) or {}

    @property
    def updater(self) -> StoreUpdater:
        if self._updater is None:
            raise Refused("The job has no optimizer.")
        return self._updater

    def load(self, graph: str) -> Message:
        if len(self.graphs) >= MAX_GRAPHS:
            raise Refused(f"A job may load {MAX_GRAPHS} graphs at most.")
        memory = torch.cuda.mem_get_info(self.device)[1] if self.device.type == "cuda" else self.memory_bytes
        admitted = admit(graph, self.pipelined, memory)
        handle = self.engine.load(admitted)
        self.graphs[handle] = admitted
        return {"handle": handle}

    def unload(self, handle: int) -> None:
        del self.graphs[handle]
        self.engine.unload(handle)

    def run(
        self,
        handle: int,
        inputs: list[Tensor],
        constants: dict[str, Tensor],
        loss_scale: Tensor | None,
        random: Tensor,
        diverted: list[str],
    ) -> Message:
        """The client's generator comes and goes with each step, so the draws are those of a run in its own process.

        The gradients of the weights in `diverted` are not summed, but wait for `take_diverted`.
        """
        graph = self.graphs[handle]
        inputs, constants = self._on_device((inputs, constants))
        tensors = self.tensors | constants
        for number, (tensor, value) in enumerate(zip(inputs, graph.inputs, strict=True)):
            check_tensor(f"Input {number}", tensor, graph.values[value])
        for name, value in (graph.parameters | graph.state).items():
            check_tensor(name, tensors.get(name), graph.values[value])
        torch.set_rng_state(random)
        self._diverted = {}
        filters = {name: partial(self._diverted.__setitem__, name) for name in diverted}
        outputs, rebound = self.engine.run(handle, Feed(inputs, self.tensors, constants, loss_scale, filters))
        self.tensors |= rebound
        return {
            "outputs": outputs,
            "rebound": rebound,
            "random": torch.get_rng_state(),
            "diverted": list(self._diverted),
        }

    def statistics(self) -> Message:
        return {"scalars": self.engine.statistics()}

    def numerics(self) -> Message:
        return {"report": self.engine.numerics()}

    def put(
        self,
        name: str,
        value: Tensor | None = None,
        optimizer_state: State | None = None,
        transform_state: dict[str, State] | None = None,
    ) -> None:
        """Set the given parts of the record of a weight or buffer."""
        if value is not None and same_layout(self.tensors.get(name), value):
            self.store.release(self.tensors[name].copy_(value))
        elif value is not None:
            self.tensors[name] = self.store.keep(value.to(self.device))
        if optimizer_state is not None:
            optimizer = self.updater.optimizer
            placed = {
                key: item.to(self.device) if lies_with_weight(optimizer, key, item) else item
                for key, item in optimizer_state.items()
            }
            self.store.overwrite(optimizer.state[self.tensors[name]], placed)
        if transform_state is not None:
            self.store.overwrite(self.updater.transforms.state.setdefault(name, {}), self._on_device(transform_state))

    def get(self, name: str) -> Message:
        tensor, updater = self.tensors[name], self._updater
        record = {
            "value": tensor,
            "optimizer_state": updater.optimizer.state.get(tensor, {}) if updater else {},
            "transform_state": updater.transforms.state.get(name, {}) if updater else {},
        }
        answer = tree_map_only(Tensor, Tensor.clone, record)
        self.store.release(*tree_leaves(record))
        return answer

    def drop(self, names: list[str]) -> None:
        for name in names:
            del self.tensors[name]

    def optimize(
        self, kind: str, defaults: Message, groups: list[Message], weights: list[str], transforms: list[Message]
    ) -> None:
        """Make the optimizer and the transforms anew. `weights` names all the model's, in its order."""
        if kind not in self.optimizers:
            known = ", ".join(sorted({known.__name__ for known in self.optimizers.values()}))
            raise Refused(
                f"The optimizer {kind:.80} is not one of modelzoo's, and the server runs no other code. Use {known}."
            )
        chain = TransformChain([make_transform(**declaration) for declaration in transforms])
        make = self.optimizers[kind]
        accepted = constructor_arguments(make)
        groups = [group | {"params": [self.tensors[name] for name in group["params"]]} for group in groups]
        with self.store.placing():
            optimizer = make(groups, **{name: value for name, value in defaults.items() if name in accepted})
        named = {name: self.tensors[name] for name in weights}
        self._updater = StoreUpdater(named.items, optimizer, chain, self.store)

    def take_diverted(self, name: str) -> Message:
        return {"gradient": self._diverted.pop(name)}

    def take_gradient(self, name: str, divisor: Tensor | None) -> Message:
        """Hand over a weight's summed gradient, divided, and keep none."""
        weight = self.tensors[name]
        gradient, weight.grad = weight.grad, None
        if gradient is None:
            return {"gradient": None}
        divided = gradient.clone() if divisor is None else gradient / divisor.to(self.device)
        self.store.release(gradient)
        return {"gradient": divided}

    def add_gradient(self, name: str, gradient: Tensor) -> None:
        self.engine.add_gradient(self.tensors[name], gradient.to(self.device))

    def norm(self, steps: int) -> Message:
        self.updater.transforms.steps = steps
        return {"norm": self.updater.gradient_norm()}

    def update(self, groups: list[Message], divisor: Tensor | None, skip: Tensor | None, steps: int) -> None:
        """`groups` has the settings of the client's groups, such as this step's learning rate."""
        self.updater.transforms.steps = steps
        for ours, theirs in zip(self.updater.optimizer.param_groups, groups, strict=True):
            ours |= {key: value for key, value in theirs.items() if key != "params"}
        self.updater.apply(self._on_device(divisor), skip)

    def transform_statistics(self, steps: int) -> Message:
        self.updater.transforms.steps = steps
        return {"scalars": self.updater.transform_statistics()}

    def _on_device(self, nest: Any) -> Any:
        return tree_map_only(Tensor, lambda tensor: tensor.to(self.device), nest)
