"""Running a graph, one op after another, freeing each value after its last use."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from modelzoo.device.emulator import random_state  # noqa: F401 (registers its ops)
from modelzoo.device.emulator.arguments import decode
from modelzoo.device.emulator.graph import Graph, Node, references
from modelzoo.device.emulator.ops import kind_of
from modelzoo.device.emulator.runtime.rounding import Rounding
from modelzoo.device.torch_internals import tree_leaves, tree_map_only


class _Instruction(NamedTuple):
    op: Callable[..., Any]
    args: list[Any]  # decoded, apart from the positions in the next two
    tensor_args: list[tuple[int, int]]
    nested_args: list[int]
    kwargs: dict[str, Any]
    tensor_kwargs: dict[str, Any]
    outputs: list[int | None]
    weights: list[int]  # those that it reads
    gradients: list[tuple[str, int]]  # those that are final after this node
    dead: list[int]


def resolve(op: str) -> Any:
    namespace, name, overload = op.split(".")
    return getattr(getattr(getattr(torch.ops, namespace), name), overload)


def _may_be_finite(loss: Tensor) -> bool:
    return loss.is_meta or math.isfinite(loss)


class Executor:
    """A graph made ready to run: its arguments decoded, and the last use of each value found."""

    def __init__(self, graph: Graph, device: torch.device | None = None) -> None:
        self.graph, values = graph, graph.values
        self.device = device or torch.device("cpu")
        self._weights = {values[value].storage for value in graph.parameters.values()}
        self._program = [self._prepare(node) for node in graph.nodes]
        self._update_start = len(graph.nodes) if graph.update_start is None else graph.update_start
        self._forward_nodes = sum(not node.backward for node in graph.nodes[: self._update_start])

        last_use, last_touch = {}, {}
        for index, node in enumerate(graph.nodes):
            for value in node.touched:
                last_use[value] = last_touch[values[value].storage] = index
        for name, value in graph.gradients.items() if graph.update_start is None else ():
            last_use[value] = last_touch.get(values[value].storage, len(graph.nodes) - 1)
            self._program[last_use[value]].gradients.append((name, value))
        kept = {*graph.outputs, *graph.rebound.values()}
        for value, index in last_use.items():
            if value not in kept:
                self._program[index].dead.append(value)

        given = [*graph.inputs, *graph.parameters.values(), *graph.state.values()]
        owners = Counter(values[value].storage for value in (*graph.gradients.values(), *kept, *given))
        # Nothing else refers to the memory of these, so whoever is handed one may keep it.
        self.sole_gradients = {name for name, value in graph.gradients.items() if owners[values[value].storage] == 1}

    def _prepare(self, node: Node) -> _Instruction:
        def constant(argument: Any) -> bool:
            return not references([argument])

        variable = [(position, argument) for position, argument in enumerate(node.args) if not constant(argument)]
        reads = () if kind_of(node) == "view" else node.inputs
        return _Instruction(
            op=self._laying_out(node) if self._may_lay_out_otherwise(node) else resolve(node.op),
            args=[decode(argument, [], self.device) if constant(argument) else argument for argument in node.args],
            tensor_args=[(position, arg["value"]) for position, arg in variable if isinstance(arg, dict)],
            nested_args=[position for position, argument in variable if isinstance(argument, list)],
            kwargs={name: decode(arg, [], self.device) for name, arg in node.kwargs.items() if constant(arg)},
            tensor_kwargs={name: argument for name, argument in node.kwargs.items() if not constant(argument)},
            outputs=node.outputs,
            weights=[value for value in reads if self.graph.values[value].storage in self._weights],
            gradients=[],
            dead=[],
        )

    def _may_lay_out_otherwise(self, node: Node) -> bool:
        """Even on the CPU, BatchNorm lays out the result for a transposed input otherwise than fake tensors expect."""
        return self.device.type == "cuda" or (self.device.type == "cpu" and "batch_norm" in node.name)

    def _laying_out(self, node: Node) -> Callable[..., Any]:
        """A graph's views count on the layouts of its capture, and its draws on the CPU's generator."""
        op, draws = resolve(node.op), kind_of(node) == "random" or node.name == "native_dropout"

        def laid_out(tensor: Any, output: int | None) -> Any:
            value = None if output is None else self.graph.values[output]
            if (
                value is None
                or tensor is None  # a gradient that was not asked for
                or tuple(tensor.shape) != value.shape
                or (tensor.device.type == self.device.type and tensor.stride() == value.strides)
            ):
                return tensor
            return torch.empty_strided(value.shape, value.strides, dtype=tensor.dtype, device=self.device).copy_(tensor)

        def run(*args: Any, **kwargs: Any) -> Any:
            if draws:
                result = op(
                    *tree_map_only(Tensor, Tensor.cpu, args),
                    **kwargs | ({"device": "cpu"} if "device" in kwargs else {}),
                )
            else:
                result = op(*args, **kwargs)
            if node.name.endswith("_"):
                return args[0].copy_(result) if draws else result
            return [laid_out(*pair) for pair in zip(tree_leaves(result), node.outputs, strict=True)]

        return op if kind_of(node) == "view" else run

    @torch.no_grad()
    def run(
        self,
        inputs: list[Tensor],
        state: Mapping[str, Tensor],
        loss_scale: Tensor | None = None,
        on_gradient: Callable[[str, Tensor], None] = lambda name, gradient: None,
        rounding: Rounding | None = None,
        release: Callable[..., None] | None = None,
    ) -> tuple[list[Tensor], dict[str, Tensor]]:
        """Return the outputs and the rebound state.

        Each gradient goes to `on_gradient` as soon as it is final, and each weight to `release` after each use.
        If the graph's own update is left out, the outputs that it would have made are None.
        """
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

        def execute(start: int, end: int) -> None:
            for index, step in enumerate(self._program[start:end], start):
                self._execute(index, step, tensors, rounding)
                if release:
                    release(*(tensors[value] for value in step.weights))
                for name, value in step.gradients:
                    on_gradient(name, tensors[value])
                for value in step.dead:
                    tensors[value] = None

        execute(0, self._forward_nodes)
        with torch.profiler.record_function("backward"):
            execute(self._forward_nodes, self._update_start)
        if graph.update_start is not None and _may_be_finite(tensors[graph.outputs[0]]):
            execute(self._update_start, len(self._program))
        return [tensors[value] for value in graph.outputs], {name: tensors[v] for name, v in graph.rebound.items()}

    def _execute(self, index: int, step: _Instruction, tensors: list[Any], rounding: Rounding | None) -> None:
        args, kwargs = step.args.copy(), step.kwargs
        for position, value in step.tensor_args:
            args[position] = tensors[value]
        for position in step.nested_args:
            args[position] = decode(args[position], tensors, self.device)
        if step.tensor_kwargs:
            kwargs = kwargs | {name: decode(arg, tensors, self.device) for name, arg in step.tensor_kwargs.items()}
        result = rounding.call(index, step.op, args, kwargs) if rounding else step.op(*args, **kwargs)
        for output, tensor in zip(
            step.outputs, [result] if isinstance(result, Tensor) else tree_leaves(result), strict=True
        ):
            if output is not None:
                tensors[output] = tensor
