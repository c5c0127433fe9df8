"""`cerebras.pytorch.utils.tensorboard`."""

from typing import Any

from torch import Tensor
from torch.utils import tensorboard

from modelzoo.common.cstorch.missing import explain_missing

__all__ = ["SummaryWriter"]
__getattr__ = explain_missing(__name__, __all__)


class SummaryWriter(tensorboard.SummaryWriter):
    """torch's writer. `base_step` is the step of an executor's first batch, for `cstorch.summarize_scalar`."""

    def __init__(self, *args: Any, base_step: int = 1, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.base_step = base_step

    def add_tensor(self, name: str, tensor: Tensor, step: int) -> None:  # type: ignore[override]
        """torch's, under the vendor's names for the arguments."""
        super().add_tensor(name, tensor, step)
