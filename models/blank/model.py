"""Your model. It takes a whole batch and returns the loss."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from modelzoo.common.pytorch.metrics import AccuracyMetric


class Model(nn.Module):
    """Two linear layers that classify a point."""

    def __init__(self, params: dict[str, Any]) -> None:
        super().__init__()
        width = params["model"]["hidden_size"]
        self.layers = nn.Sequential(nn.Linear(2, width), nn.ReLU(), nn.Linear(width, 2))
        self.accuracy = AccuracyMetric("accuracy")

    def forward(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        points, labels = batch
        logits = self.layers(points)
        if not self.training:
            self.accuracy(labels, logits.argmax(-1))
        return F.cross_entropy(logits, labels)

    def predict(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        return self.layers(batch[0]).argmax(-1)


build_model = Model
