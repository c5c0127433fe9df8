"""A stop signal outside the training loop."""

import signal
import sys
from pathlib import Path

import pytest
from helpers import Line, fit, on_ranks, points

from modelzoo.common.run_utils import run
from modelzoo.common.trainer import Results

PARAMS = """\
train_input: {batch_size: 10}
eval_input: {batch_size: 20}
optimizer: {optimizer_type: SGD, learning_rate: 0.05}
runconfig: {max_steps: 8, seed: 1, model_dir: run, target_device: CPU}
"""
# Only the last rank gets the signal: first while the model is built, and then while the second checkpoint is evaluated.
ON_RANKS = """\
import os, signal, sys
import torch.distributed
from helpers import Line, points
from modelzoo.common.run_utils import run

class Signalling(Line):
    calls = 0

    def __init__(self, params):
        super().__init__(params)
        self.signal_if(mode == "train")

    def forward(self, batch):
        self.calls += 1
        self.signal_if(self.calls == 3)
        return super().forward(batch)

    def signal_if(self, now):
        if now and os.environ["RANK"] == "1":
            signal.raise_signal(signal.SIGUSR1)

torch.distributed.init_process_group("gloo")
for mode, folder in (("train", "new"), ("eval_all", "run")):
    sys.argv[1:] = ["--params", "p.yaml", "--mode", mode, "--model_dir", folder]
    try:
        run(Signalling, points, points)
    except SystemExit as stop:
        os.write(1, f"{mode} ends with {stop.code}\\n".encode())
torch.distributed.destroy_process_group()
"""


def evaluated_steps():
    return [record["step"] for record in Results(Path("run")).history if record["mode"] == "eval"]


def command(monkeypatch, model, *flags):
    Path("p.yaml").write_text(PARAMS)
    monkeypatch.setattr(sys, "argv", ["run.py", "--params", "p.yaml", *flags])
    with pytest.raises(SystemExit) as caught:
        run(model, points, points)
    return caught.value.code


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_a_signal_during_start_up(number, monkeypatch, capsys):
    before = signal.getsignal(number)
    assert command(monkeypatch, lambda params: signal.raise_signal(number)) == 128 + number
    assert f"Got {number.name}" in capsys.readouterr().out and signal.getsignal(number) == before
    assert fit(model_dir="run").step == 8


def test_a_signal_during_eval_all_keeps_the_finished_evaluations(monkeypatch):
    class Signalling(Line):
        calls = 0

        def forward(self, batch):
            self.calls += 1
            if self.calls == 3:
                signal.raise_signal(signal.SIGTERM)
            return super().forward(batch)

    fit(model_dir="run", checkpoint_steps=2)
    assert command(monkeypatch, Signalling, "--mode", "eval_all") == 128 + signal.SIGTERM
    assert evaluated_steps() == [2]


def test_ranks_stop_together(monkeypatch):
    fit(model_dir="run", checkpoint_steps=2)
    Path("p.yaml").write_text(PARAMS)
    Path("job.py").write_text(ON_RANKS)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=":")
    output = on_ranks("job.py")
    for mode in ("train", "eval_all"):
        assert output.count(f"{mode} ends with {128 + signal.SIGUSR1}") == 2
    assert evaluated_steps() == [2] and not list(Path("new").glob("*.mdl"))
