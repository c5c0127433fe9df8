"""Checking a graph that came over the network, before any of it runs."""

from collections.abc import Callable

import torch
from torch import Tensor

from modelzoo.device.emulator.arguments import torch_name
from modelzoo.device.emulator.compiler.checks import check
from modelzoo.device.emulator.compiler.costs import live_bytes, memory_blocks
from modelzoo.device.emulator.graph import BYTES, Graph, Value
from modelzoo.device.emulator.ops import kind_of
from modelzoo.device.emulator.remote.wire import Refused
from modelzoo.device.emulator.runtime.executor import Executor, resolve
from modelzoo.device.torch_internals import argument_names, tree_leaves

MAX_NODES = 200_000  # a 175B GPT-3 has a twentieth of it


def admit(text: str, pipelined: bool, memory_bytes: int) -> Graph:
    graph = Graph.from_json(text)
    if len(graph.nodes) > MAX_NODES:
        raise Refused(f"The graph has {len(graph.nodes):,} ops, and the limit is {MAX_NODES:,}.")
    for node in graph.nodes:
        if kind_of(node) is None:
            raise Refused(f"The graph uses {node.op:.80}, which is not in the op table.")
    if any(value.dtype not in BYTES or min(value.shape, default=0) < 0 for value in graph.values):
        raise Refused("The graph has a value of an unknown type or a negative size.")
    for finding in check(graph, pipelined):
        if finding.severity == "error":
            raise Refused(f"The graph does not compile: {finding.message}")
    blocks = memory_blocks(graph, batch_storages=(), mixed_precision=False)
    needed = live_bytes(len(graph.nodes), list(blocks.values()))[0].max()
    if needed > memory_bytes:
        raise Refused(
            f"The step needs {needed:,.0f} bytes of memory, and the server allows a job {memory_bytes:,}. "
            "Set train_input.micro_batch_size."
        )
    _check_shapes(graph)
    return graph


def check_tensor(name: str, tensor: object, value: Value) -> None:
    if not isinstance(tensor, Tensor) or (tuple(tensor.shape), torch_name(tensor.dtype)) != value[:2]:
        raise Refused(f"{name} is not the {value.dtype} tensor of shape {list(value.shape)} that the graph takes.")


class _ShapeChecker:
    """Stands where rounding would, and holds each op to the sizes that the graph declares for it."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def call(self, index: int, op: Callable[..., object], args: list[object], kwargs: dict[str, object]) -> object:
        node = self.graph.nodes[index]
        result = _call_on_meta(node.op, args, kwargs)
        for tensor, output in zip(tree_leaves(result), node.outputs, strict=True):
            # BatchNorm keeps other statistics on the meta device than on a CPU.
            if (
                output is not None
                and tensor.numel() > self.graph.values[output].size
                and node.name != "native_batch_norm"
            ):
                raise Refused(f"{node.op} makes a larger result than the graph declares.")
        return result


def _call_on_meta(name: str, args: list[object], kwargs: dict[str, object]) -> object:
    """An op that takes a device is given the meta device, whether the graph names none or another.

    Any other op runs where its tensors are, so it must have one.
    """
    op = resolve(name)
    parameters = argument_names(op)
    if "device" in parameters:
        position = parameters.index("device")
        if position < len(args):
            args = [*args[:position], "meta", *args[position + 1 :]]
        else:
            kwargs = kwargs | {"device": "meta"}
    elif not any(isinstance(leaf, Tensor) for leaf in tree_leaves((args, kwargs))):
        raise Refused(f"The graph gives {name} no tensor.")
    return op(*args, **kwargs)


def _check_shapes(graph: Graph) -> None:
    """Run it on the meta device, where nothing is allocated."""

    def empty(index: int) -> Tensor:
        value = graph.values[index]
        return torch.empty_strided(value.shape, value.strides, dtype=getattr(torch, value.dtype), device="meta")

    state = {name: empty(index) for name, index in (graph.parameters | graph.state).items()}
    Executor(graph, torch.device("meta")).run(list(map(empty, graph.inputs)), state, rounding=_ShapeChecker(graph))  # type: ignore[arg-type]
