"""Ops that save and rewind the generator, as activation checkpointing does.

Left out of the graph, that would give silently wrong gradients. Importing this module registers them.
"""

import torch
from torch import Tensor

from modelzoo.device.kernels.registry import kernel

_STATE_BYTES = len(torch.get_rng_state())


@kernel(lambda anchor: anchor.new_empty(_STATE_BYTES, dtype=torch.uint8))
def get_random_state(anchor: Tensor) -> Tensor:
    return torch.default_generator.get_state()


@kernel(lambda state: state.new_empty(0))
def set_random_state(state: Tensor) -> Tensor:
    torch.default_generator.set_state(state.cpu())
    return state.new_empty(0)
