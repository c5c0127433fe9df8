"""What an adapter adds to each kind of layer. `a` and `b` are the layer's `lora_A` and `lora_B`."""

import math
from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from modelzoo.common.params.lora import LoraConfig
from modelzoo.common.pytorch.layers import Dropout

Convolution = nn.Conv1d | nn.Conv2d | nn.Conv3d


class LinearUpdate(nn.Module):
    """`scale` x B A dropout(x), for a weight [out, in]. B starts at zero, so training starts from the base model."""

    def __init__(self, config: LoraConfig) -> None:
        super().__init__()
        self.rank, self.alpha = config.r, config.alpha
        self.scale = config.alpha / config.r
        self.dropout = Dropout(config.dropout)

    def shapes(self, weight: Sequence[int]) -> tuple[Sequence[int], Sequence[int]]:
        """Of A and B, from that of the layer's weight."""
        outputs, inputs = weight
        return (self.rank, inputs), (outputs, self.rank)

    def initialize(self, a: Tensor, b: Tensor) -> None:
        bound = 1 / math.sqrt(math.prod(a.shape[1:]))
        nn.init.uniform_(a, -bound, bound)
        nn.init.zeros_(b)

    def reduce(self, x: Tensor, a: Tensor) -> Tensor:
        """The input in `rank` dimensions. The scale is applied here, where the tensor is smallest."""
        return F.linear(self.dropout(x), a) * self.scale

    def forward(self, x: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return F.linear(self.reduce(x, a), b)

    def as_weight(self, a: Tensor, b: Tensor) -> Tensor:
        """The change to the layer's weight that has the same effect."""
        return b @ a * self.scale


class TransposedUpdate(LinearUpdate):
    """The same for a weight [in, out]."""

    def shapes(self, weight: Sequence[int]) -> tuple[Sequence[int], Sequence[int]]:
        return super().shapes(weight[::-1])

    def as_weight(self, a: Tensor, b: Tensor) -> Tensor:
        return super().as_weight(a, b).T


class EmbeddingUpdate(TransposedUpdate):
    """A look-up is a product with a one-hot row. Here it is A that starts at zero, as in the paper's code."""

    def __init__(self, config: LoraConfig, padding_idx: int | None) -> None:
        super().__init__(config)
        self.padding_idx = padding_idx

    def initialize(self, a: Tensor, b: Tensor) -> None:
        nn.init.zeros_(a)
        nn.init.normal_(b)

    def reduce(self, x: Tensor, a: Tensor) -> Tensor:
        return F.embedding(x, a.T, self.padding_idx) * self.scale


class ConvolutionUpdate(LinearUpdate):
    """The layer's own convolution to `rank` channels, and then a pointwise one, as in peft."""

    def __init__(self, config: LoraConfig, layer: Convolution) -> None:
        super().__init__(config)
        self.geometry = layer.stride, layer.padding, layer.dilation

    def shapes(self, weight: Sequence[int]) -> tuple[Sequence[int], Sequence[int]]:
        outputs, inputs, *window = weight
        return (self.rank, inputs, *window), (outputs, self.rank, *[1] * len(window))

    def forward(self, x: Tensor, a: Tensor, b: Tensor) -> Tensor:
        convolve = getattr(F, f"conv{a.dim() - 2}d")
        return convolve(convolve(self.dropout(x), a, None, *self.geometry) * self.scale, b)

    def as_weight(self, a: Tensor, b: Tensor) -> Tensor:
        return super().as_weight(a.flatten(1), b.flatten(1)).unflatten(1, a.shape[1:])
