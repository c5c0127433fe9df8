"""Optimizers. Where `torch.optim` has the algorithm, the class here is torch's own."""

from torch.optim import ASGD, SGD, Adadelta, Adafactor, Adagrad, Adam, Adamax, NAdam, RAdam, RMSprop, Rprop

from modelzoo.common.pytorch.optim import lr_scheduler
from modelzoo.common.pytorch.optim.muon import MuonAdamW
from modelzoo.common.pytorch.optim.optimizers import SGDM, AdamW, Lamb, Lion, T5Adafactor

__all__ = [
    "ASGD",
    "SGD",
    "SGDM",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Lamb",
    "Lion",
    "MuonAdamW",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Rprop",
    "T5Adafactor",
    "lr_scheduler",
]
