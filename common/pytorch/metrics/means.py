"""Metrics that are a weighted mean over positions."""

import torch
from torch import Tensor

from modelzoo.common.pytorch.layers import checks
from modelzoo.common.pytorch.metrics.base import CBMetric, DeviceOutputs


def check_predictions(labels: Tensor, predictions: Tensor, weights: Tensor | None) -> None:
    if predictions.shape != labels.shape:
        raise ValueError(
            f"predictions: expected class ids of the labels' shape {list(labels.shape)}, "
            f"got {list(predictions.shape)}. For logits, pass logits.argmax(-1)."
        )
    if weights is not None:
        checks.shape("weights", weights, labels.shape)


class _Mean(CBMetric):
    total: Tensor
    weight: Tensor

    def init_state(self) -> None:
        self.register_state("total")
        self.register_state("weight")

    def update_on_host(self, total: Tensor, weight: Tensor | int) -> None:
        self.total += total
        self.weight += weight

    def _mean(self) -> Tensor:
        return self.total / self.weight if self.weight else torch.zeros(())


def _sum(values: Tensor) -> Tensor:
    """Integers are summed as such, which is exact on a device that rounds floats."""
    return values.sum(dtype=torch.float32 if values.is_floating_point() else None)


class AccuracyMetric(_Mean):
    """The weighted share of predictions that equal their labels."""

    def update_on_device(
        self, labels: Tensor, predictions: Tensor, weights: Tensor | None = None, dtype: object = None
    ) -> DeviceOutputs:
        check_predictions(labels, predictions, weights)
        right = labels == predictions
        return DeviceOutputs(
            (right.sum(), right.numel()) if weights is None else (_sum(right * weights), _sum(weights))
        )

    def compute(self) -> float:
        return float(self._mean())


class PerplexityMetric(_Mean):
    """`loss` is the batch's summed cross-entropy, not its mean."""

    def update_on_device(
        self, labels: Tensor, loss: Tensor, weights: Tensor | None = None, dtype: object = None
    ) -> DeviceOutputs:
        checks.shape("loss", loss, (), (1,))
        if weights is not None:
            checks.shape("weights", weights, labels.shape)
        return DeviceOutputs((loss.reshape(()), labels.numel() if weights is None else _sum(weights)))

    def compute(self) -> float:
        return float(self._mean().exp())


class MeanMetric(_Mean):
    """The weighted mean of all the values that it is given."""

    def update_on_device(
        self, value: Tensor | float, weight: Tensor | float = 1.0, dtype: object = None
    ) -> DeviceOutputs:
        value = torch.as_tensor(value)
        return DeviceOutputs((_sum(value * weight), _sum(torch.ones_like(value) * weight)))

    def compute(self) -> float:
        return float(self._mean())
