"""`cerebras.pytorch.utils.data`."""

from modelzoo.common.cstorch.missing import explain_missing
from modelzoo.common.cstorch.utils.data.executor import DataExecutor, summarize_scalar, summarize_tensor
from modelzoo.common.cstorch.utils.data.loaders import (
    DataLoader,
    DistributedSampler,
    RestartableDataLoader,
    SyntheticDataset,
)

__all__ = [
    "DataExecutor", "DataLoader", "DistributedSampler", "RestartableDataLoader", "SyntheticDataset", "summarize_scalar",
    "summarize_tensor",
]  # fmt: skip
__getattr__ = explain_missing(__name__, __all__)
