"""The arithmetic of each node, and the size and lifetime of each piece of memory."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from modelzoo.device.emulator.graph import BYTES, Graph, Node


def flops(graph: Graph, node: Node) -> int:
    """Those of matmuls, convolutions and attention alone, as `torch.utils.flop_counter` counts them.

    Attention counts in full, causal or not, but only within its window.
    """

    def shape(position: int) -> tuple[int, ...]:
        return graph.values[node.args[position]["value"]].shape

    match node.name.removesuffix("_"):
        case "mm" | "bmm" | "mv" | "dot":
            return 2 * graph.values[node.results[0]].size * shape(0)[-1]
        case "addmm" | "baddbmm" | "addmv":
            return 2 * graph.values[node.results[0]].size * shape(1)[-1]
        case "addbmm":
            return 2 * math.prod(shape(1)) * shape(2)[-1]
        case "linear_cross_entropy_step":  # the logits, their input's gradient, and that of the trained columns
            rows, width = shape(0)
            return 2 * rows * (2 * shape(1)[0] * width + graph.values[node.results[2]].size)
        case "attention_forward":
            return 2 * math.prod(shape(0)[:3]) * shape(1)[2] * (shape(0)[3] + shape(2)[3])
        case "attention_backward":
            return 4 * math.prod(shape(1)[:3]) * shape(2)[2] * (shape(1)[3] + shape(3)[3])
        case "causal_attention_forward":
            return 4 * math.prod(shape(0)) * _visible_keys(shape(1)[2], *node.args[4:6])
        case "causal_attention_backward":
            return 8 * math.prod(shape(1)) * _visible_keys(shape(2)[2], *node.args[8:10])
        case "convolution":
            positions = shape(0) if node.args[6] else graph.values[node.results[0]].shape
            return 2 * math.prod(positions) * math.prod(shape(1)[1:])
        case "convolution_backward":
            positions = shape(1) if node.args[7] else shape(0)
            return 2 * math.prod(positions) * math.prod(shape(2)[1:]) * sum(node.args[10][:2])
    return 0


def softmax_scores(graph: Graph, node: Node) -> int:
    """The numbers that pass through the node's softmax: in attention, one for each pair of a query and a key."""
    if node.name in ("_softmax", "_safe_softmax"):
        return graph.values[node.results[0]].size
    if node.name not in ("attention_forward", "causal_attention_forward"):
        return 0
    queries, keys = (graph.values[value].shape for value in node.inputs[:2])
    visible = _visible_keys(keys[2], *node.args[4:6]) if node.name == "causal_attention_forward" else keys[2]
    return math.prod(queries[:3]) * visible


def _visible_keys(keys: int, window: int | None, sinks: int) -> int:
    return keys if window is None else min(keys, window + sinks)


@dataclass
class Block:
    """One storage that the step allocates or is fed."""

    bytes: int
    first: int  # the node that makes it
    last: int  # the last node that uses it
    grows: bool  # with the rows of the batch


def memory_blocks(graph: Graph, batch_storages: Collection[int], mixed_precision: bool) -> dict[int, Block]:
    """By storage. Weights and buffers are not among them."""
    values = graph.values
    persistent = {values[value].storage for value in (graph.parameters | graph.state).values()}
    blocks: dict[int, Block] = {}

    def touch(index: int, position: int) -> None:
        value = values[index]
        if value.storage in blocks:
            blocks[value.storage].last = position
        elif value.storage not in persistent:
            width = 2 if mixed_precision and value.floating else BYTES.get(value.dtype, 4)
            blocks[value.storage] = Block(value.size * width, position, position, value.storage in batch_storages)

    for index in graph.inputs:
        touch(index, 0)
    for position, node in enumerate(graph.nodes):
        for index in node.touched:
            touch(index, position)
    for index in (*graph.outputs, *graph.rebound.values()):
        touch(index, max(0, len(graph.nodes) - 1))
    return blocks


def live_bytes(nodes: int, blocks: list[Block]) -> tuple[np.ndarray, np.ndarray]:
    """At each node: the bytes that do not depend on the batch's rows, and those that do."""
    changes = np.zeros((2, nodes + 2))
    for block in blocks:
        changes[int(block.grows), block.first] += block.bytes
        changes[int(block.grows), block.last + 1] -= block.bytes
    fixed, growing = changes.cumsum(1)[:, : max(1, nodes)]
    return fixed, growing
