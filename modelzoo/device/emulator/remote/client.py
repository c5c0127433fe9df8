"""The engine behind `--cs_ip`. The weights live on the server, and the host has a copy that `fetch` renews."""

import hashlib
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from modelzoo.console import log
from modelzoo.device.emulator.compiler.systems import System
from modelzoo.device.emulator.graph import Graph, references
from modelzoo.device.emulator.ops import kind_of
from modelzoo.device.emulator.remote.connection import Connection
from modelzoo.device.emulator.remote.wire import class_name
from modelzoo.device.emulator.runtime.engine import Feed, Outcome
from modelzoo.device.emulator.slots import named_tensors
from modelzoo.device.store import Store
from modelzoo.device.torch_internals import has_step_hooks, tree_leaves
from modelzoo.device.transforms import State, TransformChain
from modelzoo.device.updater import Updater
from modelzoo.errors import InputError, RunError


def connect(address: str, asked: System | None) -> Connection:
    """Connect to a server, which must emulate the system that was asked for, if one was."""
    connection = Connection(address)
    if asked and asked != connection.system:
        connection.close()
        raise InputError(
            f"The run asks for {asked.name}, but {connection.address} is a {connection.system.name}. "
            "Leave out --system, and `system` in the params."
        )
    return connection


class RemoteEngine:
    """An `Engine`, and its own `Updater`, that passes each call on to a server.

    The server has a record for each tensor of the model: its value, and the optimizer's and the transforms' state for
    it. This side keeps a digest of each part as it last crossed. That shows what the host has changed since, even
    through `.data`, which torch's version counters miss, and only that is sent.
    """

    def __init__(
        self, connection: Connection, mixed_dtype: str | None, level: int, pipelined: bool, store: Store
    ) -> None:
        self.connection = connection
        self.store = store
        self._opening: dict[str, object] | None = {"mixed_dtype": mixed_dtype, "level": level, "pipelined": pipelined}
        self._model = nn.Module()
        self._optimizer: Optimizer | None = None
        self._transforms = TransformChain()
        self._weights: dict[str, Tensor] = {}
        self._graphs: dict[int, Graph] = {}
        self._digests: dict[str, dict[str, object]] = {}  # by tensor, and then by part
        self._written: set[str] = set()  # the weights that a graph changes itself
        self._setup: object = None  # what the server's optimizer was made from
        self._has_run = False  # since the last fetch
        self._has_updated = False  # since the last fetch
        self._has_gradients = False

    def _ask(self, request: str, **arguments: object) -> dict[str, Any]:
        if self._opening:  # not before the model has compiled, so that a job holds the device only to use it
            if self.connection.ask("open", **self._opening):
                log.info("The device at %s is busy with another job; this one waits for it.", self.connection.address)
                self.connection.next_answer()
            self._opening = None
        return self.connection.ask(request, **arguments)

    def restart(self) -> None:
        if self._has_updated:
            raise RunError(
                "The server has newer weights than the host, and starting again would lose them. Call device.sync() first."
            )
        self._digests = {name: {} for name in self._digests}
        self._setup = None
        self._has_run = False

    def attach(self, model: nn.Module, optimizer: Optimizer | None, transforms: TransformChain) -> Updater | None:
        self._model, self._optimizer, self._transforms = model, optimizer, transforms
        self._weights = dict(model.named_parameters())
        first_names: dict[Tensor, str] = {}  # a graph knows a tied tensor by only one name
        for name, tensor in named_tensors(model).items():
            first_names.setdefault(tensor, name)
        tensors = {name: tensor for tensor, name in first_names.items()} | self._weights
        if gone := self._digests.keys() - tensors.keys():
            self._drop(gone)
        # Buffers follow when a graph first needs them, so those that only the host uses are never sent.
        for name in self._weights | self._digests:
            self._send_changes(name, value=tensors[name])
        if optimizer is None:
            return None
        self._send_setup(optimizer)
        for name, weight in self._weights.items():
            self._send_changes(name, **self._states_of(name, weight))
        return self

    def _drop(self, names: Collection[str]) -> None:
        if self._has_gradients:
            raise RunError(
                f"{min(names)} was renamed or removed while the server held gradients. Change modules after the update."
            )
        self._ask("drop", names=sorted(names))
        for name in names:
            del self._digests[name]

    def _send_setup(self, optimizer: Optimizer) -> None:
        """Have the server make the optimizer and the transforms anew, if its own no longer match."""
        if has_step_hooks(optimizer):
            raise RunError(
                "The optimizer has step hooks, or a replaced step method, and the server runs no code of yours. "
                "Do that work before or after the update, or run without --cs_ip."
            )
        transforms = self._transforms.transforms.values()
        for transform in transforms:
            if own_code := transform.own_code():
                raise RunError(f"{own_code} is not modelzoo's, and the server runs no other code. Run without --cs_ip.")
        names = {weight: name for name, weight in self._weights.items()}
        # A weight that has left the model gets no gradient, so the server need not know of it.
        members = [[names[one] for one in group["params"] if one in names] for group in optimizer.param_groups]
        declarations = [{"name": transform.name, "arguments": transform.arguments()} for transform in transforms]
        layouts = {name: _layout(weight) for name, weight in self._weights.items()}
        setup = type(optimizer), repr(optimizer.defaults), members, declarations, layouts
        if setup == self._setup:
            return
        self._ask(
            "optimize",
            kind=class_name(type(optimizer)),
            defaults=optimizer.defaults,
            groups=[group | {"params": own} for group, own in zip(optimizer.param_groups, members, strict=True)],
            weights=list(self._weights),
            transforms=declarations,
        )
        self._setup = setup
        for name in self._weights:
            self._digests[name] = {"value": self._digests[name]["value"]}

    def _states_of(self, name: str, tensor: Tensor) -> dict[str, State]:
        return {
            "optimizer_state": self._optimizer.state.get(tensor, {}) if self._optimizer else {},
            "transform_state": self._transforms.state.get(name, {}),
        }

    def _send_changes(self, name: str, **parts: object) -> None:
        known = self._digests.setdefault(name, {})
        digests = {part: self._digest(content) for part, content in parts.items()}
        changed = {part: content for part, content in parts.items() if digests[part] != known.get(part)}
        if changed:
            self._ask("put", name=name, **changed)
            self.store.release(*tree_leaves(changed))
            known |= digests

    def _digest(self, content: object) -> object:
        if isinstance(content, dict):
            return {key: self._digest(item) for key, item in content.items()}
        if isinstance(content, list | tuple):
            return [self._digest(item) for item in content]
        if not isinstance(content, Tensor):
            return repr(content)
        flat = content.detach().contiguous().view(-1)
        digest = hashlib.sha256(flat.view(torch.uint8).numpy().data).digest() if flat.numel() else b""
        self.store.release(content)
        return _layout(content), digest

    def fetch(self) -> None:
        if not self._has_run:
            return
        tensors = named_tensors(self._model)
        groups = self._optimizer.param_groups if self._optimizer else ()
        optimized = {weight for group in groups for weight in group["params"]}
        for name, known in self._digests.items():
            if _is_frozen(self._weights.get(name), optimized) and name not in self._written:
                continue  # the host's copy is still right
            tensor, record = tensors[name], self._ask("get", name=name)
            self.store.release(tensor.detach().copy_(record["value"]))
            known["value"] = self._digest(tensor)
            if self._optimizer is not None and name in self._weights:
                if record["optimizer_state"]:
                    self.store.overwrite(self._optimizer.state[tensor], record["optimizer_state"])
                if record["transform_state"]:
                    self.store.overwrite(self._transforms.state.setdefault(name, {}), record["transform_state"])
                known |= {part: self._digest(state) for part, state in self._states_of(name, tensor).items()}
        self._has_run = self._has_updated = False

    def load(self, graph: Graph) -> int:
        handle = self._ask("load", graph=graph.to_json())["handle"]
        self._graphs[handle] = graph
        self._written |= _weights_written_by(graph)
        return handle

    def unload(self, handle: int) -> None:
        del self._graphs[handle]
        self._ask("unload", handle=handle)

    def run(self, handle: int, feed: Feed) -> Outcome:
        graph = self._graphs[handle]
        for name in (graph.parameters | graph.state).keys() - self._digests.keys() - feed.constants.keys():
            self._send_changes(name, value=feed.tensors[name])
        self._has_run = True
        self._has_gradients |= bool(graph.gradients) and graph.update_start is None
        answer = self._ask(
            "run",
            handle=handle,
            inputs=feed.inputs,
            constants=feed.constants,
            loss_scale=feed.loss_scale,
            random=torch.get_rng_state(),
            diverted=list(feed.gradient_filters),
        )
        torch.set_rng_state(answer["random"])
        for name in answer["diverted"]:
            with torch.no_grad():
                gradient = feed.gradient_filters[name](self._ask("take_diverted", name=name)["gradient"])
            if gradient is not None:
                self._ask("add_gradient", name=name, gradient=gradient)
        return Outcome(answer["outputs"], answer["rebound"])

    def gradient_norm(self) -> Tensor:
        self._send_gradients()
        return self._ask("norm", steps=self._transforms.steps)["norm"]

    def expose_gradients(self, divisor: Tensor | None) -> None:
        self._send_gradients()
        for name, weight in self._weights.items():
            weight.grad = self._ask("take_gradient", name=name, divisor=divisor)["gradient"]
        self._has_gradients = False

    def apply(self, divisor: Tensor | None, skip: Tensor | None) -> None:
        assert self._optimizer is not None
        self._send_gradients()
        groups = [group | {"params": None} for group in self._optimizer.param_groups]
        self._has_run = self._has_updated = True
        self._has_gradients = False
        self._ask("update", groups=groups, divisor=divisor, skip=skip, steps=self._transforms.steps)

    def transform_statistics(self) -> dict[str, float]:
        return self._ask("transform_statistics", steps=self._transforms.steps)["scalars"]

    def _send_gradients(self) -> None:
        """Whatever is in `.grad` on the host joins the server's sums."""
        for name, weight in self._weights.items():
            if weight.grad is not None:
                self._ask("add_gradient", name=name, gradient=weight.grad)
                weight.grad = None

    def statistics(self) -> dict[str, float]:
        return self._ask("statistics")["scalars"]

    def numerics(self) -> dict[str, Any]:
        return self._ask("numerics")["report"]

    def close(self) -> None:
        self.connection.close()


def _is_frozen(weight: Tensor | None, optimized: set[Tensor]) -> bool:
    return weight is not None and not weight.requires_grad and weight not in optimized


def _weights_written_by(graph: Graph) -> set[str]:
    """Those that it updates in place, as a moving average of other weights is."""
    if graph.update_start is not None:
        return set(graph.parameters)
    written = {value for node in graph.nodes if kind_of(node) != "view" for value in node.results}
    for node in graph.nodes:
        if node.name == "native_batch_norm":  # which updates its running statistics without returning them
            written.update(references(node.args[3:5]))
    storages = {graph.values[value].storage for value in written}
    return {name for name, value in graph.parameters.items() if graph.values[value].storage in storages}


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype
