"""How many rows the machine that runs the emulator takes at once.

This has nothing to do with the wafer's micro-batch. The host keeps every activation, in float32, so it may need far
smaller pieces. Their gradients add up to the whole batch's.
"""

import math
from typing import Literal, NamedTuple

from modelzoo.device.emulator.compiler.costs import memory_blocks
from modelzoo.device.emulator.compiler.occupancy import resident_occupancy
from modelzoo.device.emulator.compiler.step_profile import profile_of
from modelzoo.device.emulator.compiler.target import Target
from modelzoo.device.emulator.program import Program

ACTIVATION_SHARE = 0.5  # of the free memory. The rest is for kernels' scratch space, rounded copies and a ragged heap.

# The rows that a resumed run took at once. Where its checkpoint does not say, they are the first release's micro-batch.
EarlierRows = int | Literal["not recorded"]


class HostMemory(NamedTuple):
    """Of the process that runs the graphs: this one, or a server's."""

    bytes: float
    holds_weights: bool  # false with a weight store on disk


def host_split(program: Program, target: Target, memory: HostMemory, earlier: EarlierRows | None = None) -> int:
    """A resumed run keeps its pieces wherever they can fit at all, since dropout's draws and BatchNorm depend on them."""
    graph, batch_size, setting = program.graph, program.batch.size, program.micro_batch_size
    trained = sum(graph.values[value].size for value in graph.gradients.values())
    state_bytes = 4 * (graph.parameter_count + trained * (1 + target.optimizer_slots))
    free = memory.bytes - (state_bytes if memory.holds_weights else 0)
    occupancy = resident_occupancy(program, memory_blocks(graph, program.batch.storages, mixed_precision=False))

    wanted = min(batch_size, setting) if isinstance(setting, int) else batch_size
    if earlier is not None:
        wanted = min(wanted, earlier if isinstance(earlier, int) else _first_release_rows(program, target))
        if occupancy.most_rows(free, wanted) == wanted:
            return wanted
    most = max(1, occupancy.most_rows(ACTIVATION_SHARE * free, wanted))
    evenly = math.ceil(batch_size / math.ceil(batch_size / most))
    return wanted if most == wanted else evenly


def _first_release_rows(program: Program, target: Target) -> int:
    """The most rows whose activations all fit on the wafer, or if not even one row's do, those of each single op."""
    batch_size, setting = program.batch.size, program.micro_batch_size
    if target.pipelined or setting == "disable":
        return batch_size
    share, memory = math.ceil(batch_size / target.num_csx), target.system.memory_bytes
    ways = profile_of(program, target).occupancies
    rows = ways.resident.most_rows(memory, share) or max(1, ways.whole_ops.most_rows(memory, share))
    return rows if rows < share else batch_size
