"""The order in memory in which a device's convolutions are fastest."""

import torch
from torch import Tensor

from modelzoo.device.kernels.choice import kernels_for


def for_convolutions(images: Tensor) -> Tensor:
    """The same [batch, channels, *size] images or volumes. The layers after a convolution keep its input's order."""
    if not kernels_for(images).channels_last or images.dim() not in (4, 5):
        return images
    return images.to(memory_format=torch.channels_last if images.dim() == 4 else torch.channels_last_3d)
