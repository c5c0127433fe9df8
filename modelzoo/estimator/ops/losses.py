"""Softmax and the losses. Each fused loss also returns its gradient with respect to the logits."""

import torch
from torch import Tensor

from modelzoo.estimator.ops.registry import LOWERINGS, lowers

LOWERINGS.update(
    L2Loss=lambda x: (x**2).sum() / 2,
    LogSoftmax=lambda logits: logits.log_softmax(-1),
    Softmax=lambda logits: logits.softmax(-1),
)


@lowers("SoftmaxCrossEntropyWithLogits")
def cross_entropy(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    logits, labels = torch.broadcast_tensors(logits, labels)
    log_probabilities = logits.log_softmax(1)
    return -(labels * log_probabilities).sum(1), log_probabilities.exp() - labels


@lowers("SparseSoftmaxCrossEntropyWithLogits")
def sparse_cross_entropy(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    log_probabilities = logits.log_softmax(1)
    columns = labels.long().unsqueeze(1)
    losses = -log_probabilities.gather(1, columns).squeeze(1)
    return losses, log_probabilities.exp().scatter_add_(1, columns, logits.new_full(columns.shape, -1))
