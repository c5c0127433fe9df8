"""The arithmetic that pruned weights spare: a share of each matmul or convolution with one, or for its gradient."""

from collections.abc import Mapping
from dataclasses import replace

from modelzoo.device.emulator.compiler.costs import flops
from modelzoo.device.emulator.compiler.turns import Turn, has_weight
from modelzoo.device.emulator.graph import Graph
from modelzoo.device.emulator.ops import kind_of
from modelzoo.device.emulator.program import Program

_RESHAPING = ("view", "copy")


def sparse_turns(program: Program, turns: list[Turn]) -> list[Turn]:
    """The turns without the FLOPs of `program.zeros`. Attention's own products, and all other costs, stay as they are."""
    graph, rows = program.graph, program.batch.size
    of_weights, of_gradients = _weight_copies(graph, program.zeros), _gradient_parts(graph, program.zeros)
    lighter = []
    for turn in turns:
        spared = 0.0
        for node in (graph.nodes[position] for position in turn.positions):
            if has_weight(program, node):
                shares = [of_weights.get(graph.values[value].storage, 0) for value in node.inputs]
                shares += [of_gradients.get(value, 0) for value in node.results]
                spared += max(shares) * flops(graph, node) / rows
        lighter.append(replace(turn, flops=turn.flops - spared))
    return lighter


def _weight_copies(graph: Graph, zeros: Mapping[str, float]) -> dict[int, float]:
    """The share of zeros by storage, for the weights and for their copies in another layout or type."""
    shares = {graph.values[value].storage: zeros[name] for name, value in graph.parameters.items() if name in zeros}
    for node in graph.nodes:
        read = {graph.values[value].storage for value in node.inputs}
        if len(read) == 1 and read <= shares.keys() and kind_of(node) in _RESHAPING:
            shares |= dict.fromkeys((graph.values[value].storage for value in node.results), shares[read.pop()])
    return shares


def _gradient_parts(graph: Graph, zeros: Mapping[str, float]) -> dict[int, float]:
    """The share that is not needed by value, for the gradients and for what is summed or joined into them."""
    shares = {value: zeros[name] for name, value in graph.gradients.items() if name in zeros}
    for node in reversed(graph.nodes):
        made = [shares[value] for value in node.results if value in shares]
        if made and (kind_of(node) in _RESHAPING or node.name.removesuffix("_") == "add"):
            shares |= dict.fromkeys(node.inputs, made[0])
    return shares
