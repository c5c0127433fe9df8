"""The arithmetic of each node, and the size and lifetime of each piece of memory."""

import math
from dataclasses import dataclass

import numpy as np

from modelzoo.device.emulator.graph import BYTES, Graph, Node
from modelzoo.device.emulator.ops import kind_of


def flops(graph: Graph, node: Node) -> int:
    """Those of products alone, as `torch.utils.flop_counter` counts them. Attention counts in full, causal or not."""
    if node.op.startswith("tf."):
        return node.kwargs.get("flops", 0)

    def shape(position: int) -> tuple[int, ...]:
        return graph.values[node.args[position]["value"]].shape

    match node.name.removesuffix("_"):
        case "mm" | "bmm" | "mv" | "dot":
            return 2 * graph.values[node.results[0]].size * shape(0)[-1]
        case "addmm" | "baddbmm" | "addmv":
            return 2 * graph.values[node.results[0]].size * shape(1)[-1]
        case "linear_cross_entropy_step":  # the logits and both gradients
            return 6 * shape(0)[0] * math.prod(shape(1))
        case "attention_forward":
            return 2 * math.prod(shape(0)[:3]) * shape(1)[2] * (shape(0)[3] + shape(2)[3])
        case "attention_backward":
            return 4 * math.prod(shape(1)[:3]) * shape(2)[2] * (shape(1)[3] + shape(3)[3])
        case "convolution":
            positions = shape(0) if node.args[6] else graph.values[node.results[0]].shape
            return 2 * math.prod(positions) * math.prod(shape(1)[1:])
        case "convolution_backward":
            positions = shape(1) if node.args[7] else shape(0)
            return 2 * math.prod(positions) * math.prod(shape(2)[1:]) * sum(node.args[10][:2])
    return 0


def weight_gradient_values(graph: Graph) -> set[int]:
    """The gradients, and the parts that are summed, scaled or joined into them."""
    found = {value for value in graph.gradients.values() if value >= 0}
    for node in reversed(graph.nodes):
        if kind_of(node) in ("elementwise", "copy", "view") and (made := found.intersection(node.results)):
            sizes, joins = {graph.values[value].size for value in made}, node.name in ("cat", "slice_backward", "stack")
            found.update(value for value in node.inputs if joins or graph.values[value].size in sizes - {1})
    return found


@dataclass
class Block:
    """One storage that the step allocates or is fed."""

    bytes: int
    first: int  # the node that makes it
    last: int  # the last node that uses it
    grows: bool  # with the rows of the batch


def blocks(graph: Graph, rows: int, half: bool) -> dict[int, Block]:
    """By storage. Weights and buffers are not among them."""
    values, end = graph.values, max(0, len(graph.nodes) - 1)
    held = {values[value].storage for value in (graph.parameters | graph.state).values()}
    gradients = {values[value].storage for value in weight_gradient_values(graph)}
    from_batch = {values[value].storage for value in graph.inputs}
    found: dict[int, Block] = {}

    def touch(index: int, position: int) -> None:
        value = values[index]
        if value.storage in found:
            found[value.storage].last = position
        elif value.storage not in held:
            width = 2 if half and value.floating else BYTES.get(value.dtype, 4)
            by_rows = value.shape[:1] == (rows,) or (value.storage in from_batch and value.size % rows == 0)
            found[value.storage] = Block(
                value.size * width, position, position, by_rows and value.storage not in gradients
            )

    for index in graph.inputs:
        touch(index, 0)
    for position, node in enumerate(graph.nodes):
        inputs = node.inputs
        if any(values[index].storage in from_batch for index in inputs):
            from_batch.update(values[index].storage for index in node.results)
        for index in inputs + node.results:
            touch(index, position)
    for index in (*graph.outputs, *graph.rebound.values()):
        touch(index, end)
    return found


def live_bytes(nodes: int, found: list[Block]) -> tuple[np.ndarray, np.ndarray]:
    """At each node: the bytes that do not depend on the batch's rows, and those that do."""
    changes = np.zeros((2, nodes + 2))
    for block in found:
        changes[int(block.grows), block.first] += block.bytes
        changes[int(block.grows), block.last + 1] -= block.bytes
    fixed, growing = changes.cumsum(1)[:, : max(1, nodes)]
    return fixed, growing
