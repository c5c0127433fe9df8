"""`micro_batch_size: auto` on a GPU: how many rows fit, by the tensors of the captured step.

It is an estimate, since the graph is that of the CPU's kernels. A single process halves the pieces if they do not fit.
"""

import copy
import math
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn

from modelzoo.console import log
from modelzoo.device.base import Workload, in_eval_mode
from modelzoo.device.emulator.compiler.costs import memory_blocks
from modelzoo.device.emulator.compiler.occupancy import resident_occupancy
from modelzoo.device.emulator.program import Program
from modelzoo.device.emulator.tracing.capture import capture
from modelzoo.device.torch_internals import tree_map_only

USABLE_SHARE = 0.9  # the rest is for CUDA itself, a chunk of logits and a ragged heap
PIECE_SHARE = 0.8  # of what the weights leave, once a batch has to be cut anyway


class Room(NamedTuple):
    """What a GPU has, and what else takes from it."""

    total_bytes: int
    is_mixed: bool
    optimizer_slots: float
    shards: int  # the ranks among which the weights and their state are divided
    has_spare_gradients: bool  # whether a rank keeps one more whole copy of them, to reduce


def outline_of(model: nn.Module) -> nn.Module | None:
    """A copy without data, so that tracing it cannot disturb the model. None if the model cannot be copied."""
    try:
        hollow: dict[int, object] = {id(buffer): torch.empty_like(buffer, device="meta") for buffer in model.buffers()}
        for weight in model.parameters():
            hollow[id(weight)] = nn.Parameter(torch.empty_like(weight, device="meta"), weight.requires_grad)
        return copy.deepcopy(model, hollow)
    except Exception as error:  # any model may run here, and few need a plan
        log.debug("The model cannot be copied, so its batches are not planned: %r", error)
        return None


def rows_that_fit(outline: nn.Module, workload: Workload, room: Room) -> int | None:
    """None is the whole batch: where that may fit, and where the step cannot be captured."""
    if (program := _captured(outline, workload)) is None:
        return None
    graph, batch_size = program.graph, program.batch.size
    trained = sum(weight.numel() for weight in outline.parameters() if weight.requires_grad)
    gradient_copies = 1 if workload.training else 0  # the optimizer's state stays during an evaluation too
    state_bytes = 4 * (graph.parameter_count + trained * (gradient_copies + room.optimizer_slots))
    cast_bytes = 2 * graph.parameter_count * room.is_mixed  # autocast keeps a 16-bit copy of each weight
    free = USABLE_SHARE * room.total_bytes - (state_bytes + cast_bytes) / room.shards
    free -= 4 * trained * room.has_spare_gradients

    def most_rows(available: float, in_16_bits: bool) -> int:
        blocks = memory_blocks(graph, program.batch.storages, in_16_bits)
        return resident_occupancy(program, blocks).most_rows(available, batch_size)

    # Cutting a batch can change a loss, so the whole one gets the benefit of the doubt. Under autocast some
    # activations stay in float32, so the pieces are sized as if all did.
    if most_rows(free, room.is_mixed) == batch_size:
        return None
    pieces = math.ceil(batch_size / max(1, most_rows(PIECE_SHARE * free, in_16_bits=False)))
    return math.ceil(batch_size / pieces)


def _captured(outline: nn.Module, workload: Workload) -> Program | None:
    def as_fed(tensor: Tensor) -> Tensor:
        dtype = torch.float32 if tensor.is_floating_point() else torch.int64 if tensor.dtype == torch.int32 else None
        return torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device="meta")

    inputs = tree_map_only(Tensor, as_fed, workload.example())
    try:
        with nullcontext() if workload.training else in_eval_mode(outline):
            program = capture(outline, workload.step, inputs, workload.training, workload.batch_size, sparing=True)
    except Exception as error:  # if it is the model's own fault, the first step will show it
        log.debug("The step cannot be captured, so its batches are not planned: %r", error)
        return None
    return program if program.graph.outputs else None
