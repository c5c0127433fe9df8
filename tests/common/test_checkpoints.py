"""Saving, and resuming exactly, through kills and damage."""

import errno
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from helpers import Line, fit, points, python, tiny, train
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, Dataset, IterableDataset

from modelzoo.common.checkpoints import Checkpoint, DamagedCheckpoint, file
from modelzoo.common.data.loader import Batches
from modelzoo.common.mdl_file import LORA_FORMAT_VERSION
from modelzoo.common.run_utils import Callback
from modelzoo.common.trainer.results import Results
from modelzoo.device.kernels import fast_products
from modelzoo.errors import InputError, RunError
from modelzoo.models import load


@pytest.mark.parametrize(
    "name, device", [("bert", "CPU"), ("bert", "CSX"), ("fc_mnist", "CPU"), ("t5", "CPU"), ("unet", "CPU")]
)
def test_ten_and_ten_steps_equal_twenty(name, device):
    params = tiny(name, "train_input.num_workers=2", "train_input.num_samples=56")  # an epoch is 7 steps
    train(name, params, 10, device, model_dir="halves")
    assert train(name, params, 20, device, model_dir="halves").losses == train(name, params, 20, device).losses


class Noisy(Dataset):
    """Draws from every kind of generator."""

    def __init__(self):
        self.own, self.reads = np.random.default_rng(5), 0

    def __len__(self):
        return 33

    def __getitem__(self, index):
        self.reads += 1
        noise = [random.random(), np.random.rand(), torch.rand(()).item(), self.own.random()]
        return torch.tensor(noise), torch.tensor(index / 33)


class Endless(IterableDataset):
    def __iter__(self):
        return ((torch.rand(4), torch.tensor(np.random.rand())) for _ in range(50))


class Counted(IterableDataset):
    position = reads = 0

    def __iter__(self):
        while True:
            self.position, self.reads = self.position + 1, self.reads + 1
            yield torch.full((4,), self.position / 99), torch.tensor(1.0)

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


LOADERS = {
    "plain": lambda: DataLoader(Noisy(), 10, shuffle=True),
    "workers": lambda: DataLoader(Noisy(), 10, shuffle=True, num_workers=2, persistent_workers=True),
    "generator": lambda: DataLoader(Noisy(), 10, shuffle=True, generator=torch.Generator().manual_seed(4)),
    "weighted": lambda: DataLoader(Noisy(), 10, sampler=torch.utils.data.WeightedRandomSampler(range(33), 33)),
    "iterable": lambda: DataLoader(Endless(), 10),
    "iterable workers": lambda: DataLoader(Endless(), 20, num_workers=2),
    "stateful": lambda: DataLoader(Counted(), 10),
    "list": lambda: list(points({"batch_size": 10})),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_a_users_loader_resumes_exactly(kind, capsys):
    def run(steps, model_dir):
        return fit(
            Line, lambda params: LOADERS[kind](), "model.dropout=0.3", max_steps=steps, model_dir=model_dir
        ).losses

    whole = run(14, "whole")
    assert [run(steps, "pieces") for steps in (4, 7, 14)][-1] == whole
    assert ("are read again" in capsys.readouterr().out) == (kind.startswith("iterable") or kind == "list")
    assert (
        kind != "workers"
        or whole == fit(Line, lambda params: LOADERS["plain"](), "model.dropout=0.3", max_steps=14).losses
    )


def test_a_loaders_own_generator_gives_the_order_it_would_alone():
    def loader(params):
        return DataLoader(
            points({"batch_size": 1}).dataset, 10, shuffle=True, generator=torch.Generator().manual_seed(4)
        )

    alone = loader({})
    assert fit(Line, loader).losses == fit(Line, lambda params: [*alone, *alone]).losses


@pytest.mark.parametrize("dataset", [Noisy, Counted])
def test_resuming_reads_nothing_again(dataset):
    fit(Line, lambda params: DataLoader(dataset(), 10), max_steps=6, model_dir="run")
    second = dataset()
    fit(Line, lambda params: DataLoader(second, 10), max_steps=7, model_dir="run")
    assert second.reads == 10


def test_our_sampler_starts_anywhere_at_once():
    class Huge:
        seed = 0

        def __len__(self):
            return 10**12

    batches = Batches(Huge(), 8, True, True, False, False)
    following = batches.starting_at(8 * 999_999)
    next(following)
    assert next(following).tolist() == next(batches.starting_at(8 * 1_000_000)).tolist()


def test_a_drawn_seed_is_kept_for_the_resume():
    fit(Line, points, "runconfig.seed=null", "train_input.shuffle=true", max_steps=3, model_dir="run")
    seed = yaml.safe_load(Path("run/params.yaml").read_text())["runconfig"]["seed"]
    resumed = fit(Line, points, "runconfig.seed=null", "train_input.shuffle=true", model_dir="run")
    assert resumed.losses == fit(Line, points, "train_input.shuffle=true", seed=seed).losses


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_a_signal_to_the_whole_job_then_the_same_command(number):
    Path("p.yaml").write_text(yaml.safe_dump(tiny("bert", "train_input.num_workers=2", "runconfig.checkpoint_steps=7")))
    command = ["-m", "modelzoo", "run", "bert", "CPU", "--params", "p.yaml", "--max_steps", "30", "--model_dir", "run"]
    with fast_products():  # as in a command, which may round matmuls in another way than a library call
        expected = train("bert", "p.yaml", 30)
    job = subprocess.Popen([sys.executable, *command], stdout=subprocess.PIPE, text=True, start_new_session=True)
    assert any(line.startswith("train step 9 ") for line in job.stdout)
    os.killpg(job.pid, number)
    out = job.communicate(timeout=60)[0]
    assert job.returncode == (-9 if number == signal.SIGKILL else 128 + number)
    if number != signal.SIGKILL:
        assert (
            "the same command carries on" in out
            and Path(f"run/checkpoint_{len(Results(Path('run')).losses)}.mdl").exists()
        )
    assert "Resuming from" in python(*command)
    assert Results(Path("run")).losses == expected.losses
    assert Results(Path("run")).history[-1] == expected.history[-1]


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-5], lambda data: data[:-1] + bytes([data[-1] ^ 1]), lambda data: b""]
)
def test_a_damaged_newest_file_falls_back(damage, capsys):
    whole = fit(max_steps=12).losses
    newest = fit(model_dir="run", checkpoint_steps=4).checkpoint
    newest.write_bytes(damage(newest.read_bytes()))
    Path("run/.checkpoint_12.mdl.99.partial").write_bytes(b"killed while saving")
    assert fit(model_dir="run", checkpoint_steps=4, max_steps=12).losses == whole
    assert "Using the last good checkpoint, checkpoint_4.mdl" in capsys.readouterr().out
    assert not list(Path("run").glob(".*.partial")) and Path("run/checkpoint_8.mdl.damaged").exists()


def test_only_damaged_checkpoints_never_mean_a_fresh_start():
    fit(model_dir="run").checkpoint.write_bytes(b"x")
    with pytest.raises(InputError, match="no good checkpoint"):
        fit(model_dir="run")


def test_a_full_disk_leaves_the_last_checkpoint(monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    class Fill(Callback):
        def on_checkpoint(self, trainer, path):
            patch.setattr(os, "fsync", full)

    with monkeypatch.context() as patch, pytest.raises(RunError, match="No space left"):
        fit(model_dir="run", checkpoint_steps=4, max_checkpoints=1, callbacks=[Fill()])
    assert [path.name for path in Path("run").glob("*checkpoint*")] == ["checkpoint_4.mdl"]
    assert fit(model_dir="run").losses == fit().losses


def test_changed_params_are_printed_and_a_changed_shape_refused(capsys):
    train("gpt2", None, 2, model_dir="run")
    train("gpt2", tiny("gpt2", "optimizer.learning_rate=0", "model.dropout_rate=0.2"), 3, model_dir="run")
    assert "model.dropout_rate: 0.1 -> 0.2" in capsys.readouterr().out
    assert_close(load("run/checkpoint_3.mdl").state_dict(), load("run/checkpoint_2.mdl").state_dict(), rtol=0, atol=0)
    for change, message in [
        ("model.filter_size=32", r"\[256, 64\] there and \[32, 64\] here"),
        ("model.num_heads=2", "4 -> 2"),
        ("optimizer.optimizer_type=Adam", "trained with AdamW"),
    ]:
        with pytest.raises(InputError, match=message):
            train("gpt2", tiny("gpt2", change), 4, model_dir="run")


def test_a_finished_run_says_one_line_and_writes_nothing(capsys):
    first = fit(evaluate=points, model_dir="run")
    before = {path: path.stat().st_mtime_ns for path in Path("run").rglob("*")}
    capsys.readouterr()
    assert fit(evaluate=points, model_dir="run").metrics == first.metrics
    assert capsys.readouterr().out.count("\n") == 1
    assert {path: path.stat().st_mtime_ns for path in Path("run").rglob("*")} == before


def test_an_evaluation_cut_short_is_made_up():
    fit(model_dir="run", mode="train")
    assert fit(evaluate=points, model_dir="run").metrics == fit(evaluate=points).metrics


def test_a_second_run_in_the_same_folder_is_refused():
    class Intrude(Callback):
        def on_train_start(self, trainer):
            assert "Another job is using run" in python("-m", "modelzoo", "run", "fc_mnist", "-o", "run", status=2)
            with pytest.raises(InputError, match="Another job"):
                fit(model_dir="run")

    assert fit(model_dir="run", callbacks=[Intrude()]).step == 8


def test_checkpoints_move_are_pruned_and_are_never_overwritten():
    fit(model_dir="run", checkpoint_steps=2, max_checkpoints=2)
    assert sorted(path.name for path in Path("run").glob("*.mdl")) == ["checkpoint_6.mdl", "checkpoint_8.mdl"]
    shutil.copy("run/checkpoint_6.mdl", "renamed")
    os.utime("run/checkpoint_6.mdl", (time.time() + 99,) * 2)
    shutil.move("run", "moved")
    whole = fit(max_steps=10).losses
    assert fit(model_dir="moved", max_steps=10).losses == whole
    assert fit(checkpoint_path="renamed", max_steps=10).losses == whole[6:]
    with pytest.raises(InputError, match="would overwrite"):
        fit(model_dir="moved", checkpoint_path="renamed", max_steps=12)


def test_fine_tuning_starts_at_step_0_and_resumes_with_the_same_command():
    base = train("bert", None, 2)
    flags = {"checkpoint_path": base.model_dir, "load_checkpoint_states": "model"}
    whole = train("bert/classifier", None, 6, **flags)
    train("bert/classifier", None, 3, model_dir="halves", **flags)
    assert train("bert/classifier", None, 6, model_dir="halves", **flags).losses == whole.losses
    assert len(whole.losses) == 6 and whole.losses != train("bert/classifier", None, 6).losses


def test_weights_that_match_nothing_are_an_error():
    other = fit().checkpoint
    with pytest.raises(InputError, match=r"No weight in .* matches"):
        train("fc_mnist", checkpoint_path=other, load_checkpoint_states="model", disable_strict_checkpoint_loading=True)


def test_tied_weights_are_one_tensor_and_the_tokenizer_travels():
    results = train("bert", None, 2)
    with safe_open(results.checkpoint, "pt") as stored:
        names = [name for name in stored.keys() if name.startswith("model/")]  # noqa: SIM118
        assert sum(stored.get_tensor(name).numel() for name in names) == sum(
            w.numel() for w in results.model.parameters()
        )
    model = load(results.checkpoint)
    assert model.mlm_head.weight is model.bert.embedding.word_embeddings.weight and not model.training
    assert_close(model.state_dict(), results.model.state_dict(), rtol=0, atol=0)
    assert "[MASK]" in Checkpoint(results.checkpoint).assets["tokenizer.json"]


def test_a_users_checkpoint_needs_its_code():
    results = fit()
    with pytest.raises(InputError, match="model_fn="):
        load(results.checkpoint)
    assert_close(load(results.checkpoint, model_fn=Line).state_dict(), results.model.state_dict())


def test_a_newer_format_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(file, "FORMAT_VERSION", LORA_FORMAT_VERSION + 1)
        fit(model_dir="run")
    with pytest.raises(InputError, match="Upgrade modelzoo"):
        fit(model_dir="run", max_steps=9)


states = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text() | st.integers(), inner),
    max_leaves=8,
)


@given(states, st.integers(0, 10**6), st.integers(0, 7))
def test_state_round_trips_and_a_flipped_bit_never_passes_unseen(state, position, bit):
    weights, path = nn.BatchNorm1d(3).to(torch.bfloat16).state_dict(), Path("file")
    file.write(path, *file.collect(weights, {"state": state}))

    def read():
        checkpoint = Checkpoint(path)
        assert checkpoint.state("state") == state
        assert_close({name: checkpoint.weight(name) for name in checkpoint.shapes}, dict(weights), rtol=0, atol=0)

    read()
    data = bytearray(path.read_bytes())
    data[position % len(data)] ^= 1 << bit
    path.write_bytes(data)
    try:
        read()
    except DamagedCheckpoint as error:
        assert "is damaged" in str(error)
