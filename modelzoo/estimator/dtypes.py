"""TensorFlow's types and arrays as the device holds them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from modelzoo.estimator.framework import tf

_SAME = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64"
_WIDENED = {tf.uint16: torch.int32, tf.uint32: torch.int64, tf.uint64: torch.int64}

# Text, complex numbers and handles are not among these, and stay in TensorFlow.
DEVICE_TYPES = {tf.as_dtype(name): getattr(torch, name) for name in _SAME.split()} | _WIDENED


def to_device(array: Any, dtype: Any) -> Tensor:
    """The result may share the array's memory."""
    array = np.require(array, requirements=["C", "W", "E"])
    if dtype == tf.bfloat16:  # which NumPy itself lacks
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array).to(DEVICE_TYPES[dtype])


def as_type(tensor: Tensor, dtype: Any) -> Tensor:
    """An unsigned integer wraps round at its own width, though the device holds it in a wider one."""
    tensor = tensor.to(DEVICE_TYPES[dtype])
    return tensor & dtype.max if dtype in (tf.uint16, tf.uint32) else tensor


def to_host(tensor: Tensor, dtype: Any) -> Any:
    """A copy, as `Session.run` would return it: an array, or a NumPy scalar."""
    tensor = tensor.float() if dtype == tf.bfloat16 else tensor
    return tensor.numpy().astype(dtype.as_numpy_dtype)[()]
