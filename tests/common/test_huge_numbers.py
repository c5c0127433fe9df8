"""An absurd number gets a short refusal."""

import copy
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import Line, fit
from torch import nn

from modelzoo import memory
from modelzoo.cli.main import main
from modelzoo.device import weight_limit
from modelzoo.errors import InputError


@pytest.mark.parametrize(
    "flags, message",
    [
        ("gpt2 CPU --set model.vocab_size=1e15", "weights do not fit"),
        ("gpt2 CSX --set model.vocab_size=1e15", "weights do not fit"),
        ("gpt2 CSX --weight_store store --set model.vocab_size=1e15", "weights do not fit"),
        ("gpt2 --set model.max_position_embeddings=1e18", "overflows"),
        ("gpt2 --compile_only --set model.max_position_embeddings=1e18", "overflows"),
        ("gpt2 --set model.initializer_range=1e300", "overflows"),
        ("gpt2 --set train_input.num_samples=1e15 --set train_input.batch_size=1e15", "memory"),
        ("gpt2 --set runconfig.threads=1e12", "runconfig.threads: expected at most 1,024"),
        ("gpt2 --set optimizer.grad_accum_steps=1e12", "grad_accum_steps: expected at most"),
        ("gpt2 --set train_input.prefetch_factor=1e12", "prefetch_factor: expected at most"),
        ('gpt2 --set train_input.mixture=[{"data_dir":"a","weight":1e308}]', "mixture: expected"),
        ("unet --set model.eval_ignore_classes=[1e12]", "eval_ignore_classes: expected ids"),
        ("t5 --set train_input.src_max_sequence_length=1e12", "src_max_sequence_length: expected at most"),
    ],
)
def test_an_absurd_number_is_refused_in_a_line(flags, message, capsys):
    with pytest.raises(SystemExit):
        main(["run", *flags.split(" "), "--max_steps", "1"])
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_an_absurd_vocabulary_is_refused(capsys):
    with pytest.raises(SystemExit):
        main(["preprocess", "tokenizer", "--input_dir", "a.txt", "--output_dir", "out", "--vocab_size", "1e12"])
    assert "--vocab_size must be at most" in capsys.readouterr().err


class Deep(Line):
    """100 copies of a layer of 40 kB."""

    def __init__(self, params):
        super().__init__(params)
        layer = nn.Linear(100, 100)
        self.copies = nn.ModuleList(copy.deepcopy(layer) for _ in range(100))


@pytest.mark.parametrize("device", ["CPU", "CSX"])
def test_many_layers_that_each_fit_are_refused_and_the_advice_works(device, monkeypatch):
    monkeypatch.setattr(weight_limit, "usable_memory", lambda: 1_000_000)
    with pytest.raises(InputError, match=r"--compile_only.*CSX --weight_store"):
        fit(Deep, target_device=device)
    assert fit(Deep, target_device="CSX", compile_only=True).report["ok"]
    assert fit(Deep, target_device="CSX", weight_store="store", max_steps=1).step == 1


def test_the_weight_store_is_refused_before_it_fills_the_disk(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=1_000_000))
    with pytest.raises(InputError, match="free in store"):
        fit(Deep, target_device="CSX", weight_store="store")


def test_weights_that_were_replaced_do_not_count(monkeypatch):
    def tied(params):
        model = Line(params)
        model.layers = nn.ModuleList([nn.Linear(100, 100)])
        for _ in range(100):
            model.layers.append(nn.Linear(100, 100))
            model.layers[-1].weight = model.layers[0].weight
        return model

    monkeypatch.setattr(weight_limit, "usable_memory", lambda: 1_000_000)
    assert fit(tied).step == 8


def test_the_limits_of_control_groups_are_found():
    contents = {
        "proc/self/cgroup": "4:memory:/old\n3:cpu:/old\n0::/slurm/job/step\n",
        "sys/fs/cgroup/memory/old/memory.limit_in_bytes": "1000\n",
        "sys/fs/cgroup/slurm/job/step/memory.max": "max\n",
        "sys/fs/cgroup/slurm/job/memory.max": "2000\n",
    }
    for name, text in contents.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    assert list(memory._cgroup_limits(Path())) == [1000, 2000]
