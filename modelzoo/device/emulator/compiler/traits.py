"""What kind of model a graph is, as far as a rate depends on it. It is read from shapes, never from names."""

from collections import Counter
from typing import NamedTuple

from modelzoo.device.emulator.compiler.costs import flops
from modelzoo.device.emulator.compiler.turns import has_weight
from modelzoo.device.emulator.graph import Value
from modelzoo.device.emulator.ops import kind_of
from modelzoo.device.emulator.program import Program


class Traits(NamedTuple):
    """Where layers differ, a size is that of the layers with most of the FLOPs."""

    width: int  # the shorter side of the weight matrices
    head_size: int | None  # None without attention
    positions: float  # the rows that one sample gives a matmul: tokens, patches, or just 1
    tokens: int | None  # in a sample: the longest row of ids that is looked up in a table
    convolution_share: float  # of the FLOPs
    trained_share: float  # of the parameters


def traits_of(program: Program) -> Traits:
    graph, rows = program.graph, program.batch.size
    widths, head_sizes, positions, by_kind = (Counter[float]() for _ in range(4))
    tokens, has_softmax = 0, False

    def is_batched(value: Value) -> bool:
        return value.storage in program.batch.storages

    for node in graph.nodes:
        if node.backward:
            continue
        kind, cost = kind_of(node), flops(graph, node)
        has_softmax |= kind == "attention" or node.name in ("_softmax", "_safe_softmax")
        if node.name == "embedding" and is_batched(ids := graph.values[node.inputs[1]]):
            tokens = max(tokens, ids.size // rows)
        if not cost:
            continue
        by_kind[kind == "convolution"] += cost
        matrices = [value for value in (graph.values[index] for index in node.touched) if len(value.shape) > 1]
        if kind == "attention":
            head_sizes[matrices[0].shape[-1]] += cost
        elif kind == "matmul" and matrices and all(map(is_batched, matrices)):  # attention, written out
            head_sizes[min(side for value in matrices for side in value.shape[-2:])] += cost
        elif kind == "matmul" and has_weight(program, node):
            weight, activation = (
                next((one for one in matrices if is_batched(one) is side), None) for side in (False, True)
            )
            if weight and activation:
                widths[min(weight.shape[-2:])] += cost
                positions[activation.size / activation.shape[-1] / rows] += cost

    trained = sum(graph.values[graph.parameters[name]].size for name in graph.gradients if name in graph.parameters)
    return Traits(
        width=int(_most(widths)),
        head_size=int(_most(head_sizes)) if has_softmax and head_sizes else None,
        positions=_most(positions) or 1,
        tokens=tokens if tokens > 1 else None,
        convolution_share=by_kind[True] / max(1, by_kind.total()),
        trained_share=trained / max(1, graph.parameter_count),
    )


def _most(flops_by_size: Counter[float]) -> float:
    return max(flops_by_size, key=flops_by_size.__getitem__, default=0)
