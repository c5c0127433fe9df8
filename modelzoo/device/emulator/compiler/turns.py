"""What each layer asks of the cores and of the link, in terms that depend on neither the system nor the batch size."""

import re
from collections import defaultdict
from dataclasses import dataclass

from modelzoo.device.emulator.compiler.costs import flops, softmax_scores
from modelzoo.device.emulator.compiler.kernels import Kernel
from modelzoo.device.emulator.graph import Node
from modelzoo.device.emulator.ops import FUSED_LOSS, kind_of
from modelzoo.device.emulator.program import Program


@dataclass
class Turn:
    """One layer's time on the wafer, in one pass."""

    layer: str
    backward: bool
    positions: list[int]  # of its nodes in the graph

    # For each row of a micro-batch:
    flops: float = 0  # with one for each number that an op other than a matmul writes
    operands: float = 0  # the activations that its matmuls with a weight read and write
    scores: float = 0  # the numbers that pass through attention's softmax
    passed_bytes: float = 0  # what later layers read, and so what may wait off the wafer

    # For each micro-batch, whatever its size:
    fixed_flops: float = 0  # of ops that do not touch the batch
    matmuls: int = 0  # those that wait for a weight, or make its gradient
    parameters: int = 0  # that stream in
    gradients: int = 0  # that stream out


def layer_group(name: str) -> str:
    """The name that a stack's layers share, as in `decoder.layers.*`. It works for their kernels too."""
    return re.sub(r"(?<![^.])\d+(?=[. ]|$)", "*", name, count=1)


def has_weight(program: Program, node: Node) -> bool:
    """Whether this is a matmul or a convolution between the batch and a weight, or one that makes a weight's gradient."""
    if kind_of(node) not in ("matmul", "convolution"):
        return False
    values = (program.graph.values[value] for value in node.touched)
    return {value.storage in program.batch.storages for value in values if value.shape} == {True, False}


def turns_of(program: Program, kernels: list[Kernel]) -> list[Turn]:
    """In the order in which they start."""
    nodes = program.graph.nodes
    turns: dict[tuple[str, bool], Turn] = {}
    for kernel in kernels:
        passes = defaultdict(list)
        for position in kernel.positions:
            passes[nodes[position].backward].append(position)
        for backward, positions in passes.items():
            turn = turns.setdefault((kernel.layer, backward), Turn(kernel.layer, backward, []))
            turn.positions += positions
            turn.parameters += kernel.parameters_read
            turn.gradients += kernel.parameters_trained if backward else 0
            turn.passed_bytes += kernel.passed_bytes
            for position in positions:
                _add_node(turn, program, nodes[position])
    return sorted(turns.values(), key=lambda turn: min(turn.positions))


def _add_node(turn: Turn, program: Program, node: Node) -> None:
    graph, rows = program.graph, program.batch.size
    touched = [graph.values[value] for value in node.touched]
    activations = sum(value.size for value in touched if value.storage in program.batch.storages)
    cost = flops(graph, node) or sum(graph.values[value].size for value in node.results)
    if not activations:
        turn.fixed_flops += cost
        return
    turn.flops += cost / rows
    turn.scores += softmax_scores(graph, node) / rows
    if not has_weight(program, node):
        return

    # Some nodes do the work of several matmuls: the forward pass, the input's gradient and the weight's.
    if node.name == FUSED_LOSS:
        (positions, width), vocabulary = touched[0].shape, touched[1].shape[0]
        turn.matmuls += 3
        turn.operands += 3 * positions * (width + vocabulary) / rows
    else:
        turn.matmuls += sum(node.args[10][:2]) if node.name == "convolution_backward" else 1
        turn.operands += activations / rows
