"""`modelzoo plan`, and the hours of `--compile_only`."""

import json
import math
import re
import shlex
from pathlib import Path

import pytest
from helpers import Line, fit, points
from hypothesis import given
from hypothesis import strategies as st

from modelzoo.cli.main import main
from modelzoo.cli.plan import amount
from modelzoo.device.emulator.tracing import capture

SMALL = ["gpt2", "--params", "small", "--set", "model.num_hidden_layers=2"]
SCRIPT = """
import torch
from torch import nn
from modelzoo.common.run_utils import run

class Own(nn.Linear):
    def __init__(self, params):
        super().__init__(4, 1)

    def forward(self, x):
        return super().forward(x).{op}.sum()

params = dict(train_input=dict(batch_size=6), optimizer=dict(optimizer_type="SGD", learning_rate=0.1), runconfig=dict({end}))
run(Own, lambda params: [torch.ones(6, 4)] * 5, params=params)
open("after", "w")
"""


def plan(*flags, status=0):
    with pytest.raises(SystemExit, match=f"^{status}$"):
        main(["plan", *flags, "--model_dir", "plan"])
    return json.loads(Path("plan/plan.json").read_text()) if Path("plan/plan.json").exists() else None


def script(op="square()", end="max_steps=10"):
    Path("own.py").write_text(SCRIPT.format(op=op, end=end))
    return "own.py"


def compiled(*flags):
    main(["run", *SMALL, "--compile_only", "--mode", "train", *flags])
    return json.loads(Path("model_dir/compile/report.json").read_text())


def test_the_rows_come_from_one_capture_and_the_best_ones_params_give_its_figures(capsys, monkeypatch):
    traces, trace = [], capture._trace
    monkeypatch.setattr(capture, "_trace", lambda *args, **kwargs: traces.append(None) or trace(*args, **kwargs))
    rows = plan(*SMALL, "--tokens", "26B", "--system", "cs2,cs3", "--num_csx", "1,2,4", "--batch_size", "2,120,1000")
    assert len(traces) == 1 and len(rows) == 18
    assert [(row["num_csx"], row["batch_size"]) for row in rows if not row["fits"]] == [(4, 2), (4, 2)]
    fitting = [row for row in rows if row["fits"]]
    (best,), (cheapest,) = ([row for row in rows if row[mark]] for mark in ("best", "cheapest"))
    assert best["hours"] == min(row["hours"] for row in fitting) and (best["system"], best["num_csx"]) == ("cs3", 4)
    assert cheapest["system_hours"] == min(row["hours"] * row["num_csx"] for row in fitting)

    output = capsys.readouterr().out
    report = compiled(*shlex.split(" ".join(re.findall(r"--set \S+", output.partition("best row")[2]))))
    assert report["estimate"]["hours"] == pytest.approx(best["hours"], rel=0.01) and report["findings"] == []
    assert re.search(r"estimate .*tokens/s.*\n +time .* hours", capsys.readouterr().out)
    for row in fitting:
        steps = math.ceil(26e9 / 1024 / row["batch_size"])
        saving = math.ceil(steps / 1000) * 60 * report["parameters"] / 1e9
        assert row["hours"] * 3600 == pytest.approx(steps * row["batch_size"] / row["samples_per_sec"] + saving)
        assert row["hours_low"] < row["hours"] < row["hours_high"] and row["sparsity"] == 0
        assert math.ceil(row["batch_size"] / row["num_csx"]) % row["micro_batch_size"] == 0


def test_without_flags_it_plans_the_params_own_job():
    flags = ["--set", "optimizer.grad_accum_steps=3", "--max_steps", "500"]
    (row,), estimate = plan(*SMALL, *flags), compiled(*flags)["estimate"]
    assert (row["steps"], row["checkpoints"], row["hours"]) == (500, 1, estimate["hours"])
    (free,) = plan(*SMALL, *flags, "--checkpoint_seconds", "0")
    assert (
        free["hours"] == pytest.approx(500 * 3 * 512 / row["samples_per_sec"] / 3600) and free["hours"] < row["hours"]
    )


def test_a_script_is_planned_and_goes_no_further(capsys):
    small, large = plan(script(end="num_epochs=4"), "--batch_size", "6,60")
    assert (small["steps"], large["steps"], small["tokens_per_sec"]) == (20, 2, None)
    assert "--set runconfig.num_epochs=null" in capsys.readouterr().out
    assert not Path("after").exists() and not Path("model_dir").exists()
    plan(script(), "--tokens", "1M", status=2)
    assert "Give --samples" in capsys.readouterr().err


def test_a_job_of_unknown_length_has_rates_and_no_hours():
    endless = ["--set", "runconfig.max_steps=null", "--set", "runconfig.num_epochs=2"]  # and there is no data
    rows = plan(*SMALL, *endless, "--batch_size", "8,64")
    assert [(row["hours"], row["best"]) for row in rows] == [(None, False), (None, True)]
    assert "tokens a second" in Path("plan/plan.html").read_text()
    assert (
        fit(Line, points, target_device="CSX", compile_only=True, mode="eval", evaluate=points).report["estimate"][
            "hours"
        ]
        is None
    )


def test_a_row_keeps_its_advice_and_more_systems_must_gain_something():
    sizes = ["--set", "model.num_hidden_layers=1"]
    prime, even = plan("gpt3", "--params", "cerebras_gpt_6p7b", *sizes, "--batch_size", "1039,1040")
    assert "or explore" in prime["remark"] and "is wider" in prime["remark"] and "explore" not in even["remark"]
    assert [row["best"] for row in plan(script(), "--num_csx", "6,1")] == [False, True]


def test_a_pipeline():
    one, two = plan("fc_mnist", "--execution_strategy", "pipeline", "--num_csx", "1,2")
    assert one["best"] and one["micro_batch_size"] is None and "runs on one system" in two["remark"]


def test_a_model_that_cannot_run_fails_with_the_reason(capsys):
    assert plan(script("cummax(0).values"), status=1) is None and "cummax has no kernel" in capsys.readouterr().err
    Path("speck.yaml").write_text("fabric_width: 2\nfabric_height: 2\n")
    (row,) = plan(*SMALL, "--system", "speck.yaml", status=1)
    assert not row["fits"] and row["hours"] is None and "speck has" in capsys.readouterr().out


def test_the_page_stands_alone_and_keeps_text_as_text(capsys):
    Path("my site.yaml").write_text("name: <script>alert(1)</script>\n")
    plan(script(), "--system", "my site.yaml", "--num_csx", "1,7")
    page = Path("plan/plan.html").read_text()
    assert page.count("<circle") == 1 and "does not fit" in page and "&lt;script&gt;" in page
    assert not re.search("<script|<img|<link|https?:", page)
    assert "--set 'runconfig.system=my site.yaml'" in capsys.readouterr().out


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--tokens", "lots"], "such as 26B"),
        (["--tokens", "0"], "such as 26B"),
        (["--tokens", "1e99"], "such as 26B"),
        (["--tokens", "1B", "--samples", "5"], "not allowed with"),
        (["--batch_size", "1,024"], "commas only between them"),
        (["--num_csx", "0"], "from 1 to"),
        (["--num_csx", ","], "at least one"),
        (["--system", "cs2,cs4"], "neither a system nor"),
        (["--system", "cs2,CS-2"], "two of the systems"),
        (["--checkpoint_seconds", "nan"], "from 0 to"),
        (["--batch_size", ",".join(map(str, range(1, 1002)))], "at most 1,000"),
        (["--token", "5"], "--token"),
    ],
)
def test_a_mistake_is_a_line(flags, message, capsys):
    assert plan("fc_mnist", *flags, status=2) is None and message in capsys.readouterr().err


@given(st.integers(1, 10**6), st.sampled_from([("", 1), ("k", 10**3), ("M", 10**6), (" B", 10**9), ("e3", 10**3)]))
def test_an_amount_as_people_write_it(number, suffix):
    text, factor = suffix
    assert amount(f"{number}{text}") == amount(f"{number:,}{text}") == amount(f"{number:_}{text}") == number * factor
    assert amount(f"{number}.5T" if number < 10**6 else "0.5T") % 10**12 == 5 * 10**11


def test_the_report_folds_equal_layers():
    compiled("--set", "model.num_hidden_layers=5")
    tables = Path("model_dir/compile/report.html").read_text().partition("Memory by layer")[2]
    assert "decoder.layers.* (each of 5)" in tables and "decoder.layers.3" not in tables
