"""Grouping a graph's ops into kernels: one for each matmul, look-up or loss, with the small ops around it."""

import re
from dataclasses import dataclass, field

from modelzoo.device.emulator.compiler.costs import Block, flops
from modelzoo.device.emulator.graph import Graph, Node
from modelzoo.device.emulator.ops import MATMUL_KINDS, kind_of

_LEADING = (*MATMUL_KINDS, "embedding", "norm", "loss")
_MASTER_BYTES = 4  # weights, their gradients and optimizer state are float32 where they are kept


@dataclass
class Kernel:
    """Arithmetic and activations are for one sample, forward and backward together."""

    name: str
    kind: str
    layer: str
    file: str
    line: int
    ops: int = 0
    flops: float = 0
    forward_flops: float = 0
    elements: float = 0  # that its ops write
    parameters: int = 0  # a tied weight belongs to the first kernel that reads it
    parameters_read: int = 0
    parameters_trained: int = 0  # of those that it reads
    weight_bytes: float = 0  # with their gradients
    optimizer_bytes: float = 0
    activation_bytes: float = 0  # made here, and kept for the backward pass
    passed_bytes: float = 0  # made here, and read by a later layer
    largest_bytes: float = 0
    positions: list[int] = field(default_factory=list)  # of its nodes in the graph

    @property
    def work(self) -> float:
        """FLOPs, with one for each element that an op writes, so that a kernel without matmuls takes time too."""
        return self.flops + self.elements


def layer_of(module: str) -> str:
    """A module's path up to its first index, as in `decoder.layers.3`, or else its first two names."""
    indexed = re.match(r"(?:[^.]+\.)*?\d+(?=\.|$)", module)
    return indexed[0] if indexed else ".".join(module.split(".")[:2]) or "(model)"


def _grouped(graph: Graph) -> list[Kernel]:
    working = [(position, node, kind_of(node) or "unsupported") for position, node in enumerate(graph.nodes)]
    working = [entry for entry in working if entry[2] != "view"]
    kernels: dict[tuple[str, str, int], Kernel] = {}
    in_module: dict[str, list[Kernel]] = {}

    def new(node: Node, kind: str) -> Kernel:
        module, file, line = node.source[:3]
        kernel = kernels[module, kind, line] = Kernel(module or "(model)", kind, layer_of(module), file, line)
        in_module.setdefault(module, []).append(kernel)
        return kernel

    for _, node, kind in working:
        if kind in _LEADING and not node.backward and (node.source.module, kind, node.source.line) not in kernels:
            new(node, kind)
    for position, node, kind in working:
        module, line = node.source.module, node.source.line
        siblings = in_module.get(module) or [new(node, kind)]
        kernel = kernels.get((module, kind, line)) or min(siblings, key=lambda other: abs(other.line - line))
        kernel.positions.append(position)
    for siblings in in_module.values():
        for kernel in siblings if len(siblings) > 1 else ():
            repeated = sum(other.kind == kernel.kind for other in siblings) > 1
            kernel.name += f" ({kernel.kind}, line {kernel.line})" if repeated else f" ({kernel.kind})"
    return sorted(kernels.values(), key=lambda kernel: kernel.positions[0])


def kernels_of(graph: Graph, blocks: dict[int, Block], rows: int, optimizer_slots: float) -> list[Kernel]:
    kernels, values = _grouped(graph), graph.values
    owner = {position: kernel for kernel in kernels for position in kernel.positions}
    weights = {
        values[value].storage: (values[value].size, name in graph.gradients) for name, value in graph.parameters.items()
    }
    counted: set[int] = set()
    passed = set()
    for kernel in kernels:
        read = set()
        for node in (graph.nodes[position] for position in kernel.positions):
            cost = flops(graph, node) / rows
            kernel.ops += 1
            kernel.flops += cost
            kernel.forward_flops += 0 if node.backward else cost
            kernel.elements += sum(values[value].size for value in node.results) / rows
            storages = {values[value].storage for value in node.inputs}
            read |= storages & weights.keys()
            for storage in () if node.backward else storages & blocks.keys():
                if owner.get(blocks[storage].first, kernel).layer != kernel.layer:
                    passed.add(storage)
        kernel.parameters_read = sum(weights[storage][0] for storage in read)
        kernel.parameters_trained = sum(weights[storage][0] for storage in read if weights[storage][1])
        for size, trained in (weights[storage] for storage in read - counted):
            kernel.parameters += size
            kernel.weight_bytes += size * _MASTER_BYTES * (1 + trained)
            kernel.optimizer_bytes += size * _MASTER_BYTES * optimizer_slots * trained
        counted |= read
    for storage, block in blocks.items():
        if block.grows and (maker := owner.get(block.first)):
            saved = graph.nodes[block.last].backward and not graph.nodes[block.first].backward
            maker.activation_bytes += saved * block.bytes / rows
            maker.passed_bytes += (storage in passed) * block.bytes / rows
            maker.largest_bytes = max(maker.largest_bytes, block.bytes / rows)
    return kernels
