"""Evaluation metrics that a model updates inside `forward`."""

from modelzoo.common.pytorch.metrics.base import (
    CBMetric,
    DeviceOutputs,
    compute_all_metrics,
    get_all_metrics,
    reset_all_metrics,
)
from modelzoo.common.pytorch.metrics.confusion import DiceCoefficientMetric, FBetaScoreMetric, MeanIOUMetric
from modelzoo.common.pytorch.metrics.correlation import CorrelationMetric
from modelzoo.common.pytorch.metrics.means import AccuracyMetric, PerplexityMetric

__all__ = [
    "AccuracyMetric",
    "CBMetric",
    "CorrelationMetric",
    "DeviceOutputs",
    "DiceCoefficientMetric",
    "FBetaScoreMetric",
    "MeanIOUMetric",
    "PerplexityMetric",
    "compute_all_metrics",
    "get_all_metrics",
    "reset_all_metrics",
]
