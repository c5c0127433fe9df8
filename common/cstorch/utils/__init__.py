"""`cerebras.pytorch.utils`."""

import importlib
from typing import Any

from modelzoo.common.cstorch.distributed import ClusterConfig
from modelzoo.common.cstorch.missing import explain_missing
from modelzoo.common.cstorch.utils import data

__all__ = ["CSConfig", "data"]
_missing = explain_missing(__name__, [*__all__, "tensorboard"])


def CSConfig(**options: Any) -> ClusterConfig:
    """Release 2.1's `ClusterConfig`. Its other options steer a cluster, and are left out."""
    return ClusterConfig(**{name: value for name, value in options.items() if name in vars(ClusterConfig()) and value})


def __getattr__(name: str) -> Any:
    """TensorBoard's writer takes seconds to import, so it waits until it is asked for."""
    return importlib.import_module(f"{__name__}.{name}") if name == "tensorboard" else _missing(name)
