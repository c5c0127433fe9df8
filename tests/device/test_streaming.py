"""Weight streaming's memory and rate against published runs, and the host's own split of a batch."""

import re
from dataclasses import replace
from functools import cache

import fit_estimate
import fit_micro_batches
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, SHARED, Line, agree, fit, needs_shared, points, serving, tiny, train
from hypothesis import given
from hypothesis import strategies as st
from published_models import Model, step_profile
from torch import nn

from modelzoo.device.emulator.compiler.micro_batches import MicroBatches
from modelzoo.device.emulator.compiler.planner import plan_batch
from modelzoo.device.emulator.compiler.step_profile import profile_of
from modelzoo.device.emulator.compiler.systems import SYSTEMS
from modelzoo.device.emulator.compiler.target import Target
from modelzoo.device.emulator.tracing.capture import capture

CS2 = Target(SYSTEMS["cs2"], "bfloat16", optimizer_slots=2)
GPT2_SMALL = Model("gpt", (768, 12, 12, 3072, 50257), 2048)
GPT3_6P7B = Model("gpt", (4096, 2, 32, 16384, 50257), 2048)  # with two of its layers
LLAMA_405B = Model("llama3", (16384, 2, 128, 53248, 128256), 131_072)
profiled = cache(step_profile)


def planned(model, batch_size, setting="auto", target=CS2):
    profile = profiled(model) if isinstance(model, Model) else model
    return plan_batch(replace(profile, program=replace(profile.program, micro_batch_size=setting)), target, batch_size)


def codes(plan):
    return [finding.code for finding in plan.findings]


@needs_shared
def test_every_micro_batch_that_has_run_fits():
    """With two layers of each model. The benchmark takes them all."""
    outcomes = list(fit_micro_batches.outcomes(SHARED / "reference/micro-batches.csv", most_layers=2))
    assert len(outcomes) == 36 and [one.model for one in outcomes if not one.fits] == []


@needs_shared
def test_the_rate_of_a_model_that_is_left_out_of_the_fit():
    runs = fit_estimate.read_runs(SHARED / "reference/published-throughput.csv")
    fits = fit_estimate.held_out_fits(runs)
    ratios = [fit_estimate.ratio(run, fits[run.model]) for run in runs]
    errors = fit_estimate.error(ratios)
    assert (len(runs), len(fits)) == (40, 10) and np.median(errors) <= 1.12 and np.mean(errors <= 1.3) >= 0.8
    inside = errors <= [fit_estimate.stated_range(run) for run in runs]
    assert inside.mean() >= 0.9 and all(inside[[run.model.family == "esm" for run in runs]])

    best = fit_estimate.fit(runs)
    in_use = [fit_estimate.ratio(run, fit_estimate.IN_USE) for run in runs]
    assert in_use == pytest.approx([fit_estimate.ratio(run, best) for run in runs], rel=0.01)

    def figures(text):
        return np.array(re.findall(r"(\d\.\d\d) \| (\d\.\d\d) \| ([\d.]+) \|$", text, re.MULTILINE), float)

    documented = figures((ROOT / "docs/planning.md").read_text())
    assert documented == pytest.approx(figures(fit_estimate.table(runs, ratios)), abs=0.011)


def test_gpt2_small_runs_whole_at_the_published_rate():
    plan = planned(GPT2_SMALL, 112, "disable")
    assert plan.memory["fits"] and plan.memory["offloaded_bytes"] > 0 and plan.micro_batch_size is None
    assert plan.estimate["low"] < 494 < plan.estimate["high"]
    assert plan.estimate["tokens_per_sec"] == 2048 * plan.estimate["samples_per_sec"]
    assert re.fullmatch(
        r"compute; [78]\d% of the step is in the 12 layers decoder.layers.\*", plan.estimate["bottleneck"]
    )
    assert sum(plan.estimate["step_seconds"].values()) == pytest.approx(sum(turn["seconds"] for turn in plan.schedule))


def test_a_users_own_logits_and_attention_fit_as_the_vendors_do():
    class WrittenOut(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.qkv, self.head = nn.Embedding(50257, 768), nn.Linear(768, 2304), nn.Linear(768, 50257)

        def forward(self, ids):
            q, k, v = self.qkv(self.table(ids)).unflatten(-1, (3, 12, 64)).permute(2, 0, 3, 1, 4)
            x = ((q @ k.mT / 8).softmax(-1) @ v).transpose(1, 2).flatten(2)
            return F.cross_entropy(self.head(x)[:, :-1].flatten(0, 1), ids[:, 1:].flatten())

    with torch.device("meta"):
        program = capture(WrittenOut(), lambda model, ids: model(ids), (torch.ones(112, 2048, dtype=torch.long),), True)
    profile = profile_of(program, CS2)
    assert profile.occupancies.whole_ops.at(112).max() > 2 * CS2.system.memory_bytes
    assert planned(profile, 112, "disable").memory["fits"]
    assert profile.traits[:4] == (768, 64, 2048, 2048)


def test_what_cannot_fit_is_refused():
    assert codes(planned(GPT3_6P7B, 1040, "disable")) == ["does-not-fit"]
    assert codes(planned(LLAMA_405B, 2, 1)) == ["offload"]
    assert codes(planned(LLAMA_405B, 2, "disable")) == ["does-not-fit"]
    longer = planned(LLAMA_405B._replace(length=262_144), 2)
    assert codes(longer) == ["does-not-fit"] and longer.estimate is None
    assert not planned(GPT2_SMALL, 112, "disable", replace(CS2, system=SYSTEMS["cs1"])).memory["fits"]


def test_auto_takes_a_divisor_and_explore_any_size():
    assert planned(GPT3_6P7B, 1040).micro_batch_size in (104, 130)
    assert planned(GPT3_6P7B, 1040, target=replace(CS2, num_csx=5)).micro_batch_size == 104
    prime, explored = (planned(GPT3_6P7B, 1039, setting) for setting in ("auto", "explore"))
    assert prime.micro_batch_size == 1 and f"to {explored.micro_batch_size} or explore" in prime.findings[0].fix
    assert explored.estimate["samples_per_sec"] > 3 * prime.estimate["samples_per_sec"]
    rates = [planned(GPT2_SMALL, 112, size).estimate["samples_per_sec"] for size in (7, 28, 112)]
    assert rates[0] * 2 < rates[1] < rates[2]


@given(st.integers(1, 700))
def test_explore_finds_the_fastest_of_all_sizes(batch_size):
    sizes = MicroBatches(profiled(GPT3_6P7B), CS2, batch_size)
    fastest = sizes.step_times(np.arange(1, sizes.most_rows + 1)).total.sum(1).min()
    assert sizes.seconds(sizes.choose("explore")) == pytest.approx(fastest, rel=1e-3)
    assert batch_size % sizes.choose("auto") == 0


@pytest.mark.parametrize(
    "model, target, factor, reason",
    [
        (GPT2_SMALL, CS2, 1.4, "Nine in ten"),
        (GPT2_SMALL, replace(CS2, num_csx=4), 2, "2 systems at most"),
        (
            GPT2_SMALL,
            replace(CS2, system=replace(SYSTEMS["cs3"], name="ours", weight_store_bytes=1e15)),
            1.4,
            "Nine in ten",
        ),
        (GPT2_SMALL, replace(CS2, system=replace(SYSTEMS["cs2"], name="ours", lanes=8)), 2, "none was on ours"),
        (LLAMA_405B, CS2, 2, "16,384 wide.*131,072 tokens"),
        (Model("esm", (480, 2, 20, 1920, 33), 1026), CS2, 5, "480 wide with heads of 24"),
        (Model("fc-mnist", (), 0), CS2, 5, "no attention"),
    ],
)
def test_the_range_widens_and_says_why(model, target, factor, reason):
    estimate = planned(model, 512, target=target).estimate
    assert estimate["high"] / estimate["samples_per_sec"] == pytest.approx(factor)
    assert re.search(reason, estimate["basis"])


@pytest.mark.parametrize("model", [GPT3_6P7B, Model("bert-large", (64, 2, 2, 256, 999), 48)])
@pytest.mark.parametrize("rows", [1, 48, 512])
def test_a_capture_at_any_batch_size_gives_the_same_plan(model, rows):
    direct, scaled = (planned(step_profile(model, captured), 512) for captured in (512 if rows < 512 else 7, rows))
    assert scaled.micro_batch_size == direct.micro_batch_size
    assert scaled.estimate["samples_per_sec"] == pytest.approx(direct.estimate["samples_per_sec"], rel=0.02)


@pytest.mark.parametrize("rows", [2, 512])
def test_a_sum_over_the_rows_does_not_grow_with_them(rows):
    class Projected(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.project = nn.Parameter(torch.ones(128, 768)), nn.Linear(768, 768)

        def forward(self, x):
            return (x + self.project(self.table)).square().sum()

    def flops_per_row(rows):
        program = capture(Projected(), lambda model, x: model(x), (torch.ones(rows, 128, 768, device="meta"),), True)
        return sum(turn.flops for turn in profile_of(program, CS2).turns)

    assert flops_per_row(rows) == pytest.approx(flops_per_row(7), rel=0.1)


# The host's split


@pytest.fixture
def host(monkeypatch):
    return lambda size: monkeypatch.setattr("modelzoo.device.csx.memory_for_tensors", lambda: size)


SMALL_HOST = 7e6  # for tiny GPT-2's weights, and a few of its rows


def pieces(capsys):
    return [int(rows) for rows in re.findall(r"in pieces of (\d+) row", capsys.readouterr().out)]


@pytest.mark.parametrize("setting", ["auto", "disable", "8"])
def test_a_small_host_trains_in_pieces_with_the_same_result(setting, host, capsys):
    params = tiny("gpt2", f"train_input.micro_batch_size={setting}", exact=True)
    whole = train("gpt2", params, 5, "CSX").losses
    assert pieces(capsys) == []
    host(SMALL_HOST)
    agree(train("gpt2", params, 5, "CSX").losses, whole)
    output = capsys.readouterr()
    assert re.search("in pieces of [234] rows", output.out) and "in micro-batches of" not in output.out
    assert re.search("Warning: .*only if it is a mean", output.out)


def test_the_wafers_micro_batch_does_not_change_a_run(tmp_path, capsys):
    (tmp_path / "small.yaml").write_text("fabric_width: 10\nfabric_height: 10\ncore_memory_bytes: 20000\n")
    assert train("gpt2", None, 3, "CSX", system="small.yaml").losses == train("gpt2", None, 3, "CSX").losses
    assert "in micro-batches of" in capsys.readouterr().out


def test_a_resumed_run_keeps_its_pieces_while_they_fit(host, capsys):
    host(SMALL_HOST)
    expected = train("gpt2", None, 4, "CSX").losses
    train("gpt2", None, 2, "CSX", model_dir="moved")
    first, again = pieces(capsys)
    host(1e12)
    assert train("gpt2", None, 4, "CSX", model_dir="moved").losses == expected
    assert pieces(capsys) == [first] == [again]
    host(0)
    assert train("gpt2", None, 5, "CSX", model_dir="moved").step == 5
    assert "took more rows at once before" in capsys.readouterr().out


def test_a_model_that_cannot_take_a_piece_is_told_why(host):
    class Fixed(Line):
        def forward(self, batch):
            return super().forward((batch[0].view(10, 4), batch[1]))

    host(0)
    with pytest.raises(RuntimeError, match="compiled for 10 rows, and fails on a piece of 1"):
        fit(Fixed, target_device="CSX")


def test_the_servers_memory_counts_and_not_the_clients(host, capsys):
    class Wide(Line):
        def forward(self, batch):
            return (self.layer(batch[0]).expand(-1, 3_000_000).tanh().mean(1) - batch[1]).square().mean()

    host(0)
    with serving("--job_memory_gb", "0.6") as (_, address):
        losses = fit(Wide, points, max_steps=2, target_device="CSX", cs_ip=address).losses
    agree(losses, fit(Wide, points, max_steps=2).losses)
    assert pieces(capsys) == [5]
