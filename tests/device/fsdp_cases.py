"""What each of two ranks runs for `test_distributed.py`."""

import sys
from contextlib import closing
from functools import partialmethod
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

sys.path.insert(0, str(Path(__file__).parent.parent))

from helpers import Line, fit, tiny, train

from modelzoo.common.checkpoints import Checkpoint, shares
from modelzoo.common.run_utils import Callback
from modelzoo.device import eager, open_device
from modelzoo.errors import RunError

FSDP = {"distributed_strategy": "fsdp"}


class Summing(Callback):
    """Its state is a `DTensor` that is sharded in another way than by rows."""

    def on_step_end(self, trainer, loss):
        self.total, self.flipped = trainer.model.layer.weight.sum(), trainer.model.layer.weight.T.clone()

    def state_dict(self):
        return {name: tensor.detach() for name, tensor in vars(self).items()}


def state_that_is_not_sharded_by_rows():
    stored = Checkpoint(fit(callbacks=[Summing()], model_dir="summed", **FSDP).checkpoint)
    weight, (state,) = stored.weight("layer.weight"), stored.state("callbacks")
    torch.testing.assert_close(state, {"total": weight.sum(), "flipped": weight.T})


def a_lost_write_on_one_rank():
    write = shares._write

    def forgetful(path, placed, check):
        pieces = write(path, placed, check)
        return [piece._replace(crc=1) for piece in pieces] if torch.distributed.get_rank() else pieces

    with mock.patch.object(shares, "_write", forgetful):
        Checkpoint(fit(model_dir="lost", **FSDP).checkpoint).verify()


def ranks_with_unequal_memory():
    with mock.patch.object(eager, "usable_memory", lambda: 1e12 if torch.distributed.get_rank() else 10):
        found = train("fc_mnist", tiny("fc_mnist", "train_input.micro_batch_size=2"), 2, model_dir="unequal", **FSDP)
    assert found.step == 2


def mixed_precision_is_ddps():
    for name in ("llama", "t5"):
        params = tiny(name, "model.fp16_type=bfloat16", exact=True)
        with mock.patch.object(eager, "has_fast_bfloat16", lambda: True):
            ddp, fsdp = (
                train(name, params, 2, model_dir=name + how, distributed_strategy=how, mode="train")
                for how in ("ddp", "fsdp")
            )
        assert fsdp.losses[0] == pytest.approx(ddp.losses[0], rel=1e-6)
        assert fsdp.losses == pytest.approx(ddp.losses, rel=1e-4)  # a weight that is used twice sums in 16 bits


def blocks_are_compiled():
    with mock.patch.object(nn.Module, "compile", partialmethod(nn.Module.compile, backend="eager")):
        model = train("llama", steps=2, model_dir="compiled", torch_compile=True, mode="train", **FSDP).model
    assert [module for module in model.modules() if module._compiled_call_impl] == list(model.blocks)


class Blocks(Line):
    def __init__(self, params):
        super().__init__(params)
        self.blocks = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))
        self.memory = nn.LSTM(4, 4)
        self.layer.weight.requires_dense = True

    def forward(self, batch):
        return super().forward((self.memory(self.through_blocks(batch[0])[None])[0][0], batch[1]))

    def through_blocks(self, x):
        return self.blocks[1](self.blocks[0](x))


def what_would_go_wrong_in_silence_is_refused():
    def clamping(model, x):
        with torch.no_grad():
            model.layer.weight.clamp_(-0.1, 0.1)
        return x

    assert fit(Blocks, model_dir="sound", **FSDP).model.layer.weight.requires_dense
    cases = {
        "called different blocks": lambda model, x: model.blocks[torch.distributed.get_rank()](x),
        "changes layer.weight in place": clamping,
        "outside that block's own forward": lambda model, x: x @ model.blocks[0].weight,
    }
    for message, through_blocks in cases.items():
        with mock.patch.object(Blocks, "through_blocks", through_blocks), pytest.raises(RunError, match=message):
            fit(Blocks, model_dir="refused", **FSDP)


if __name__ == "__main__":
    with closing(open_device("CPU")):  # it keeps the process group alive for the others
        state_that_is_not_sharded_by_rows()
        a_lost_write_on_one_rank()
        ranks_with_unequal_memory()
        mixed_precision_is_ddps()
        blocks_are_compiled()
        what_would_go_wrong_in_silence_is_refused()
    print("all cases passed")
