"""Metrics read from a confusion matrix."""

from collections.abc import Sequence

import torch
from torch import Tensor

from modelzoo.common.pytorch.layers import checks
from modelzoo.common.pytorch.metrics.base import CBMetric, DeviceOutputs
from modelzoo.common.pytorch.metrics.means import check_predictions


class _Confusion(CBMetric):
    """Positions whose label is no class, such as -100, are skipped."""

    matrix: Tensor  # rows are labels, columns predictions

    def __init__(self, num_classes: int, ignore_classes: Sequence[int] | None = None, name: str | None = None) -> None:
        checks.positive(num_classes=num_classes)
        if not set(ignore_classes or ()) <= set(range(num_classes)):
            raise ValueError(f"ignored classes: expected ids from 0 to {num_classes - 1}, got {ignore_classes}")
        self.num_classes = num_classes
        self.kept = [index for index in range(num_classes) if index not in (ignore_classes or ())]
        super().__init__(name)

    def init_state(self) -> None:
        self.register_state("matrix", torch.zeros(self.num_classes, self.num_classes))

    def update_on_device(self, labels: Tensor, predictions: Tensor, weights: Tensor | None = None) -> DeviceOutputs:
        check_predictions(labels, predictions, weights)
        return DeviceOutputs((labels, predictions, weights))

    def update_on_host(self, labels: Tensor, predictions: Tensor, weights: Tensor | None) -> None:
        classes = self.num_classes
        counted = (labels >= 0) & (labels < classes)
        labels, predictions = labels[counted].long(), predictions[counted].long()
        if len(wrong := predictions[(predictions < 0) | (predictions >= classes)]):
            raise ValueError(f"predictions: expected class ids from 0 to {classes - 1}, got {int(wrong[0])}")
        weights = None if weights is None else weights[counted].double()
        self.matrix += torch.bincount(labels * classes + predictions, weights, classes**2).view(classes, classes)

    def _counts(self) -> tuple[Tensor, Tensor, Tensor]:
        """For each kept class: how often it was right, was the label, and was predicted."""
        return self.matrix.diag()[self.kept], self.matrix.sum(1)[self.kept], self.matrix.sum(0)[self.kept]


def _mean_where_defined(numerators: Tensor, denominators: Tensor) -> float:
    defined = denominators > 0
    return float((numerators[defined] / denominators[defined]).mean()) if defined.any() else 0.0


class DiceCoefficientMetric(_Confusion):
    """Twice the overlap of labels and predictions over their sum, averaged over the classes that occur."""

    def compute(self) -> float:
        right, labelled, predicted = self._counts()
        return _mean_where_defined(2 * right, labelled + predicted)


class MeanIOUMetric(_Confusion):
    """The overlap of labels and predictions over their union, averaged over the classes that occur."""

    def compute(self) -> float:
        right, labelled, predicted = self._counts()
        return _mean_where_defined(right, labelled + predicted - right)


class FBetaScoreMetric(_Confusion):
    """`micro` pools the kept classes; `macro` averages their scores, counting an absent class as 0."""

    def __init__(
        self,
        num_classes: int,
        beta: float = 1.0,
        average_type: str = "micro",
        ignore_labels: Sequence[int] | None = None,
        name: str | None = None,
    ) -> None:
        checks.one_of("average_type", average_type, ("micro", "macro"))
        if beta <= 0:
            raise ValueError(f"beta: expected a number above 0, got {beta}")
        super().__init__(num_classes, ignore_labels, name)
        self.beta, self.average_type = beta, average_type

    def compute(self) -> float:
        right, labelled, predicted = (x.sum() if self.average_type == "micro" else x for x in self._counts())
        return float(((1 + self.beta**2) * right / (self.beta**2 * labelled + predicted)).nan_to_num(0).mean())


class MeanPerClassAccuracyMetric(_Confusion):
    """The mean of each class's recall. A class that never is the label counts as 0."""

    def __init__(self, num_classes: int, name: str | None = None) -> None:
        super().__init__(num_classes, name=name)

    def compute(self) -> float:
        right, labelled, _ = self._counts()
        return float((right / labelled).nan_to_num(0).mean())
