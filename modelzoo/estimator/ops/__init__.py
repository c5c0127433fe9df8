"""TensorFlow's ops, each written in the device's own. Nothing in this package calls TensorFlow."""

from modelzoo.estimator.ops import arithmetic, arrays, images, losses, random, slices, updates  # noqa: F401 (register)
from modelzoo.estimator.ops.registry import LOWERINGS, Unsupported

__all__ = ["LOWERINGS", "Unsupported"]
