"""The arithmetic of masks. A mask is boolean, has its weight's shape, and is true where the weight is kept."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their bytes


def kept_count(size: int, dropped: float) -> int:
    """How many of `size` are left without that fraction. It is truncated in float32, as on the hardware."""
    return min(size, int((np.float32(1) - np.float32(dropped)) * np.float32(size)))


def largest(scores: Tensor, count: int) -> Tensor:
    """True at the `count` largest scores.

    Ties are drawn from the CPU's generator. By position, a weight that starts at zero would keep only its first rows.
    """
    if count <= 0 or count >= scores.numel():
        return torch.full_like(scores, count > 0, dtype=torch.bool)
    flat = scores.flatten().float().nan_to_num(0)
    threshold = flat.kthvalue(flat.numel() - count + 1).values
    chosen = flat > threshold
    tied = (flat == threshold).nonzero()[:, 0]
    drawn = torch.randperm(len(tied), device="cpu")[: count - int(chosen.count_nonzero())]
    chosen[tied[drawn.to(tied.device)]] = True
    return chosen.view(scores.shape)


def checkerboard(shape: Sequence[int], sparsity: float) -> Tensor:
    """Kept weights are spread evenly along each row, and each row is shifted against the last."""
    density, columns = 1 - sparsity, shape[-1]
    if density <= 0:
        return torch.zeros(shape, dtype=torch.bool)
    period = columns + math.ceil(columns / density + 1e-5) - 1
    shift = math.floor(1 / density - 1e-5)
    places = (torch.arange(math.prod(shape[:-1]))[:, None] * shift + torch.arange(columns)) % period
    kept_so_far, kept_before = (torch.floor(end.double() * density + 1e-5) for end in (places + 1, places))
    return (kept_so_far != kept_before).view(*shape)


def zero_outside(mask: Tensor, tensors: Iterable[Tensor]) -> None:
    """Set what the mask prunes to zero, in place.

    The bit patterns are multiplied by 0 or 1 as integers. On a CPU that is several times faster than `masked_fill_`,
    and unlike a product of floats it leaves neither a NaN nor a negative zero.
    """
    factors = mask.view(torch.int8)
    for tensor in tensors:
        factors = factors.to(_INTEGERS[tensor.element_size()])
        tensor.view(factors.dtype).mul_(factors)


def packed(mask: Tensor) -> Tensor:
    """Eight weights to a byte, in row-major order and with the first in the highest bit."""
    return torch.from_numpy(np.packbits(mask.numpy()))


def unpacked(bits: Tensor, shape: Sequence[int]) -> Tensor:
    return torch.from_numpy(np.unpackbits(bits.numpy(), count=math.prod(shape)).view(bool)).view(*shape)
