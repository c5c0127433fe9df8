"""A linear layer for decoding one token, where the time goes to reading the weights."""

import torch
import torch.nn.functional as F
from torch import Tensor

from modelzoo.device.kernels.choice import kernels_for

LEAST_WEIGHTS = 1 << 19  # below this the extra ops cost more than they save


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`. The CPU's BLAS may give a single row only one thread, but gives a batch of them one each.

    Splitting a product of many rows in the same way gains nothing.
    """
    if torch.is_grad_enabled() or not kernels_for(x).single_row:
        return F.linear(x, weight, bias)
    width, threads = x.shape[-1], torch.get_num_threads()
    one_row = x.numel() == width and type(x) is Tensor
    if not one_row or threads == 1 or weight.numel() < LEAST_WEIGHTS or not weight.is_contiguous():
        return F.linear(x, weight, bias)
    even = len(weight) // threads * threads
    out = torch.bmm(x.view(1, 1, width).expand(threads, 1, width), weight[:even].view(threads, -1, width).mT)
    out = out.view(*x.shape[:-1], even)
    if even < len(weight):
        out = torch.cat([out, F.linear(x, weight[even:])], -1)
    return out if bias is None else out.add_(bias)
