"""Evaluation metrics that a model updates inside `forward`."""

from modelzoo.common.pytorch.metrics.base import (
    CBMetric,
    DeviceOutputs,
    Metric,
    compute_all_metrics,
    get_all_metrics,
    reset_all_metrics,
)
from modelzoo.common.pytorch.metrics.confusion import (
    DiceCoefficientMetric,
    FBetaScoreMetric,
    MeanIOUMetric,
    MeanPerClassAccuracyMetric,
)
from modelzoo.common.pytorch.metrics.correlation import CorrelationMetric
from modelzoo.common.pytorch.metrics.means import AccuracyMetric, MeanMetric, PerplexityMetric
from modelzoo.common.pytorch.metrics.ranking import AUCMetric, PrecisionAtKMetric, RecallAtKMetric

__all__ = [
    "AUCMetric",
    "AccuracyMetric",
    "CBMetric",
    "CorrelationMetric",
    "DeviceOutputs",
    "DiceCoefficientMetric",
    "FBetaScoreMetric",
    "MeanIOUMetric",
    "MeanMetric",
    "MeanPerClassAccuracyMetric",
    "Metric",
    "PerplexityMetric",
    "PrecisionAtKMetric",
    "RecallAtKMetric",
    "compute_all_metrics",
    "get_all_metrics",
    "reset_all_metrics",
]
