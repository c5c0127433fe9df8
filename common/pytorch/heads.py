"""The output layer of a language model."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from modelzoo.common.pytorch.layers import Initializer, linear_cross_entropy
from modelzoo.common.pytorch.layers.initializers import initialize
from modelzoo.common.pytorch.metrics import AccuracyMetric, PerplexityMetric
from modelzoo.device import kernels
from modelzoo.device.kernels.cross_entropy import LowRank, at_least_float32

__all__ = ["VocabularyHead", "mean_over"]

# In evaluation, a longer row's logits are made a piece at a time. All of Llama 3's 131,072 would take 67 GB.
POSITIONS_AT_ONCE = 4096


def mean_over(mask: Tensor) -> Tensor:
    """The factor that turns a masked sum into a mean; an empty mask gives a mean of 0, not NaN."""
    return 1 / mask.sum().clamp(min=1)


class VocabularyHead(nn.Module):
    """Projects to the vocabulary. Given labels it returns the loss instead, and in training never stores the logits.

    `tied_to` shares an embedding's weight. `metric_names`, for accuracy and perplexity, switch those on in eval mode.
    """

    low_rank: Callable[[Tensor], LowRank] | None = None  # set by LoRA: the two factors of its update to the logits

    def __init__(
        self,
        width: int,
        vocab_size: int,
        *,
        bias: bool = False,
        tied_to: nn.Embedding | None = None,
        initializer: Initializer = "normal",
        label_smoothing: float = 0.0,
        metric_names: tuple[str, str] | None = None,
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(vocab_size, width)) if tied_to is None else tied_to.weight
        self.bias = nn.Parameter(torch.zeros(vocab_size)) if bias else None
        initialize(self.weight, initializer if tied_to is None else None)
        self.label_smoothing = label_smoothing
        self.accuracy = metric_names and AccuracyMetric(metric_names[0])
        self.perplexity = metric_names and PerplexityMetric(metric_names[1])

    def forward(
        self, hidden: Tensor, labels: Tensor | None = None, mask: Tensor | None = None, scale: Tensor | float = 1.0
    ) -> Tensor:
        """The logits; or `scale` times the cross-entropy summed where `mask` is 1."""
        if labels is None:
            return self._with_update(kernels.linear(hidden, self.weight, self.bias), hidden)
        mask = labels >= 0 if mask is None else mask
        if self.training:
            update = self.low_rank(hidden) if self.low_rank else None
            shares = mask * scale
            return linear_cross_entropy(hidden, self.weight, self.bias, labels, shares, self.label_smoothing, update)
        size = POSITIONS_AT_ONCE
        if labels.shape[-1] <= size:
            return self._evaluate(hidden, labels, mask) * scale
        pieces = map(self._evaluate, hidden.split(size, -2), labels.split(size, -1), mask.split(size, -1))
        return torch.stack(list(pieces)).sum() * scale

    def _evaluate(self, hidden: Tensor, labels: Tensor, mask: Tensor) -> Tensor:
        """The summed cross-entropy. It also updates the metrics."""
        logits = self._with_update(F.linear(hidden, self.weight, self.bias), hidden)
        labels = labels.long().masked_fill(mask == 0, 0)
        rows = logits.flatten(0, -2).to(at_least_float32(logits))
        total = (F.cross_entropy(rows, labels.flatten(), reduction="none") * mask.flatten()).sum()
        if self.accuracy and self.perplexity:
            self.accuracy(labels, logits.argmax(-1), mask)
            self.perplexity(labels, total, mask)
        return total

    def _with_update(self, logits: Tensor, hidden: Tensor) -> Tensor:
        return logits.add_(F.linear(*self.low_rank(hidden))) if self.low_rank else logits
