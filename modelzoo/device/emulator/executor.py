"""Running a graph, one op after another, freeing each value after its last use."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from modelzoo.device.emulator import hooks  # noqa: F401 (registers the random-state ops)
from modelzoo.device.emulator.arguments import decode
from modelzoo.device.emulator.graph import Graph, Node, references


class Observer:
    """Sees each node just after it has run, and may change its results in place."""

    def after(self, index: int, tensors: list[Any]) -> None:
        raise NotImplementedError


class _Instruction(NamedTuple):
    op: Callable[..., Any]
    args: list[Any]  # decoded, apart from the positions in the next two
    tensor_args: list[tuple[int, int]]
    nested_args: list[int]
    kwargs: dict[str, Any]
    tensor_kwargs: dict[str, Any]
    outputs: list[int | None]
    gradients: list[tuple[str, int]]  # those that are final after this node
    dead: list[int]


def resolve(op: str) -> Any:
    namespace, name, overload = op.split(".")
    return getattr(getattr(getattr(torch.ops, namespace), name), overload)


class Executor:
    def __init__(self, graph: Graph, device: torch.device | None = None) -> None:
        self.graph = graph
        self.device = device or torch.device("cpu")
        self._program = [self._prepare(node) for node in graph.nodes]

        last_use, last_touch = {}, {}
        for index, node in enumerate(graph.nodes):
            for value in node.inputs + node.results:
                last_use[value] = last_touch[graph.values[value].storage] = index
        for name, value in graph.gradients.items():
            last_use[value] = last_touch.get(graph.values[value].storage, len(graph.nodes) - 1)
            self._program[last_use[value]].gradients.append((name, value))
        kept = {*graph.outputs, *graph.rebound.values()}
        for value, index in last_use.items():
            if value not in kept:
                self._program[index].dead.append(value)

    def _prepare(self, node: Node) -> _Instruction:
        def constant(argument: Any) -> bool:
            return next(references(argument), None) is None

        variable = [(position, argument) for position, argument in enumerate(node.args) if not constant(argument)]
        return _Instruction(
            op=resolve(node.op),
            args=[decode(argument, [], self.device) if constant(argument) else argument for argument in node.args],
            tensor_args=[(position, arg["value"]) for position, arg in variable if isinstance(arg, dict)],
            nested_args=[position for position, argument in variable if isinstance(argument, list)],
            kwargs={name: decode(arg, [], self.device) for name, arg in node.kwargs.items() if constant(arg)},
            tensor_kwargs={name: argument for name, argument in node.kwargs.items() if not constant(argument)},
            outputs=node.outputs,
            gradients=[],
            dead=[],
        )

    @torch.no_grad()
    def run(
        self,
        inputs: list[Tensor],
        state: Mapping[str, Tensor],
        loss_scale: Tensor | None = None,
        on_gradient: Callable[[str, Tensor], None] = lambda name, gradient: None,
        observers: tuple[Observer, ...] = (),
    ) -> tuple[list[Tensor], dict[str, Tensor]]:
        """Return the outputs and the rebound state. Each gradient goes to `on_gradient` as soon as it is final."""
        graph = self.graph
        tensors: list[Any] = [None] * len(graph.values)
        for value, tensor in zip(graph.inputs, inputs, strict=True):
            tensors[value] = tensor
        for name, value in (graph.parameters | graph.state).items():
            tensors[value] = state[name].detach()
        if graph.loss_scale is not None:
            seed = torch.ones(()) if loss_scale is None else loss_scale
            tensors[graph.loss_scale] = seed.to(
                self.device, getattr(torch, graph.values[graph.loss_scale].dtype), copy=True
            )

        for index, step in enumerate(self._program):
            self._execute(step, tensors)
            for observer in observers:
                observer.after(index, tensors)
            for name, value in step.gradients:
                on_gradient(name, tensors[value])
            for value in step.dead:
                tensors[value] = None
        return [tensors[value] for value in graph.outputs], {name: tensors[v] for name, v in graph.rebound.items()}

    def _execute(self, step: _Instruction, tensors: list[Any]) -> None:
        args, kwargs = step.args.copy(), step.kwargs
        for position, value in step.tensor_args:
            args[position] = tensors[value]
        for position in step.nested_args:
            args[position] = decode(args[position], tensors, self.device)
        if step.tensor_kwargs:
            kwargs = kwargs | {name: decode(arg, tensors, self.device) for name, arg in step.tensor_kwargs.items()}
        result = step.op(*args, **kwargs)
        results = [result] if isinstance(result, Tensor) else torch.utils._pytree.tree_leaves(result)
        for output, tensor in zip(step.outputs, results, strict=True):
            if output is not None:
                tensors[output] = tensor
