"""The bytes that are on the wafer at each node of a step, for a micro-batch of any size.

Published runs keep micro-batches whose saved activations, and even whose logits alone, are larger than the wafer. What
bounds them is the micro-batch's tokens times the model's width. So a step that cannot keep everything on the wafer
needs room only for its running op, and works through wide results in tiles.
"""

from dataclasses import dataclass

import numpy as np

from modelzoo.device.emulator.compiler.costs import Block, live_bytes
from modelzoo.device.emulator.compiler.kernels import Kernel
from modelzoo.device.emulator.compiler.turns import has_weight
from modelzoo.device.emulator.ops import kind_of
from modelzoo.device.emulator.program import Program

# The room for an op's tiled tensors, in hidden states: tensors of the micro-batch's tokens by the model's width.
ORDINARY_TILES = 12  # three tensors of a feed-forward layer. The largest micro-batches that ran fill a CS-2 so.
FINEST_TILES = 4  # a layer's input and output, and their gradients: the last resort, for one long sample


@dataclass(frozen=True)
class Occupancy:
    """Bytes at each node."""

    weights: np.ndarray
    fixed: np.ndarray
    per_row: np.ndarray

    def at(self, rows: int) -> np.ndarray:
        return self.weights + self.fixed + self.per_row * rows

    def most_rows(self, available: float, limit: int) -> int:
        room = (available - self.weights - self.fixed) / np.maximum(self.per_row, 1e-9)
        return int(np.clip(room.min(), 0, limit))


@dataclass(frozen=True)
class Occupancies:
    """The ways to hold a step, from the one that needs most room to the one that needs least."""

    resident: Occupancy  # every activation stays until its last use
    whole_ops: Occupancy  # all that the running op reads and writes, as the first release planned its runs
    tiled: Occupancy
    finely_tiled: Occupancy


def resident_occupancy(program: Program, blocks: dict[int, Block], weights: np.ndarray | None = None) -> Occupancy:
    fixed, growing = live_bytes(len(program.graph.nodes), list(blocks.values()))
    return Occupancy(np.zeros_like(fixed) if weights is None else weights, fixed, growing / program.batch.size)


def occupancies(program: Program, blocks: dict[int, Block], kernels: list[Kernel], number_bytes: int) -> Occupancies:
    graph = program.graph
    weights, fixed, whole, in_tiles = np.zeros((4, max(1, len(graph.nodes))))
    for kernel in kernels:
        weights[kernel.positions] = kernel.parameters_read * number_bytes

    tileable: set[int] = set()  # what a matmul makes, and what is made from that without growing
    hidden_state = 0.0  # the largest tensor at the narrow end of a matmul with a weight
    for position, node in enumerate(graph.nodes):
        if (kind := kind_of(node)) == "view":
            continue
        read, made = (
            blocks.keys() & {graph.values[value].storage for value in values} for values in (node.inputs, node.results)
        )
        source_bytes = sum(blocks[storage].bytes for storage in read & tileable)
        for storage in made - read:
            # Twice, so that the gradient of a slice counts too.
            if kind in ("matmul", "attention") or blocks[storage].bytes <= 2 * source_bytes:
                tileable.add(storage)
        for storage in read | made:
            block = blocks[storage]
            (fixed if not block.grows else in_tiles if storage in tileable else whole)[position] += block.bytes
        if not node.backward and has_weight(program, node):
            ends = [max((blocks[one].bytes for one in end if blocks[one].grows), default=0) for end in (read, made)]
            hidden_state = max(hidden_state, min(ends))

    def running_op(hidden_states: float) -> Occupancy:
        room = hidden_states * hidden_state if hidden_state else np.inf
        return Occupancy(weights, fixed, (whole + np.minimum(in_tiles, room)) / program.batch.size)

    resident = resident_occupancy(program, blocks, weights)
    return Occupancies(resident, running_op(np.inf), running_op(ORDINARY_TILES), running_op(FINEST_TILES))
