"""Metrics of how scores rank the right answers."""

from collections.abc import Sequence

import torch
from torch import Tensor

from modelzoo.common.pytorch.layers import checks
from modelzoo.common.pytorch.metrics.base import CBMetric


class _AtK(CBMetric):
    """`labels` is [rows, labels of a row], `predictions` has a score for each class, and `weights` one for each row."""

    found: Tensor
    rows: Tensor
    labels: Tensor

    def __init__(self, k: int, name: str | None = None) -> None:
        checks.positive(k=k)
        self.k = k
        super().__init__(name)

    def init_state(self) -> None:
        for total in ("found", "rows", "labels"):
            self.register_state(total)

    def update_on_host(self, labels: Tensor, predictions: Tensor, weights: Tensor | None = None) -> None:
        labels = labels.reshape(len(predictions), -1)
        by_row = torch.ones(len(labels)) * (1 if weights is None else weights.flatten())
        is_found = labels[:, :, None] == predictions.topk(self.k).indices[:, None]
        self.found += (is_found.sum((1, 2)) * by_row).sum()
        self.rows += by_row.sum()
        self.labels += by_row.sum() * labels.shape[1]


class PrecisionAtKMetric(_AtK):
    """The share of the `k` best-scored classes that are labels."""

    def compute(self) -> float:
        return float((self.found / (self.k * self.rows)).nan_to_num(0))


class RecallAtKMetric(_AtK):
    """The share of the labels that are among the `k` best-scored classes."""

    def compute(self) -> float:
        return float((self.found / self.labels).nan_to_num(0))


class AUCMetric(CBMetric):
    """The area under the ROC or the precision-recall curve, from counts at fixed thresholds, as Keras computes it.

    `predictions` are probabilities. Between thresholds the precision follows Davis and Goadrich (2006).
    """

    above: Tensor  # [2, thresholds]: the weight of the negatives, and of the positives, that score above each

    def __init__(
        self,
        num_thresholds: int = 200,
        curve: str = "ROC",
        name: str | None = None,
        summation_method: str = "interpolation",
        thresholds: Sequence[float] | None = None,
    ) -> None:
        checks.one_of("curve", curve, ("ROC", "PR"))
        checks.one_of("summation_method", summation_method, ("interpolation", "minoring", "majoring"))
        inner = sorted(thresholds or (step / (num_thresholds - 1) for step in range(1, num_thresholds - 1)))
        self.thresholds, self.curve, self.summation_method = [-1e-7, *inner, 1 + 1e-7], curve, summation_method
        super().__init__(name)

    def init_state(self) -> None:
        self.register_state("above", torch.zeros(2, len(self.thresholds)))

    def update_on_host(self, labels: Tensor, predictions: Tensor, weights: Tensor | None = None) -> None:
        checks.shape("predictions", predictions, labels.shape)
        if not ((predictions >= 0) & (predictions <= 1)).all():
            raise ValueError("predictions: expected probabilities from 0 to 1. For logits, pass logits.sigmoid().")
        is_above = predictions.flatten() > torch.tensor(self.thresholds)[:, None]
        by_class = torch.stack([labels <= 0, labels > 0]).flatten(1) * (1 if weights is None else weights.flatten())
        self.above += by_class.double() @ is_above.double().T

    def compute(self) -> float:
        wrong, right = self.above
        recall = (right / right[0]).nan_to_num(0)
        if self.curve == "ROC":
            across, up = (wrong / wrong[0]).nan_to_num(0), recall
        elif self.summation_method == "interpolation":
            return self._interpolated_precision_area(right, right + wrong)
        else:
            across, up = recall, (right / (right + wrong)).nan_to_num(0)
        ends = torch.stack([up[:-1], up[1:]])
        heights = {"interpolation": ends.mean(0), "minoring": ends.amin(0), "majoring": ends.amax(0)}
        return float((-across.diff() * heights[self.summation_method]).sum())

    def _interpolated_precision_area(self, right: Tensor, predicted: Tensor) -> float:
        """Between two thresholds the true positives are taken to be linear in the predicted ones, which integrates exactly."""
        slope = (right.diff() / predicted.diff()).nan_to_num(0)
        intercept = right[1:] - slope * predicted[1:]
        ratio = torch.where(predicted[1:] > 0, predicted[:-1] / predicted[1:], 1)
        return float(((slope * (intercept * ratio.log() - right.diff())).sum() / right[0]).nan_to_num(0))
