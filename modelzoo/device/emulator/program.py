"""What a front end hands to the compiler: a graph, its batch axis, and what was found while making it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from modelzoo.device.emulator.findings import Finding
from modelzoo.device.emulator.graph import Graph, Node
from modelzoo.device.emulator.ops import kind_of
from modelzoo.errors import InputError

MicroBatchSize = int | Literal["auto", "explore", "disable"]


@dataclass(frozen=True)
class BatchAxis:
    """The length of the batch that a graph was captured on, and the memory that would grow with it."""

    size: int
    storages: frozenset[int]


@dataclass(frozen=True)
class Program:
    """One step, ready to compile. Nothing here depends on a framework."""

    graph: Graph
    batch: BatchAxis
    findings: Sequence[Finding] = ()
    other_arms: Graph | None = None  # where the step branches on a tensor: the graph of the other guess
    micro_batch_size: MicroBatchSize = "auto"
    is_pytorch: bool = True  # the evidence from real hardware is about PyTorch's ops, not about what others lower to
    zeros: Mapping[str, float] = field(default_factory=dict)  # the pruned share of each sparse weight

    @property
    def graphs(self) -> list[Graph]:
        return [self.graph, self.other_arms] if self.other_arms else [self.graph]

    @property
    def training(self) -> bool:
        return self.graph.loss_scale is not None


def mark_batch_axis(graph: Graph, size: int | None = None) -> BatchAxis:
    """Follow the batch from the graph's inputs through its ops. `size` is by default the first input's length.

    A value that is computed from the batch has the axis if its size is a multiple of the batch's, which allows for
    reshaping. One that is made from nothing, such as a dropout mask, has it if its first axis is as long as the batch.
    Weights, what is computed from them without the batch, and their gradients never have it, whatever their shape.
    """
    values = graph.values
    if size is None:
        size = next((values[index].shape[0] for index in graph.inputs if values[index].shape), 1)
    if size < 1:
        raise InputError("The first batch has no rows. Check the loader, and its batch size.")
    weights = {values[index].storage for index in graph.parameters.values()}
    buffers = {values[index].storage for index in graph.state.values()}
    gradients = {values[index].storage for index in weight_gradient_values(graph)}
    from_batch = {values[index].storage for index in graph.inputs}
    from_weights = set(weights)
    has_axis = dict.fromkeys(weights | buffers | gradients, False)

    def mark(index: int) -> None:
        value = values[index]
        if value.storage in from_batch:
            batched = value.size % size == 0
        else:
            batched = value.shape[:1] == (size,) and value.storage not in from_weights
        has_axis.setdefault(value.storage, batched)  # the value that allocates a storage decides, not its views

    for index in graph.inputs:
        mark(index)
    for node in graph.nodes:
        inputs, results = node.inputs, node.results
        read = {values[index].storage for index in inputs}
        made = {values[index].storage for index in results}
        if _sums_rows_away(graph, node, size):
            from_weights |= made
        elif not from_batch.isdisjoint(read):
            from_batch |= made
        elif not from_weights.isdisjoint(read) and not any(has_axis.get(storage) for storage in read):
            from_weights |= made if _keeps_size(graph, inputs, results) else set()
        for index in inputs + results:
            if values[index].storage not in has_axis:
                mark(index)
    return BatchAxis(size, frozenset(storage for storage, batched in has_axis.items() if batched))


def _sums_rows_away(graph: Graph, node: Node, rows: int) -> bool:
    """As the backward pass does for whatever was added to every row, such as a table of positions."""
    if not node.backward or node.op != "aten.sum.dim_IntList" or not node.args[1] or 0 not in node.args[1]:
        return False
    shape = graph.values[node.inputs[0]].shape
    return len(shape) > 1 and shape[0] == rows and rows not in shape[1:]


def _keeps_size(graph: Graph, inputs: list[int], results: list[int]) -> bool:
    """False where a weight is repeated, as a class token is for each row of the batch."""
    largest = max(graph.values[index].size for index in inputs)
    return all(graph.values[index].size <= largest for index in results)


def weight_gradient_values(graph: Graph) -> set[int]:
    """The gradients, and the parts that are summed, scaled or joined into them."""
    parts = set(graph.gradients.values())
    for node in reversed(graph.nodes):
        made = parts.intersection(node.results)
        if made and kind_of(node) in ("elementwise", "copy", "view"):
            sizes = {graph.values[value].size for value in made} - {1}
            joins = node.name in ("cat", "slice_backward", "stack")
            parts.update(value for value in node.inputs if joins or graph.values[value].size in sizes)
    return parts
