"""Which kernels each kind of device uses. Where an entry is false, the op is torch's own."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor


class Kernels(NamedTuple):
    """One row of the table."""

    dropout: bool = False  # masks from 16-bit draws
    gelu: bool = False  # the tanh form as a sigmoid
    single_row: bool = False  # a linear layer's one row, shared among the threads
    attention: bool = False  # for dropout and for masks with a gradient, which the CPU's flash kernel does not take
    key_tiles: bool = False  # only the keys that a tile of queries sees. Finding them would make a GPU's host wait.
    merged_masks: bool = False  # an encoder adds the padding to its position bias once, since SDPA keeps each mask
    channels_last: bool = False  # for tensor cores. oneDNN's weight gradients take up to 2.5 times as long in it.
    # How much of the logits exists at once. Autocast turns tiles into chunks.
    loss: Literal["tiles", "chunks", "whole"] = "whole"
    weights_at_once: int = 0  # elements that our optimizers step together. Single tensors stay in a CPU's cache.


# On a CPU, RMSNorm and rotary positions work in cache, so torch's own ops are as fast as fewer passes would be.
BY_DEVICE = {
    "cpu": Kernels(dropout=True, gelu=True, single_row=True, attention=True, key_tiles=True, loss="tiles"),
    "cuda": Kernels(merged_masks=True, channels_last=True, loss="chunks", weights_at_once=1 << 27),
}
# torch.compile fuses torch's own ops. It cannot see into ours, nor know that some of them draw random numbers.
_PLAIN = Kernels()


def kernels_for(tensor: Tensor) -> Kernels:
    return _PLAIN if torch.compiler.is_compiling() else BY_DEVICE.get(tensor.device.type, _PLAIN)
