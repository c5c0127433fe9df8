"""Ordinary PyTorch habits that the harness must not trip over."""

from collections import UserDict

import pytest
import torch
from helpers import Line, agree, fit, points
from torch import nn
from torch.utils.data import DataLoader, get_worker_info

from modelzoo.common.run_utils import Callback
from modelzoo.errors import InputError


@pytest.mark.parametrize("device", ["CPU", "CSX"])
def test_channels_last_and_scalar_weights_resume_exactly(device):
    class Convolving(Line):
        def __init__(self, params):
            super().__init__(params)
            self.conv = nn.Conv2d(2, 4, 2).to(memory_format=torch.channels_last)
            self.gain = nn.Parameter(torch.ones(()))

        def forward(self, batch):
            pictures = torch.cat([batch[0], batch[0].square()], 1).view(-1, 2, 2, 2)
            return super().forward((self.conv(pictures).flatten(1) * self.gain, batch[1]))

    def adam(**flags):
        return fit(Convolving, points, "optimizer.optimizer_type=AdamW", target_device=device, **flags)

    adam(max_steps=3, model_dir="cut")
    assert adam(model_dir="cut").losses == adam().losses


class Reshuffling:
    x = None

    def __len__(self):
        return 40

    def set_epoch(self, epoch):
        self.order = torch.randperm(40)

    def __getitem__(self, index):
        return self.x[self.order[index]], self.order[index].float()


def open_in_worker(worker):
    get_worker_info().dataset.x = torch.zeros(40, 4)


def test_set_epoch_and_worker_init_fn_reach_the_dataset():
    class Recording(Line):
        def forward(self, batch):
            seen.extend(batch[1].tolist())
            return super().forward(batch)

    seen = []
    fit(Recording, lambda params: DataLoader(Reshuffling(), 10, num_workers=2, worker_init_fn=open_in_worker))
    assert sorted(seen[:40]) == sorted(seen[40:]) == list(range(40)) and seen[:40] != seen[40:]


@pytest.mark.parametrize("device", ["CPU", "CSX"])
def test_a_mapping_inside_a_batch_is_split_too(device):
    class Unpacking(Line):
        def forward(self, batch):
            return super().forward((batch[0]["x"], batch[1]))

    def nested(params):
        return [(UserDict(x=x), y) for x, y in points(params)]

    agree(fit(Unpacking, nested, "train_input.micro_batch_size=3", target_device=device).losses, fit().losses)


def test_an_explicit_resume_can_be_repeated_and_a_stranger_cannot_take_the_folder():
    fit(max_steps=2, model_dir="a")
    for steps in (4, 6):
        assert fit(max_steps=steps, model_dir="a", checkpoint_path="a/checkpoint_2.mdl").step == steps
    with pytest.raises(InputError, match="already holds a run"):
        fit(max_steps=12, model_dir="a", checkpoint_path=str(fit(seed=2).checkpoint))


def test_num_steps_is_not_taken_twice_after_a_death_in_the_last_evaluation():
    class Dying(Callback):
        def on_checkpoint(self, trainer, path):
            raise MemoryError

    with pytest.raises(MemoryError):
        fit(evaluate=points, callbacks=[Dying()], num_steps=3, model_dir="a")
    assert [fit(evaluate=points, num_steps=3, model_dir="a").step for _ in range(2)] == [3, 6]
