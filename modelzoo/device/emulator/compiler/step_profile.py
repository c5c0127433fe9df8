"""All that planning needs to know of a program. It is worked out once, for any number of systems and batch sizes."""

from dataclasses import dataclass, replace
from functools import cached_property

from modelzoo.device.emulator.compiler.costs import memory_blocks
from modelzoo.device.emulator.compiler.kernels import Kernel, kernels_of
from modelzoo.device.emulator.compiler.occupancy import Occupancies, occupancies
from modelzoo.device.emulator.compiler.rate import TurnTable
from modelzoo.device.emulator.compiler.sparse_products import sparse_turns
from modelzoo.device.emulator.compiler.target import Target
from modelzoo.device.emulator.compiler.traits import Traits, traits_of
from modelzoo.device.emulator.compiler.turns import Turn, turns_of
from modelzoo.device.emulator.program import Program


@dataclass(frozen=True)
class StepProfile:
    """A step's work and memory, each as a fixed part and a part for every row of the batch."""

    program: Program
    kernels: list[Kernel]
    turns: list[Turn]
    table: TurnTable
    occupancies: Occupancies
    traits: Traits
    sample_bytes: float

    @cached_property
    def at_sparse_bound(self) -> "StepProfile":
        """The step if pruned weights cost no arithmetic at all."""
        turns = sparse_turns(self.program, self.turns)
        return replace(self, turns=turns, table=TurnTable(turns, self.traits.positions, self.sample_bytes))


def profile_of(program: Program, target: Target) -> StepProfile:
    """Only the target's precision and optimizer count, so the profile serves every target that shares them."""
    graph, rows = program.graph, program.batch.size
    blocks = memory_blocks(graph, program.batch.storages, bool(target.mixed_dtype))
    kernels = kernels_of(graph, blocks, rows, target.optimizer_slots) or [Kernel("(model)", "view", "(model)", "", 0)]
    turns = turns_of(program, kernels) or [Turn("(model)", False, [0])]
    fed = {graph.values[value].storage for value in graph.inputs}
    sample_bytes = sum(blocks[storage].bytes for storage in fed) / rows
    traits = traits_of(program)
    return StepProfile(
        program,
        kernels,
        turns,
        TurnTable(turns, traits.positions, sample_bytes),
        occupancies(program, blocks, kernels, target.number_bytes),
        traits,
        sample_bytes,
    )
