"""The estimator workflow on today's TensorFlow, which has no `tf.estimator`."""

from modelzoo.estimator.cluster import CSSlurmClusterResolver
from modelzoo.estimator.config import CSRunConfig
from modelzoo.estimator.estimator import CerebrasEstimator
from modelzoo.estimator.spec import CSEstimatorSpec, EstimatorSpec, ModeKeys, WarmStartSettings

__all__ = [
    "CSEstimatorSpec",
    "CSRunConfig",
    "CSSlurmClusterResolver",
    "CerebrasEstimator",
    "EstimatorSpec",
    "ModeKeys",
    "WarmStartSettings",
]
