"""What each rank runs for `test_distributed.py`: a JSON list of [model or case, params, flags]."""

import json
import os
import signal
import sys

import torch
from helpers import Line, fit, train
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset

from modelzoo import console
from modelzoo.common.pytorch.metrics import AccuracyMetric
from modelzoo.common.run_utils import Callback

X = torch.randn(32, 4, generator=torch.Generator().manual_seed(0))


class Measured(Line):
    def __init__(self, params):
        super().__init__(params)
        self.accuracy, self.unused = AccuracyMetric("accuracy"), torch.nn.Linear(2, 2)

    def forward(self, batch):
        if not self.training:
            self.accuracy((batch[0][:, 0] > 0).long(), (batch[1] > 0).long())
        return super().forward(batch)


class TwoShards(IterableDataset):
    def __iter__(self):
        for shard in (X[:20], X[20:]):  # of 5 and 3 batches
            yield from zip(shard, shard.sum(1), strict=True)


def rows(count):
    return lambda params: DataLoader(TensorDataset(X[:count], X[:count].sum(1)), 4)


def presharded(params):
    dataset = TensorDataset(X[:11], X[:11].sum(1))
    ranks = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
    return DataLoader(dataset, 4, sampler=DistributedSampler(dataset, *ranks))


CASES = {"seven": rows(7), "one": rows(1), "shards": lambda params: DataLoader(TwoShards(), 4), "sampler": presharded}


def own_case(case, **flags):
    return fit(Measured, CASES[case], evaluate=CASES[case], max_steps=12, **flags)


class Dying(Callback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, trainer, loss):
        if trainer.step == self.step and (os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]) == ("1", "0"):
            os.kill(os.getpid(), signal.SIGKILL)


class Plateau(Callback):
    """Decides by the loss, which must therefore be the same on every rank."""

    def on_train_start(self, trainer):
        self.scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(trainer.optimizer, factor=0.5, patience=0)

    def on_step_end(self, trainer, loss):
        self.scheduler.step(loss)

    def on_checkpoint(self, trainer, path):
        trainer.optimizer.param_groups[-1]["lr"] *= 0.9


class Noise(Callback):
    def on_before_update(self, trainer):
        trainer.model.layer.weight.grad += torch.randn(1, 4)


CALLBACKS = {"plateau": Plateau, "noise": Noise}


def callback_case(name, **flags):
    return fit(callbacks=[CALLBACKS[name]()], checkpoint_steps=2, **flags)


if __name__ == "__main__":
    with console.command():
        for name, params, flags in json.loads(sys.argv[1]):
            if name in CASES:
                own_case(name, **flags)
            elif name in CALLBACKS:
                callback_case(name, **flags)
            else:
                train(name, params, callbacks=[Dying(flags.pop("dies_at", None))], **flags)
