import itertools
import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from modelzoo.common import hub
from modelzoo.common.params import load_params
from modelzoo.common.params.view import plain
from modelzoo.common.run_utils import run
from modelzoo.errors import InputError
from modelzoo.models.catalog import model_folder, shipped_params

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
FIVE = ["fc_mnist", "bert", "gpt2", "t5", "unet"]
DECODERS = ["llama", "mistral", "gptj", "gpt-neox"]
HEADS = ["bert/classifier", "bert/token_classifier", "bert/qa"]

needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the reference folder ../shared is absent")
needs_gpu = pytest.mark.gpu

_runs = itertools.count()


def from_hub(name):
    try:
        hub.Folder(name).find("config.json")
    except InputError:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"the Hugging Face hub does not give {name}")
    return name


def tiny(name, *overrides, exact=False):
    """A shipped tiny.yaml with small batches. `exact` is SGD without dropout, under which runs must agree."""
    params = plain(load_params(shipped_params(name)["tiny"]))
    params["train_input"]["batch_size"] = 8
    params["runconfig"] |= {"log_steps": 1, "eval_steps": 2, "eval_frequency": 1.0, "checkpoint_steps": 0}
    if exact:
        params["optimizer"] = {"optimizer_type": "SGD", "learning_rate": 0.05, "momentum": 0.9, "max_gradient_norm": 1}
        rates = {"fc_mnist": ["dropout"], "gpt2": ["dropout_rate", "attention_dropout_rate"]}.get(
            name, ["dropout_rate"]
        )
        params["model"] |= dict.fromkeys(rates + ["task_dropout"] * (name == "bert/classifier"), 0)
    return plain(load_params(params, overrides))


def train(name, params=None, steps=20, device="CPU", **flags):
    flags = {"model_dir": f"run{next(_runs)}", "max_steps": steps, "target_device": device} | flags
    return run(*model_folder(name).code(), params=params or tiny(name), **flags)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def serving(*flags, **variables):
    command = [sys.executable, "-m", "modelzoo", "serve", "CPU", "--port", "0", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | variables) as process:
        try:
            yield process, "localhost:" + process.stdout.readline().split(":")[-1].strip()
        finally:
            process.kill()


def agree(first, second):
    assert len(first) == len(second) > 0
    assert first == pytest.approx(second, rel=1e-5)


def python(*args, status=0, **options):
    done = subprocess.run([sys.executable, *map(str, args)], capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def on_ranks(*args, size=2, status=0):
    launch = ["--nproc_per_node", size, "--master_addr", "127.0.0.1", "--master_port", free_port()]
    return python("-m", "torch.distributed.run", *launch, *args, status=status)


class Line(nn.Module):
    """The smallest model a user could bring."""

    def __init__(self, params):
        super().__init__()
        self.layer = nn.Linear(4, 1)
        self.dropout = nn.Dropout(params.get("dropout", 0.0))

    def forward(self, batch):
        return (self.layer(self.dropout(batch[0]))[:, 0] - batch[1]).square().mean()


def points(params):
    x = torch.randn(params.get("rows", 40), 4, generator=torch.Generator().manual_seed(0))
    return DataLoader(TensorDataset(x, x.sum(1)), params["batch_size"], shuffle=params.get("shuffle", False))


def fit(model=Line, data=points, *overrides, evaluate=None, callbacks=(), **flags):
    params = {
        "train_input": {"batch_size": 10},
        "optimizer": {"optimizer_type": "SGD", "learning_rate": 0.05},
        "runconfig": {"max_steps": 8, "seed": 1, "model_dir": f"run{next(_runs)}", "target_device": "CPU"},
    } | ({"eval_input": {"batch_size": 4}} if evaluate else {})
    return run(model, data, evaluate, params=params, overrides=overrides, callbacks=callbacks, **flags)
