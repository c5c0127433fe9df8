"""`cerebras.pytorch.optim`: our optimizers, with the vendor's defaults."""

from typing import Any

import torch

from modelzoo.common.cstorch.missing import explain_missing
from modelzoo.common.cstorch.optim import lr_scheduler
from modelzoo.common.cstorch.optim.optimizer import Optimizer, with_defaults
from modelzoo.common.cstorch.session import current_backend
from modelzoo.common.params.problems import Problems
from modelzoo.common.pytorch import optim as ours
from modelzoo.common.pytorch.optim.from_params import read_schedule
from modelzoo.errors import InputError, suggest

__all__ = [
    "ASGD", "SGD", "SGDM", "Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "Lamb", "Lion", "Muon", "NAdam",
    "Optimizer", "RAdam", "RMSprop", "Rprop", "T5Adafactor", "configure_lr_scheduler", "configure_optimizer", "lr_scheduler",
]  # fmt: skip
__getattr__ = explain_missing(__name__, __all__)

SGD = with_defaults(ours.SGD)
SGDM = with_defaults(ours.SGDM)
Adadelta = with_defaults(ours.Adadelta)
T5Adafactor = with_defaults(ours.T5Adafactor)
Adagrad = with_defaults(ours.Adagrad, eps=1e-6)
Adam = with_defaults(ours.Adam, eps=1e-6)
AdamW = with_defaults(ours.AdamW, eps=1e-6, weight_decay=0.0)
Adamax = with_defaults(ours.Adamax, lr=1e-3, eps=1e-6)
ASGD = with_defaults(ours.ASGD)
Lamb = with_defaults(ours.Lamb)
Lion = with_defaults(ours.Lion)
Muon = with_defaults(
    torch.optim.Muon,
    lr=0.02,
    weight_decay=0.01,
    adjust_lr_fn="match_rms_adamw",
)
NAdam = with_defaults(ours.NAdam)
RAdam = with_defaults(ours.RAdam, eps=1e-6)
RMSprop = with_defaults(ours.RMSprop)
Rprop = with_defaults(ours.Rprop, lr=1e-3)


class Adafactor(T5Adafactor):  # type: ignore[misc, valid-type]
    """The vendor's is T5's. Without a backend it is torch's, which this name meant in the first release."""

    plain = ours.T5Adafactor

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return ours.Adafactor(*args, **kwargs) if args and current_backend() is None else super().__new__(cls)


def configure_optimizer(optimizer_type: str, params: Any, **arguments: Any) -> Any:
    """Release 2.1's way to make an optimizer from params. A `learning_rate` that is a schedule is left to the next function."""
    kinds = {name.lower(): globals()[name] for name in __all__ if name[0].isupper() and name != "Optimizer"}
    if optimizer_type.lower() not in kinds:
        raise InputError(f"There is no optimizer {optimizer_type!r}. {suggest(optimizer_type, kinds)}")
    rate = arguments.pop("learning_rate", arguments.pop("lr", None))
    return kinds[optimizer_type.lower()](params, lr=rate if isinstance(rate, int | float) else 0.1, **arguments)


def configure_lr_scheduler(optimizer: Any, learning_rate: Any, adjust_learning_rate: Any = None) -> Any:
    """From a legacy file's `learning_rate`."""
    if learning_rate is None:
        return None
    problems = Problems()
    schedule = read_schedule(learning_rate, ("learning_rate",), problems)
    problems.raise_errors()
    return lr_scheduler.ScalePerParamLR(optimizer, schedule)
