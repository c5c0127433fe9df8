import itertools
import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import FIVE, HEADS, SHARED, Line, agree, fit, needs_shared, points, python, tiny, train
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from modelzoo.common.params import load_params
from modelzoo.common.run_utils import run
from modelzoo.device.emulator.compiler import placement
from modelzoo.device.emulator.compiler.checks import check, check_refusals
from modelzoo.device.emulator.compiler.costs import flops
from modelzoo.device.emulator.compiler.planner import make_plan
from modelzoo.device.emulator.compiler.systems import SYSTEMS
from modelzoo.device.emulator.compiler.target import Target
from modelzoo.device.emulator.graph import Graph
from modelzoo.device.emulator.runtime.executor import Executor
from modelzoo.device.emulator.slots import named_tensors
from modelzoo.device.emulator.tracing.capture import capture
from modelzoo.device.kernels import plain_attention
from modelzoo.device.kernels.cross_entropy import plain_linear_cross_entropy
from modelzoo.errors import InputError, RunError
from modelzoo.models.catalog import model_folder, shipped_params


def report_in(folder):
    return json.loads(Path(folder, "compile/report.json").read_text())


def refused(model, *overrides, data=points, **flags):
    with pytest.raises(RunError, match="does not compile") as error:
        fit(model, data, *overrides, **{"target_device": "CSX", "validate_only": True, "model_dir": "out"} | flags)
    return report_in("out")["findings"], str(error.value)


def compiled(name, params, **flags):
    flags = {"compile_only": True, "mode": "train", "model_dir": "out"} | flags
    try:
        return run(*model_folder(name).code(), params=params, **flags).report
    except RunError as error:
        assert "does not compile" in str(error)
        return report_in("out")


class Faulty(nn.Module):
    def __init__(self, params):
        super().__init__()
        self.layer, self.step = nn.Linear(4, 4), 0
        self.table = nn.Embedding(70_000, 4)
        self.spare = nn.Linear(2, 2)  # no-gradient

    def forward(self, batch):
        x = self.layer(batch[0]) + self.table(batch[1].long().abs())  # embedding-size
        x = x * x.mean().item()  # host-read
        x = x / float(x.sum())  # host-read
        if x.any():  # host-read
            x = x.cummax(0).values  # unsupported-op
        else:
            x = torch.special.i0e(x)  # unsupported-op
        print(x)  # print-tensor
        self.step += 1
        if self.step < 10:  # frozen-value
            x = F.gelu(x)  # exact-gelu
        loss = x[x > 0].sum()  # dynamic-shape
        loss = loss + x.nonzero().sum()  # dynamic-shape
        loss = loss + x.unfold(1, 2, 1).sum()  # unsupported-op
        return loss + F.cross_entropy(x, batch[1].long(), ignore_index=0)  # ignore-index


def test_every_fault_is_found_at_its_line_in_one_run():
    findings, message = refused(Faulty, execution_strategy="pipeline")
    findings = [finding for finding in findings if finding["code"] != "refused-pattern"]
    marks = [re.search(r"  # ([a-z]+-[a-z]+)$", line) for line in Path(__file__).read_text().splitlines()]
    assert {(f["line"], f["code"]) for f in findings} == {(n, mark[1]) for n, mark in enumerate(marks, 1) if mark}
    assert all(f["file"] == __file__ and f["fix"] and f["source"].endswith(f["code"]) for f in findings)
    assert "backward pass of this line needs unfold_backward" in message and "| x = x.cummax(0).values" in message
    assert {f["code"] for f in findings if f["severity"] == "warning"} == {"no-gradient", "exact-gelu"}


def test_a_python_draw_is_a_finding_and_an_unread_counter_is_not():
    class Counting(Line):
        def forward(self, batch):
            self.calls = getattr(self, "calls", 0) + 1
            return super().forward(batch)

    class Drawing(Line):
        def forward(self, batch):
            import random

            return super().forward(batch) * random.random()

    assert fit(Counting, target_device="CSX", validate_only=True).report["findings"] == []
    assert [f["code"] for f in refused(Drawing)[0]] == ["python-random"]


CALLS = [0]


class Carrying(Line):
    def __init__(self, params):
        super().__init__(params)
        self.how, self.previous, self.queue = params["how"], None, [torch.zeros(4)]

    def forward(self, batch):
        x, mean = batch[0], batch[0].mean(0)
        if self.how == "data":
            self.layer.weight.data = self.layer.weight.data.clamp(-0.1, 0.1)  # carried: data
        if self.how == "list":
            self.queue[0] = self.queue[0] + mean  # carried: list
            x = x + self.queue[0]
        if self.how == "unset":
            x = x if self.previous is None else x + self.previous  # carried: unset
            self.previous = mean
        if self.how == "global":
            CALLS[0] += 1
            x = x * CALLS[0]  # carried: global
        if self.how == "harmless":  # a cache of a constant, a tensor to look at, and a counter that is not used
            self.previous = torch.arange(4.0) if self.previous is None else self.previous
            self.queue[0], CALLS[0] = mean, CALLS[0] + 1
            x = x + self.previous
        return super().forward((x, batch[1]))


@pytest.mark.parametrize("how", ["data", "list", "unset", "global"])
def test_state_that_a_graph_cannot_follow_is_a_finding(how):
    (finding,) = [one for one in refused(Carrying, f"model.how={how}")[0] if one["severity"] == "error"]
    assert finding["code"] == "frozen-value" and finding["source"].endswith(f"# carried: {how}")


def test_state_that_changes_nothing_is_not():
    agree(*(fit(Carrying, points, "model.how=harmless", target_device=device).losses for device in ("CSX", "CPU")))


@pytest.mark.filterwarnings("ignore:.*jit.script")
@pytest.mark.parametrize("kind", ["transposed BatchNorm", "scripted"])
def test_unusual_layers_train_as_on_the_cpu(kind):
    class Unusual(Line):
        def __init__(self, params):
            super().__init__(params)
            self.norm, self.mix = nn.BatchNorm1d(2), nn.Linear(2, 2)
            self.mix = torch.jit.script(self.mix) if kind == "scripted" else self.mix

        def forward(self, batch):
            x = self.norm(batch[0].view(-1, 2, 2).transpose(1, 2)).transpose(1, 2)
            return super().forward((self.mix(x).flatten(1), batch[1]))

    agree(fit(Unusual, target_device="CSX").losses, fit(Unusual).losses)


def test_a_fault_in_a_functions_backward_is_at_its_own_line():
    class Reading(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x.clone()

        @staticmethod
        def backward(context, gradient):
            return gradient * gradient.item()

    class Using(Line):
        def forward(self, batch):
            return Reading.apply(super().forward(batch))

    assert [finding["source"] for finding in refused(Using)[0]] == ["return gradient * gradient.item()"]


def test_a_short_last_batch_names_drop_last(capsys):
    emulated, cpu = (fit(Line, points, "train_input.rows=43", target_device=device) for device in ("CSX", "CPU"))
    assert re.search(r"(?s)warning\[short-batch\].*3 rows.*drop_last", capsys.readouterr().out)
    assert emulated.losses == pytest.approx(cpu.losses)


def test_everything_in_the_guides_list_has_a_kernel():
    class Listed(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(9, 4)
            self.layers = nn.Sequential(
                nn.Linear(4, 4), nn.LayerNorm(4), nn.ReLU(), nn.Tanh(), nn.Dropout(), nn.Softmax(-1)
            )
            self.native = nn.Transformer(4, 2, 1, 1, 8, batch_first=True)

        def forward(self, ids):
            x = self.layers(self.table(ids))
            x = self.native(x[None], x[None], tgt_mask=self.native.generate_square_subsequent_mask(3))[0]
            x = F.silu(F.gelu(F.pad(x, (1, 1)), approximate="tanh")).abs().rsqrt().log().sigmoid()
            x = torch.where(x.all(), x, torch.zeros_like(x)) + torch.full_like(x, 2) * torch.ones(1) + torch.arange(6)
            x = torch.cat([x, torch.broadcast_to(torch.full((1,), 1.0) + torch.zeros(1), (3, 6))], 1)
            x = (
                torch.einsum("ab,cb->ac", x, x) @ x
                + x.min()
                + x.min(1, keepdim=True).values
                + x.gather(1, ids[:, None])
            )
            losses = (
                F.cross_entropy(x, ids, label_smoothing=0.1),
                F.nll_loss(F.log_softmax(x, -1), ids),
                F.mse_loss(x, x.detach()),
            )
            return sum(losses) + F.binary_cross_entropy_with_logits(x, torch.ones_like(x)) + x.flatten().sum()

    captured = capture(Listed(), lambda model, ids: model(ids), (torch.arange(3),), True)
    assert {finding.code for finding in captured.findings} == {"refused-pattern"}
    assert [*check(captured.graph, pipelined=True), *check_refusals(captured.graph)] == []


def model_and_batch(name, *overrides):
    model_fn, data_fn, *_ = model_folder(name).code()
    params = load_params(tiny(name, *overrides))
    loader = data_fn(params.for_section("train_input"))
    batch = torch.utils._pytree.tree_map(lambda x: x.float() if x.is_floating_point() else x.long(), next(iter(loader)))
    return model_fn(params.for_section("model")), batch


def captured_step(model, batch):
    return capture(model, lambda model, batch: model(batch), (batch,), True)


@pytest.mark.parametrize("name", FIVE)
def test_flops_and_activations_match_what_torch_measures(name, monkeypatch):
    model, batch = model_and_batch(name, "train_input.batch_size=32")
    captured = captured_step(model, batch)
    graph = Graph.from_json(captured.graph.to_json())
    plan = make_plan(replace(captured, graph=graph), Target(SYSTEMS["cs2"]))

    state = named_tensors(model) | captured.constants
    inputs, executor = torch.utils._pytree.tree_leaves(batch), Executor(graph)
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profiler:
        executor.run([tensor.clone() for tensor in inputs], state)
    events = profiler.profiler.kineto_results.events()
    times, changes = zip(*sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]"), strict=True)
    # A convolution's scratch space depends on the CPU's vector width, so only what it leaves behind counts.
    inside = [range(e.start_ns(), e.end_ns()) for e in events if e.name().startswith("aten::convolution")]
    totals = zip(times, itertools.accumulate(changes), strict=True)
    peak = max(total for time, total in totals if not any(time in span for span in inside))
    assert plan.memory["activation_bytes"] == pytest.approx(peak, rel=0.15)

    monkeypatch.setattr("modelzoo.common.pytorch.heads.linear_cross_entropy", plain_linear_cross_entropy)
    monkeypatch.setattr("modelzoo.device.kernels.attention", lambda *args: plain_attention(*args)[0])
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(batch).backward()
    assert sum(flops(graph, node) for node in graph.nodes) == pytest.approx(counter.get_total_flops(), rel=0.02)
    assert plan.flops_per_sample * 32 == pytest.approx(counter.get_total_flops(), rel=0.02)
    assert sum(kernel["parameters"] for kernel in plan.kernels) == sum(weight.numel() for weight in model.parameters())


@pytest.mark.parametrize("name", ["gpt2", "t5", "unet"])
def test_a_system_that_cannot_offload_holds_all_of_a_micro_batchs_activations(name):
    def plan(rows, system):
        program = captured_step(*model_and_batch(name, f"train_input.batch_size={rows}"))
        return make_plan(
            replace(program, micro_batch_size="explore"), Target(replace(system, offloads_activations=False))
        )

    five, six = (plan(rows, SYSTEMS["cs2"]).memory["needed_bytes"] for rows in (5, 6))
    small = replace(
        SYSTEMS["cs2"], fabric_width=1, fabric_height=1, usable_memory_share=1, core_memory_bytes=(five + six) // 2
    )
    split = plan(23, small)
    assert split.micro_batch_size == split.memory["largest_micro_batch"] == 5
    assert split.memory["needed_bytes"] == pytest.approx(five, rel=0.02)


@given(
    st.lists(st.tuples(st.integers(1, 400), st.integers(1, 3000), st.floats(0, 1e6)), min_size=1, max_size=40),
    st.integers(1, 120),
    st.integers(1, 120),
)
def test_placement(kernels, width, height):
    least, most, work = zip(*kernels, strict=True)
    placed = placement.balance(least, most, work, width, height)
    if placed is None:
        assert sum(-(-cores // height) for cores in least) > width  # not even a column for each would do
        return
    assert all(part.cores >= cores for part, cores in zip(placed, least, strict=True))
    covered = torch.zeros(width, height)
    for x, y in placement.replicas(placed, width, height, 50):
        for part in placed:
            assert min(part) >= 0 and x + part.x + part.width <= width and y + part.y + part.height <= height
            covered[x + part.x : x + part.x + part.width, y + part.y : y + part.y + part.height] += 1
    assert covered.max() == 1


def test_a_pipeline_is_balanced_and_spare_room_becomes_replicas():
    report = compiled("gpt2", shipped_params("gpt2")["small"], execution_strategy="pipeline")
    loads = [kernel["load"] for kernel in report["kernels"] if kernel["flops"]]
    assert report["ok"] and min(loads) > 0.7 and report["memory"]["cores_used"] > 0.9 * SYSTEMS["cs2"].cores
    assert "too little public data" in report["estimate"]["basis"]
    one, many = (compiled("gpt2", tiny("gpt2"), execution_strategy="pipeline", multireplica=on) for on in (False, True))
    assert len(one["replicas"]) == 1 < len(many["replicas"])
    assert many["estimate"]["samples_per_sec"] > one["estimate"]["samples_per_sec"]


def test_gpt2_xl_fits_only_when_streamed():
    pipelined = compiled("gpt2", shipped_params("gpt2")["xl"], execution_strategy="pipeline")
    (finding,), memory = [f for f in pipelined["findings"] if f["severity"] == "error"], pipelined["memory"]
    assert finding["code"] == "does-not-fit" and "weight_streaming" in finding["fix"] and pipelined["estimate"] is None
    assert (
        f"{memory['needed_bytes']:,}" in finding["message"] and f"{memory['available_bytes']:,}" in finding["message"]
    )
    streamed = compiled("gpt2", shipped_params("gpt2")["xl"], num_csx=2)
    assert streamed["ok"] and streamed["memory"]["weight_store_bytes"] == 16 * streamed["parameters"]
    assert streamed["estimate"]["low"] < streamed["estimate"]["samples_per_sec"] < streamed["estimate"]["high"]


def test_a_system_file_and_each_way_not_to_fit():
    def on(memory, *overrides, more=""):
        Path("mine.yaml").write_text(f"fabric_width: 10\nfabric_height: 10\ncore_memory_bytes: {memory}\n{more}")
        report = compiled("gpt2", tiny("gpt2", *overrides), system="mine.yaml")
        return report["ok"], [finding["code"] for finding in report["findings"]], report

    roomy, tight = on(10**6)[2], on(20_000)[2]
    assert roomy["micro_batch_size"] is None and roomy["memory"]["offloaded_bytes"] == 0
    assert tight["micro_batch_size"] in (2, 4) and tight["memory"]["offloaded_bytes"] > 0
    assert tight["system"]["name"] == "mine" and tight["findings"] == []
    assert on(20_000, "train_input.micro_batch_size=8")[:2] == (True, ["micro-batch"])
    (refusal,) = on(20_000, "train_input.micro_batch_size=disable")[2]["findings"]
    assert "micro_batch_size to auto" in refusal["fix"] and refusal["key"] == "train_input.micro_batch_size"
    assert on(15_000, more="offloads_activations: false")[:2] == on(100)[:2] == (False, ["does-not-fit"])
    assert "weight store" in on(10**6, more="weight_store_bytes: 1e3")[2]["findings"][0]["message"]
    with pytest.raises(InputError, match=r"mine.yaml:4: .*Did you mean 'lanes'"):
        on(100, more="lane: 2")
    with pytest.raises(InputError, match="neither a system nor"):
        compiled("gpt2", tiny("gpt2"), system="cs4")


def test_the_cache_never_serves_other_code_or_a_damaged_entry():
    class Doubled(Line):
        def forward(self, batch):
            return super().forward(batch) * 2

    def cached(model, **flags):
        return fit(model, target_device="CSX", compile_only=True, compile_dir="cache", **flags).report["cached"]

    assert [cached(Line), cached(Line), cached(Doubled), cached(Line, system="cs3")] == [False, True, False, False]
    for entry in Path("cache").iterdir():
        entry.write_text(entry.read_text().replace("0", "1"))
    assert [cached(Line), cached(Line)] == [False, True]


def test_the_page_stands_alone_and_keeps_text_as_text():
    class Named(Line):
        def __init__(self, params):
            super().__init__(params)
            self.add_module("<script>alert(1)</script>", nn.Linear(4, 4))

        def forward(self, batch):
            x = F.gelu(self._modules["<script>alert(1)</script>"](batch[0]))  # <img src=x>
            return super().forward((x, batch[1]))

    for strategy, picture in (("pipeline", "Floor plan"), ("weight_streaming", "Streaming timeline")):
        fit(Named, target_device="CSX", compile_only=True, model_dir="out", execution_strategy=strategy)
        page = Path("out/compile/report.html").read_text()
        assert picture in page and "&lt;script&gt;" in page and "&lt;img" in page
        assert not re.search("<script|<img|<link|https?:", page)


@pytest.mark.parametrize("name", FIVE + HEADS)
def test_shipped_models_compile_without_data_or_findings(name):
    params = tiny(name)
    with_data = train(name, params, device="CSX", compile_only=True).report
    assert with_data["ok"] and with_data["findings"] == []
    full = next(path for size, path in shipped_params(name).items() if size != "tiny")
    assert compiled(name, full, overrides=["train_input.data_dir=absent"])["estimate"]["samples_per_sec"] > 0


def test_exit_status():
    command = ["-m", "modelzoo", "run", "gpt2", "--compile_only", "--execution_strategy", "pipeline", "--num_csx", "2"]
    output = python(*command, status=1)
    assert "error[strategy]" in output and "Traceback" not in output and not report_in("model_dir")["ok"]


@needs_shared
@pytest.mark.parametrize(
    "file",
    [
        "1.7.1/bert_qa/bert_base_squad",
        "1.9.1/unet/params_skm_tea",
        "2.2.1/t5/t5_small",
        "2.10.0/gpt3/Cerebras_GPT__111m_mup",
    ],
)
def test_vendor_files_get_a_verdict(file):
    """`benchmarks/compile_all.py` does this for all of them."""
    report = compiled(file.split("/")[1].replace("bert_", "bert/"), SHARED / f"compat/configs/{file}.yaml")
    assert report["ok"] and report["estimate"]["samples_per_sec"] > 0
