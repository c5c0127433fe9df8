"""TensorFlow, which is an extra."""

import os
from typing import Any

from modelzoo.errors import import_extra

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
tf: Any = import_extra("tensorflow", "The estimator", "tensorflow-cpu")
v1: Any = tf.compat.v1
tf.get_logger().addFilter(lambda record: "deprecated" not in record.getMessage())  # all of graph mode is
