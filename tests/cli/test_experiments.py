"""`--sweep`, `modelzoo compare`, and running and loading from Python."""

import json
import signal
from pathlib import Path

import pytest
import torch
from bs4 import BeautifulSoup
from helpers import python, tiny, train
from hypothesis import given
from hypothesis import strategies as st

from modelzoo import models
from modelzoo.cli.main import main
from modelzoo.common import comparing, curves, sweep
from modelzoo.common.best import resolve_best
from modelzoo.common.trainer import Results
from modelzoo.common.trainer.loop import Trainer
from modelzoo.errors import InputError
from modelzoo.models.own_code import model_fn_in

MNIST = [
    "run",
    "fc_mnist",
    "CPU",
    "--max_steps",
    "6",
    "--eval_steps",
    "1",
    "-o",
    "grid",
    "--set",
    "runconfig.log_steps=1",
]
SGD = ["--set", "optimizer.optimizer_type=SGD"]


def ranking():
    return [
        (*point["values"].values(), point["status"])
        for point in json.loads(Path("grid/sweep.json").read_text())["points"]
    ]


def test_a_sweep_resumes_passes_a_point_that_diverges_and_ranks(monkeypatch, capsys):
    command = [*MNIST, *SGD, "--sweep", "optimizer.learning_rate=1e30,1e-6,0.1", "--sweep", "train_input.batch_size=16"]
    steps, train_step = [], Trainer.train_step

    def counted(trainer, batches):
        steps.append(trainer.run.spec.model_dir.name)
        if steps[-1].endswith("0.1") and trainer.step == 2:
            signal.raise_signal(signal.SIGTERM)
        return train_step(trainer, batches)

    monkeypatch.setattr(Trainer, "train_step", counted)
    with pytest.raises(SystemExit, match="143"):
        main(command)
    steps.clear()
    main(command)
    assert steps == ["batch_size=16,learning_rate=0.1"] * 3
    assert ranking() == [("0.1", "16", "done"), ("1e-6", "16", "done"), ("1e30", "16", "diverged")]
    assert "The best is in grid/batch_size=16,learning_rate=0.1" in capsys.readouterr().out

    main([word for word in command if word != "CPU"] + ["--compile_only"])
    assert resolve_best("grid/best") == Path("grid", steps[0], "checkpoint_6.mdl")

    main([*MNIST, *SGD, "--sweep", "optimizer.learning_rate=1e-9", "--sweep", "train_input.batch_size=16"])
    with pytest.raises(SystemExit, match="2"):
        main([*command, "--set", "model.depth=3"])
    assert [row[0] for row in ranking()] == ["0.1", "1e-6", "1e-9", "1e30"]

    main([*MNIST, *SGD, "--set", "optimizer.learning_rate=0.1", "--set", "train_input.batch_size=16", "-o", "alone"])
    assert Results(Path("grid", steps[0])).losses == Results(Path("alone")).losses


def test_a_sweep_ranks_by_keep_best_and_ends_by_naming_bad_input(capsys):
    with pytest.raises(SystemExit, match="2"):
        main([*MNIST, "--set", "runconfig.keep_best=loss:max", "--sweep", "optimizer.learning_rate=0.01,-1,1e-9"])
    assert ranking() == [("1e-9", "done"), ("0.01", "done"), ("-1", "refused")]
    assert "1 point of the sweep had bad input" in capsys.readouterr().err


@pytest.mark.parametrize(
    "axis, message",
    [
        ("lr=1,2", "expected SECTION.KEY=A,B,C"),
        ("model.depth=1,,2", "expected SECTION.KEY=A,B,C"),
        ("model.depth=1,1", "given twice"),
        ("model.dept=1,2", "Did you mean"),
        ("runconfig.max_steps=1,2", "a flag sets that key too"),
        ("runconfig.model_dir=a,b", "a folder of its own"),
        ("runconfig.seed=" + ",".join(map(str, range(1001))), "1,001 points"),
    ],
    ids=lambda text: text[:24],
)
def test_a_wrong_sweep_is_refused_before_any_training(axis, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([*MNIST, "--sweep", axis])
    assert message in capsys.readouterr().err and not Path("grid").exists()


WORDS = st.text("ab/.%= é", min_size=1, max_size=90).filter(lambda word: word == word.strip())
VALUES = WORDS | st.lists(st.integers() | st.text("a,]'"), max_size=3).map(json.dumps)


@given(st.lists(VALUES, min_size=1, max_size=4, unique=True))
def test_values_are_split_whole_and_each_gets_a_folder_of_its_own(values):
    points = sweep.grid(["model.key=" + ", ".join(values)], {})
    assert [point.values["model.key"] for point in points] == values
    names = {point.name for point in points}
    assert len(names) == len(values) and all(Path(name).name == name and len(name) <= 120 for name in names)


def test_scaling_the_rate_keeps_mups_factors_and_shows_in_the_log():
    mup = ("model.mup_base_hidden_size=8", "model.mup_base_filter_size=32")
    scaled, doubled = (
        train("gpt2", tiny("gpt2", *mup, setting, exact=True), 3, mode="train")
        for setting in ("optimizer.learning_rate_scale=2", "optimizer.learning_rate=0.1")
    )
    assert scaled.losses == doubled.losses and scaled.history[0]["lr"] == doubled.history[0]["lr"] == 0.1


def test_compare_keeps_users_text_as_text(capsys):
    hostile = "<img src=x onerror='alert(1)'>&amp;\x1b[31m"
    for folder, batch, accumulated in ((hostile, 4, 2), ("plain", 2, 1)):
        params = tiny("gpt2", f"train_input.batch_size={batch}", f"optimizer.grad_accum_steps={accumulated}")
        results = train("gpt2", params, 4, model_dir=f"runs/{folder}", log_steps=3, eval_frequency=2)
    with Path("runs/plain/metrics.jsonl").open("a") as file:
        file.write(json.dumps({"mode": "eval", "step": 9, hostile: 1.0}) + '\n{"mode": "tra')
    capsys.readouterr()
    main(["compare", "runs", "--out", "page.html"])

    shown = capsys.readouterr().out
    rows = [line.split() for line in shown.splitlines()]
    assert ["train_input.batch_size", "4", "2"] in rows and "model.hidden_size" not in shown and "\x1b" not in shown
    assert [
        "tokens",
        f"{4 * 8 * 64:,}",
        f"{4 * 2 * 64:,}",
    ] in rows and f"{results.metrics['loss']:.5g} at step 4" in shown
    page = BeautifulSoup(Path("page.html").read_text(), "html.parser")
    assert not page.find_all(["img", "script", "link"]) and hostile in page.get_text()
    labels = {chart["aria-label"] for chart in page.find_all("svg", role="img")}
    assert labels >= {"loss by step", "loss by tokens", "loss by seconds", f"{hostile} by step"}


def test_totals_follow_a_change_of_batch_size():
    for steps, batch in ((2, 4), (5, 8)):
        train("fc_mnist", tiny("fc_mnist", f"train_input.batch_size={batch}"), steps, model_dir="out", log_steps=5)
    (run,) = comparing.open_runs(["out"])
    assert run.by("samples", [(1, 0), (2, 0), (4, 0), (5, 0)]) == [(4, 0), (8, 0), (24, 0), (32, 0)]
    assert "tokens" not in run.totals


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False, width=32), min_size=1, max_size=900))
def test_a_chart_holds_any_curve(values):
    drawn = BeautifulSoup(curves.chart([curves.Line("a", 0, list(enumerate(values, 1)))], "x", "y"), "html.parser")
    places = [tuple(map(float, place.split(","))) for place in drawn.polyline["points"].split()]
    assert 0 < len(places) <= 400 and all(0 <= x <= 340 and 0 <= y <= 230 for x, y in places)


def test_running_a_reference_model_or_a_fork_from_python():
    main(["new", "mine", "--from", "fc_mnist"])
    flags = {"max_steps": 4, "log_steps": 1, "overrides": ["model.dropout=0"]}
    reference, fork = (
        models.run("fc_mnist", model_dir="<b>", **flags),
        models.run(Path("mine"), model_dir="fork", **flags),
    )
    assert len(reference.losses) == 4 and reference.losses == fork.losses
    shown = BeautifulSoup(reference._repr_html_(), "html.parser")
    assert len(shown.find("svg", role="img").polyline["points"].split()) == 4 and not shown.b
    with pytest.raises(InputError, match="Did you mean 'gpt2'"):
        models.run("gtp2")


SCRIPT = """
import argparse, torch
from modelzoo.common.run_utils import run

class Net(torch.nn.Module):
    def __init__(self, params):
        super().__init__()
        self.layer = torch.nn.Linear(params["width"], 1)
    def forward(self, batch):
        return self.layer(batch).square().mean()

def make(params):
    return Net(params)

def own_flags():
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--sweep")
    return [parser]

if {guard}:
    run({model_fn}, lambda params: [torch.ones(2, 3)], extra_args_parser_fn=own_flags)
    open("ran", "w").close()
"""


GUARD = "__name__ == '__main__'"


@pytest.mark.parametrize("model_fn, suffix", [("Net", ""), ("lambda p: make(p)", ":make")])
def test_a_lone_script_gives_its_model_without_running(model_fn, suffix):
    Path("train.py").write_text(SCRIPT.format(guard=GUARD, model_fn=model_fn))
    Path("params.yaml").write_text("model: {width: 3}\noptimizer: {optimizer_type: SGD}\nrunconfig: {max_steps: 2}")
    python("train.py", "--params", "params.yaml", "--sweep", "its own")
    Path("ran").unlink()
    if suffix:
        with pytest.raises(InputError, match="Say which class or function"):
            models.load("model_dir", model_fn="train.py")
    main(["convert", "model_dir", "copy.mdl", "--model", f"train.py{suffix}"])
    first, second = (models.load(source, model_fn=f"train.py{suffix}") for source in ("model_dir", "copy.mdl"))
    assert torch.equal(first.layer.weight, second.layer.weight) and not Path("ran").exists()

    Path("train.py").write_text("open('ran', 'w').close()" + SCRIPT.format(guard="True", model_fn=model_fn))
    with pytest.raises(InputError, match="would start a run"):
        models.load("model_dir", model_fn=f"train.py{suffix}")
    assert not Path("ran").exists()


def test_two_scripts_each_get_their_own_neighbours():
    for folder in map(Path, "xy"):
        folder.mkdir()
        (folder / "own_net.py").write_text(f"def build_model(params): return {folder.name!r}")
        (folder / "train.py").write_text("from own_net import build_model")
    assert [model_fn_in(f"{folder}/train.py")({}) for folder in "xy"] == ["x", "y"]
