"""Nested Python state as JSON, exactly and without pickle. A one-key mapping tags whatever JSON lacks."""

import base64
import math
from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from modelzoo.errors import InputError


def encode(value: Any, store: Callable[[Tensor], Any]) -> Any:
    """`store` takes a tensor and returns the name that it is kept under."""
    if isinstance(value, Tensor):
        return {"tensor": store(value)}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {
            "array": [store(torch.from_numpy(value.reshape(-1).copy().view(np.uint8))), value.dtype.str, value.shape]
        }
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, Mapping):
        if all(isinstance(key, str) for key in value):
            return {"dict": {key: encode(item, store) for key, item in value.items()}}
        return {"pairs": encode(list(value.items()), store)}
    if isinstance(value, list | tuple | set):
        items = [encode(item, store) for item in value]
        return items if isinstance(value, list) else {"tuple" if isinstance(value, tuple) else "set": items}
    if isinstance(value, PurePath):
        return str(value)
    raise InputError(
        f"A {type(value).__name__} cannot be saved in a checkpoint. Keep state_dict() to numbers, strings, tensors, "
        "arrays, and lists or dicts of them."
    )


def decode(value: Any, fetch: Callable[[Any], Tensor]) -> Any:
    if isinstance(value, list):
        return [decode(item, fetch) for item in value]
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    readers: dict[str, Callable[[], Any]] = {
        "tensor": lambda: fetch(content),
        "array": lambda: fetch(content[0]).numpy().view(content[1]).reshape(content[2]),
        "float": lambda: float(content),
        "bytes": lambda: base64.b64decode(content),
        "dict": lambda: {key: decode(item, fetch) for key, item in content.items()},
        "pairs": lambda: dict(decode(content, fetch)),
        "tuple": lambda: tuple(decode(content, fetch)),
        "set": lambda: set(decode(content, fetch)),
    }
    return readers[tag]()
