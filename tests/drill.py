"""The fault drill, run by `make drill`. Each fault must end in the uninterrupted run's result, or in a clear error.

Jobs are forked from this process, so that a kill at a random moment lands in the work and not in `import torch`.
"""

import json
import multiprocessing
import os
import random
import resource
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from helpers import ROOT, free_port, on_ranks
from shard_helpers import contents

from modelzoo.cli.main import main
from modelzoo.common.trainer import Results
from modelzoo.data_preprocessing import pipeline
from modelzoo.data_preprocessing.samples import _topics, sample_folder
from modelzoo.models import load

SEED = int(os.environ.get("DRILL_SEED", "0"))
PATIENCE = 180  # seconds, after which a job counts as hung
SETTINGS = [
    "runconfig.checkpoint_steps=2",
    "runconfig.max_checkpoints=3",
    "runconfig.log_steps=1",
    "runconfig.eval_frequency=10",
]
SETTINGS += ["runconfig.eval_steps=2", "train_input.batch_size=4", "eval_input.batch_size=4"]


class Job:
    """A `modelzoo` command in a process group of its own."""

    def __init__(self, *arguments, file_limit=None):
        def work():
            os.setsid()
            sys.stdout = sys.stderr = self.log.open("w", buffering=1)
            if file_limit:  # writes past it fail as they do on a full disk
                resource.setrlimit(resource.RLIMIT_FSIZE, (file_limit, file_limit))
            main(list(map(str, arguments)))

        self.log = Path(f"job-{time.time_ns()}.log")
        self.log.touch()
        self.process = multiprocessing.get_context("fork").Process(target=work)
        self.process.start()

    def wait_for(self, text):
        deadline = time.monotonic() + PATIENCE
        while text not in self.log.read_text():
            assert time.monotonic() < deadline and self.process.is_alive(), self.log.read_text()
            time.sleep(0.01)
        return self

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.join()

    def ends(self, status=0, saying=""):
        self.process.join(PATIENCE)
        ended, output = self.process.exitcode, self.log.read_text()
        self.kill()
        assert ended == status and saying in output and "Traceback" not in output, (ended, output)


def training(folder, *more, steps=30, device="CPU", **options):
    flags = [f"--set={setting}" for setting in (*SETTINGS, *more)]
    return Job("run", "gpt2", device, "--model_dir", folder, "--max_steps", steps, *flags, **options)


def preprocessing(folder, **options):
    flags = ["--document_end", "blank_line", "--shuffle", "--val_fraction", 0.1, "--shard_mb", 0.05, "--processes", 1]
    return Job(
        "preprocess",
        "lm",
        "--input_dir",
        "a.txt",
        "--output_dir",
        folder,
        "--tokenizer",
        sample_folder("text", "lm"),
        *flags,
        **options,
    )


def outcome(folder):
    history = [
        {key: value for key, value in row.items() if key != "samples_per_sec"} for row in Results(Path(folder)).history
    ]
    return history, {name: weight.numpy().tobytes() for name, weight in load(folder).state_dict().items()}


def damage(path, how):
    data, draw = bytearray(path.read_bytes()), random.Random(SEED)
    if how == "truncated":
        del data[draw.randrange(1, len(data)) :]
    else:
        data[draw.randrange(len(data))] ^= 1 << draw.randrange(8)
    path.write_bytes(data)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """The uninterrupted run."""
    os.chdir(tmp_path_factory.mktemp("whole"))
    sample_folder("text", "lm")
    torch.optim.SGD([torch.zeros(1)])  # this imports torch's compiler, which the emulator needs, once for all jobs
    training("run").ends()
    return outcome("run")


@pytest.fixture
def text(monkeypatch):
    monkeypatch.setattr(pipeline, "CHUNK_CHARS", 20_000)
    Path("a.txt").write_text("\n".join(_topics()) * 2)
    preprocessing("whole").ends()


def kill_at_random(start, kills, check):
    """A job that reaches its end is checked, and another takes its place until all kills have landed."""
    draw, began, number = random.Random(SEED), time.monotonic(), 0
    start("timed").ends()
    seconds = time.monotonic() - began
    while kills:
        job = start(f"killed{number}")
        job.process.join(draw.uniform(0.05, 0.7) * seconds)
        if job.process.is_alive():
            job.kill()
            kills -= 1
        else:
            job.ends()
            check(f"killed{number}")
            number += 1
    start(f"killed{number}").ends()
    check(f"killed{number}")


def same(first, second):
    assert first == second


def test_35_kills_in_training_and_saving(whole):
    kill_at_random(training, 35, lambda folder: same(outcome(folder), whole))


def test_15_kills_in_preprocessing(text):
    kill_at_random(preprocessing, 15, lambda folder: same(contents(folder), contents("whole")))


def test_a_full_disk_in_training(whole):
    training("run", steps=10).ends()
    training("run", file_limit=500_000).ends(1, "Earlier checkpoints are intact")
    training("run").ends(saying="checkpoint_10.mdl")
    assert outcome("run") == whole


def test_a_full_disk_in_preprocessing(text):
    preprocessing("out", file_limit=100_000).ends(1, "Free some disk space")
    preprocessing("out").ends()
    assert contents("out") == contents("whole")


@pytest.mark.parametrize("how", ["truncated", "flipped"])
def test_a_damaged_checkpoint(whole, how):
    training("run", steps=10).ends()
    damage(Path("run/checkpoint_10.mdl"), how)
    training("run").ends(saying="Using the last good checkpoint, checkpoint_8.mdl")
    assert outcome("run") == whole


@pytest.mark.parametrize("how", ["truncated", "flipped"])
def test_a_damaged_shard(text, how):
    damage(Path("whole/shard_00001.h5"), how)
    training("run", "train_input.data_dir=whole").ends(2, "shard_00001.h5 is damaged")
    Job("inspect", "whole").ends(2, "shard_00001.h5 is damaged")


@pytest.mark.skipif(sys.platform != "linux", reason="it finds the worker in /proc")
def test_a_dead_loader_worker(whole):
    job = training("run", "train_input.num_workers=1", "train_input.prefetch_factor=1").wait_for("checkpoint_4.mdl")
    pid = job.process.pid
    os.kill(int(Path(f"/proc/{pid}/task/{pid}/children").read_text().split()[0]), signal.SIGKILL)
    job.ends(1, "worker died")
    training("run", "train_input.num_workers=1").ends(saying="Resuming")
    assert outcome("run") == whole


def test_a_dead_server(whole):
    def serve():
        return Job("serve", "CPU", "--port", port).wait_for("listening")

    port = free_port()
    address = f"runconfig.cs_ip=127.0.0.1:{port}"
    server = serve()
    try:
        training("steady", address, device="CSX").ends()
        job = training("run", address, device="CSX").wait_for("checkpoint_4.mdl")
        server.kill()
        job.ends(1, "last checkpoint")
        server = serve()
        training("run", address, device="CSX").ends(saying="Resuming")
    finally:
        server.kill()
    assert outcome("run") == outcome("steady")


def test_a_dead_rank():
    def on_two(folder, dies_at, status=0):
        flags = {"model_dir": folder, "dies_at": dies_at, "checkpoint_steps": 2, "distributed_strategy": "fsdp"}
        return on_ranks(ROOT / "tests/ranks_worker.py", json.dumps([["gpt2", None, flags]]), status=status)

    on_two("steady", None)
    assert "Rank 0 lost another rank" in on_two("run", random.Random(SEED).randrange(3, 19), status=1)
    assert "Resuming" in on_two("run", None) and outcome("run") == outcome("steady")
