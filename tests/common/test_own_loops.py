"""Users' own `cerebras.pytorch` loops: the vendor's recorded runs, and loops in the styles of public programs."""

import json
import re
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from helpers import SHARED, needs_gpu, needs_shared, python, serving

from modelzoo import compat
from modelzoo.cli.main import main
from modelzoo.common import cstorch
from modelzoo.common.checkpoints import vendor_file
from modelzoo.common.cstorch.ending import end_script
from modelzoo.common.pytorch import metrics
from modelzoo.errors import InputError, RunError

LOOPS = SHARED / "compat/loops"

# What every loop below starts with. `log` and `results` end up in results.json.
PRELUDE = """
import atexit, json, sys
import torch
import torch.nn.functional as F
from torch import nn
import cerebras.pytorch as cstorch
from cerebras.pytorch.utils.data import DataExecutor, DataLoader

def batches(count=6, rows=8):
    x = torch.randn(count, rows, 32, generator=torch.Generator().manual_seed(0))
    return [(one, (one[:, 0] > 0).int()) for one in x]

torch.manual_seed(0)
backend = cstorch.backend("CSX", cluster_config=cstorch.distributed.ClusterConfig(mount_dirs=["."]))
with backend.device:
    net = nn.Sequential(nn.Linear(32, 64), nn.BatchNorm1d(64), nn.Tanh(), nn.Linear(64, 2))
model = cstorch.compile(net, backend)
results = []

@cstorch.step_closure
def log(*values):
    results.extend(map(float, values))

def loop(step, steps=6, **options):
    for x, y in DataExecutor(DataLoader(batches), steps, **options):
        log(step(x, y))
"""
EPILOGUE = """
results += [float(weight.sum()) for weight in net.state_dict().values()]
json.dump(results, open("results.json", "w"))
"""


@pytest.fixture(autouse=True)
def process_kept(monkeypatch):
    for name in ("argv", "path", "meta_path"):
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))
    yield
    end_script(None)
    for name in [name for name in sys.modules if name.split(".")[0] in ("cerebras", "cerebras_pytorch")]:
        del sys.modules[name]


@pytest.fixture(scope="module")
def address():
    with serving() as (_, address):
        yield address


def script(body):
    Path("loop.py").write_text(PRELUDE + textwrap.dedent(body) + EPILOGUE)
    return "loop.py"


def run(body, *flags):
    Path("results.json").unlink(missing_ok=True)
    compat.main([*flags, script(body)])
    return json.loads(Path("results.json").read_text()) if Path("results.json").exists() else None


def findings(folder="cerebras_logs"):
    found = json.loads(Path(folder, "compile/report.json").read_text())["findings"]
    return [(one["code"], one["source"].rpartition("# ")[2]) for one in found if one["severity"] != "note"]


# The vendor's recorded runs.


def assert_matches(path, name):
    found, expected = json.loads(Path(path).read_text()), json.loads((LOOPS / f"{name}.json").read_text())
    assert found.pop("masks", None) == expected.pop("masks", None)
    assert found == {key: pytest.approx(value, rel=1e-5, abs=1e-6) for key, value in expected.items()}


@needs_shared
@pytest.mark.parametrize("way", ["CPU", "CSX", "disk", "cs_ip"])
@pytest.mark.parametrize("name", ["minimal_mlp", "sparse_rigl", "resume_and_eval"])
def test_the_vendors_results(name, way, address):
    flags = {
        "CPU": [],
        "CSX": ["--target_device", "CSX"],
        "disk": ["--weight_store", "store"],
        "cs_ip": ["--cs_ip", address],
    }[way]
    flags += ["--precision", "float32"] * (way != "CPU")
    compat.main([*flags, str(LOOPS / f"{name}.py")])
    assert_matches("losses.json", name)
    if name == "resume_and_eval":
        compat.main(
            [*flags, str(LOOPS / f"{name}.py"), "--resume", "model_dir/checkpoint_6.mdl", "--model_dir", "other"]
        )
        assert_matches("losses.json", f"{name}.resumed")


@needs_shared
def test_the_scalers_branch_trains_in_cbfloat16_and_resumes_exactly():
    compat.main([str(LOOPS / "resume_and_eval.py"), "--backend", "CSX", "--out", "whole.json"])
    resume = ["--resume", "model_dir/checkpoint_6.mdl", "--model_dir", "other"]
    compat.main([str(LOOPS / "resume_and_eval.py"), "--backend", "CSX", *resume])
    whole, resumed = (json.loads(Path(name).read_text()) for name in ("whole.json", "losses.json"))
    in_float32 = json.loads((LOOPS / "resume_and_eval.json").read_text())["losses"][0]
    assert pytest.approx(in_float32, rel=1e-3) == whole["losses"][0] != pytest.approx(in_float32, rel=1e-5)
    # The scale starts at 2^31, as the vendor's does, and the schedule waits while it halves its way down.
    assert whole["next_lr"][:9] == pytest.approx([0.05] * 9) and whole["next_lr"][9] == pytest.approx(0.1375)
    assert whole["losses"][-1] < 0.7 * whole["losses"][0]
    assert resumed["losses"] == whole["losses"][6:]
    assert json.loads(Path("model_dir/artifacts/numerics.json").read_text())["format"] == "cbfloat16"


# The emulator replays what eager PyTorch does.

STYLES = {
    "clipping, a schedule, and the rate and the norm logged from inside": """
        optimizer = cstorch.optim.AdamW([{"params": net[0].parameters(), "weight_decay": 0.1}, {"params": net[3].parameters()}], 0.1, eps=1e-3)
        rates = cstorch.optim.lr_scheduler
        schedule = rates.SequentialLR(optimizer, [rates.LinearLR(optimizer, 0.0, 0.1, 2), rates.CosineDecayLR(optimizer, 0.1, 0.0, 6)], [2])
        weights = list(net.parameters())
        @cstorch.trace
        def step(x, y):
            loss = nn.CrossEntropyLoss()(model(x), y)
            net.zero_grad()
            loss.backward()
            log(nn.utils.clip_grad_norm_(weights, 0.1), optimizer.param_groups[0]["lr"])
            optimizer.step()
            schedule.step()
            log(schedule.get_last_lr()[0])
            return loss
        loop(step)
    """,
    "gradients replaced, two backward passes, and an average of the weights": """
        optimizer = cstorch.optim.SGD(net.parameters(), 0.1, 0.9)
        average, count = net[3].weight.detach().clone(), cstorch.tensor(0.0)
        @cstorch.trace
        def step(x, y):
            count.add_(1)
            out = model(x)
            F.cross_entropy(out, y).backward(retain_graph=True)
            (out.square().mean() / count).backward()
            net[0].weight.grad = net[0].weight.grad.sign() * 0.01
            net[3].bias.grad = None
            optimizer.step()
            log(net[3].weight.grad.norm())
            optimizer.zero_grad()
            with torch.no_grad():
                average.lerp_(net[3].weight, 0.5)
                net[0].weight.clamp_(-0.1, 0.1)
            return out.mean()
        loop(step)
        results += [float(average.sum()), float(count)]
    """,
    "epochs with evaluation, a frozen layer and a metric": """
        optimizer = cstorch.optim.RMSprop(net[3].parameters(), 0.01)
        net[0].requires_grad_(False)
        accuracy, mean = cstorch.metrics.AccuracyMetric("accuracy"), cstorch.metrics.MeanMetric("mean")
        @cstorch.trace
        def step(x, y):
            loss = F.cross_entropy(model(x.to(model.device)), y)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss
        @cstorch.trace
        def evaluate(x, y):
            accuracy(y, model(x).argmax(-1))
            mean(x[:, 0])
            return x.sum()
        for epoch in range(2):
            model.train()
            loop(step, 3)
            model.eval()
            with torch.no_grad():
                loop(evaluate, 2)
            optimizer.param_groups[0]["lr"] /= 2
            results += [float(accuracy), float(mean)]
    """,
    "a scaler that overflows, with sparsity and a schedule that wait for it": """
        optimizer = cstorch.optim.SGD(net.parameters(), lr=0.1)
        scaler = cstorch.amp.GradScaler("dynamic", init_scale=2.0**12, steps_per_increase=3)
        schedule = cstorch.optim.lr_scheduler.ExponentialLR(optimizer, 0.01, 1, 0.5)
        sparsity = cstorch.sparse.configure({"algorithm": "rigl", "sparsity": 0.5, "update": {"freq": 2}})
        model.apply(sparsity)
        optimizer.apply(sparsity)
        @cstorch.trace
        def step(x, y):
            loss = F.cross_entropy(model(x), y)
            scaler.scale(loss * (1 + 1e38 * (x[0, 0] > 0))).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(net.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            schedule.step()
            log(scaler.get_scale().log2(), schedule.get_last_lr()[0])
            return loss
        loop(step, 12)
        skipped = int(scaler.state_dict()["num_skipped_steps"])
        assert 0 < skipped < 10 and int(sparsity.state_dict()[0]["step"]) == schedule.last_epoch == 12 - skipped
    """,
    "two optimizers, each followed by its schedule, of which one is the user's": """
        class Harmonic(cstorch.optim.lr_scheduler.LRScheduler):
            def __init__(self, optimizer):
                super().__init__(optimizer, total_iters=10)
            def _get_closed_form(self):
                return 0.5 / (self.last_epoch + 1)
        first, second = (cstorch.optim.SGD(layer.parameters(), 0.1) for layer in (net[0], net[3]))
        pairs = [(first, Harmonic(first)), (second, cstorch.optim.lr_scheduler.LinearLR(second, 0.5, 0.0, 6))]
        @cstorch.trace
        def step(x, y):
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            for optimizer, schedule in pairs:
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
            return loss
        loop(step)
        torch.save(first.state_dict(), "state.pt")
        assert abs(torch.load("state.pt")["param_groups"][0]["lr"] - 0.5 / 7) < 1e-6
    """,
    "a method as the step, and two optimizers of which one is the user's": """
        class Sign(cstorch.optim.Optimizer):
            def __init__(self, params):
                super().__init__(params, {"lr": 0.01})
            def preinitialize(self):
                for weight in self.param_groups[0]["params"]:
                    self.state[weight]["total"] = cstorch.zeros_like(weight)
            @torch.no_grad()
            def step(self, closure=None):
                for weight in self.param_groups[0]["params"]:
                    weight -= 0.01 * self.state[weight]["total"].add_(weight.grad).tanh()
        class Runner:
            optimizers = [Sign(net[0].parameters()), cstorch.optim.SGD(net[3].parameters(), 0.1)]
            @cstorch.trace
            def step(self, x, y, smoothing=0.1):
                loss = F.cross_entropy(model(x), y, label_smoothing=smoothing)
                loss.backward()
                for optimizer in self.optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
                return loss
        loop(Runner().step)
    """,
}


@pytest.mark.parametrize("way", ["CSX", "disk", "cs_ip", pytest.param("GPU", marks=needs_gpu)])
@pytest.mark.parametrize("style", STYLES)
def test_a_replayed_step_is_the_eager_one(style, way, address, capsys):
    flags = {
        "CSX": [],
        "disk": ["--weight_store", "store"],
        "cs_ip": ["--cs_ip", address],
        "GPU": ["--target_device", "GPU"],
    }[way]
    if way == "cs_ip" and "user's" in style:
        with pytest.raises(RunError, match="A server runs one optimizer a step"):
            run(STYLES[style], *flags)
        return
    expected = run(STYLES[style], "--target_device", "CPU")
    assert run(STYLES[style], *flags) == pytest.approx(expected, rel=2e-4, abs=2e-5, nan_ok=True)
    shown = capsys.readouterr().out
    assert "frozen-value" not in shown and shown.count("runs in float32") == (way != "GPU")


GIGA = """
    from dataclasses import fields
    assert "mount_dirs" in [field.name for field in fields(cstorch.distributed.ClusterConfig)]
    cstorch.backends.csx.debug.compile_crd_memory_gi = 10
    optimizer = cstorch.optim.SGD(net.parameters(), lr=0.5)
    weights = {weights}
    traces = []
    @cstorch.trace
    def step(x, y):
        traces.append(1)
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        nn.utils.clip_grad_norm_(list(weights), 0.01)
        optimizer.step()
        optimizer.zero_grad()
        return loss
    loop(step)
    assert len(traces) == (1 if backend.is_csx else 6)
"""


def test_a_generator_that_is_made_once_clips_every_step_on_the_device_alone():
    once = GIGA.format(weights="(weight for weight in net.parameters())")
    always_clipped = run(GIGA.format(weights="list(net.parameters())"), "--target_device", "CPU")
    assert run(once) == pytest.approx(always_clipped, abs=1e-5) != run(once, "--target_device", "CPU")


def test_closures_and_checkpoints_come_when_the_vendors_do():
    body = """
        @cstorch.checkpoint_closure
        def store(name):
            results.append(name)
        @cstorch.trace
        def step(x, y):
            store("inside")
            return model(x).sum()
        store("before")
        executor = DataExecutor(DataLoader(batches), 7, checkpoint_steps=4, activation_steps=6)
        for x, y in executor:
            step(x, y)
            log(executor.user_iteration)
        for number, _ in enumerate(DataExecutor(DataLoader(batches))):
            log(10 + number)
            if number == 1:
                break
        assert executor.profiler.rate_tracker.total_samples == 56 and executor.profiler.rate() > 0
    """
    assert run(body)[:8] == ["before", 2, "inside", 4, 6, "inside", 7, 10]
    assert run(body, "--target_device", "CPU")[:11] == ["before", 1, 2, 3, "inside", 4, 5, 6, "inside", 7, 10]


def test_a_loop_for_release_2_1(capsys):
    Path("old.py").write_text(
        textwrap.dedent("""
        import itertools, torch
        import cerebras_pytorch as cstorch
        cstorch.amp.use_bfloat16(True)
        net = torch.nn.Linear(4, 1)
        model = cstorch.compile(net, "CSX")
        optimizer = cstorch.optim.configure_optimizer("sgd", net.parameters(), learning_rate=0.1, momentum=0.5)
        schedule = cstorch.optim.configure_lr_scheduler(optimizer, [{"scheduler": "Linear", "initial_learning_rate": 0.1, "end_learning_rate": 0, "total_iters": 10}])
        scaler = cstorch.amp.GradScaler(loss_scale=1.0)
        class Writer:
            scalars = []
            def add_scalar(self, name, value, step):
                self.scalars.append((step, float(value)))
        @cstorch.trace
        def step(x):
            with cstorch.amp.autocast():
                loss = model(x.to(cstorch.amp.get_half_dtype())).square().mean()
            cstorch.amp.optimizer_step(loss, optimizer, scaler, max_gradient_value=1.0)
            schedule.step()
            cstorch.summarize_scalar("loss", loss)
        loader = cstorch.utils.data.DataLoader(lambda: (torch.ones(2, 4) for _ in itertools.count()))
        for x in cstorch.utils.data.DataExecutor(loader, 8, None, None, cstorch.utils.CSConfig(num_csx=2, max_wgt_servers=3), Writer()):
            step(x)
        assert [step for step, _ in Writer.scalars] == list(range(1, 9)) and abs(schedule.get_last_lr()[0] - 0.02) < 1e-6
        assert Writer.scalars[-1][1] < Writer.scalars[0][1]
    """)
    )
    torch.manual_seed(0)
    compat.main(["old.py"])
    assert "cs2 x 2 (weight streaming, bfloat16)" in capsys.readouterr().out


def test_a_probe_of_ops_compiles_without_a_model_or_a_closure_running():
    Path("probe.py").write_text(
        textwrap.dedent("""
        import torch, cerebras.pytorch as cstorch
        backend = cstorch.backend("csx", compile_only=True, compile_dir="cache", artifact_dir="out")
        cstorch.backends.csx.precision.optimization_level = 2
        model = cstorch.compile(torch.nn.Softmax(-1))
        step, fail = cstorch.trace(lambda x: model(x)), cstorch.step_closure(lambda out: 1 / 0)
        loader = cstorch.utils.data.DataLoader(lambda: torch.utils.data.DataLoader(cstorch.utils.data.SyntheticDataset(torch.ones(3)), 2))
        assert len([fail(step(x)) for x in cstorch.utils.data.DataExecutor(loader, 5, activation_steps=1)]) == 1
        assert not backend.is_e2e_execution
    """)
    )
    compat.main(["probe.py"])
    assert json.loads(Path("out/compile/report.json").read_text())["estimate"]["samples_per_sec"] > 0


# Findings.

FAULTY = """
    optimizer = cstorch.optim.SGD(net.parameters(), lr=0.1)
    @cstorch.trace
    def step(x, y, number):
        loss = F.cross_entropy(model(x), y) * min(1, warmup / 3)  # warm-up
        if loss > 10:  # branch
            loss = loss * 0
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss
    @cstorch.trace
    def evaluate(x):
        return model(x)[x[:, 0] > 0].sum()  # mask
    for warmup, (x, y) in enumerate(DataExecutor(DataLoader(batches), 6), 1):
        loss = step(x, y, 0.5)
        print(loss.item())  # read
        log(loss)
    for x, y in DataExecutor(DataLoader(batches), 6):
        log(evaluate(x))
    print(results[-1])
"""


def test_a_check_finds_every_fault_at_its_line_in_one_run(capsys):
    with pytest.raises(RunError, match=r"(?s)step does not compile: 2 errors.*evaluate does not compile"):
        run(FAULTY, "--validate_only")
    assert sorted(findings()) == [("frozen-value", "warm-up"), ("host-read", "branch"), ("host-read", "read")]
    assert findings("cerebras_logs/evaluate") == [("dynamic-shape", "mask")]
    assert re.search(r"The check ends at .*loop.py:\d+, with IndexError", capsys.readouterr().out)


TRAINS = """
    optimizer = cstorch.optim.SGD(net.parameters(), lr=0.1)
    scaler = cstorch.amp.GradScaler("dynamic")
    state = {{"scale": 1.0}}
    net.temperature = 1.0
    class Box:
        weight = None
        def get(this):
            return this.weight
    box, other = Box(), cstorch.optim.SGD(net[1].parameters(), lr=0.0)
    box.weight = 1.0
    @cstorch.trace
    def step(x, y, factor=1.0):
        loss = F.cross_entropy(model(x) / net.temperature, y) * factor * state["scale"] * box.get()
        {update}
        return loss
    for number, (x, y) in enumerate(DataExecutor(DataLoader(batches), 6)):
        {call}
"""
UPDATE, CALL = "loss.backward(); optimizer.step(); optimizer.zero_grad()", "log(step(x, y))"


@pytest.mark.parametrize(
    "call, message",
    [
        ("log(step(x, y, 1.0 + number))", "The argument factor changes"),
        (f"state['scale'] = 1.0 + number; {CALL}", r"state\['scale'\] changes"),
        (f"net.temperature = 1.0 + number; {CALL}", "temperature changes"),
        (f"box.weight = 1.0 + number; {CALL}", "this.weight changes"),
        (f"{CALL}; net.eval()", "mode or a weight's requires_grad has changed"),
        (f"{CALL}; optimizer.param_groups[0]['lr'] /= 2", "The optimizer's lr is set from Python"),
    ],
)
def test_a_python_value_that_changes_is_frozen_as_on_the_device_and_said(call, message, capsys):
    assert run(TRAINS.format(update=UPDATE, call=call)) == run(TRAINS.format(update=UPDATE, call=CALL), "-o", "steady")
    assert re.search(message, capsys.readouterr().out) and {code for code, _ in findings()} == {"frozen-value"}


@pytest.mark.parametrize(
    "update, call, message",
    [
        ("loss.backward(); torch.optim.SGD(net.parameters(), 0.1).step()", CALL, "Use cstorch.optim.SGD"),
        ("scaler.scale(loss).backward(); optimizer.step()", CALL, "steps on gradients that are still scaled"),
        (
            "scaler.scale(loss).backward(); nn.utils.clip_grad_norm_(net.parameters(), 1); scaler.step(optimizer)",
            CALL,
            "unscale_",
        ),
        (f"{UPDATE}; model(x).sum().backward()", CALL, "follows a use of the gradients"),
        (
            "loss.backward(); optimizer.step(); net[0].bias.data.clamp_(0, 1); other.step()",
            CALL,
            "between two optimizers",
        ),
        ("(net[0].bias.grad,) = torch.autograd.grad(loss, net[0].bias); optimizer.step()", CALL, "no call of backward"),
        (
            "scaler.scale(loss).backward(); model(x).sum().backward(); scaler.step(optimizer)",
            CALL,
            "was not multiplied",
        ),
        (UPDATE, f"{CALL}; optimizer.step()", "belongs inside the function"),
        ("loss.backward(); number % 2 and optimizer.step()", CALL, "no optimizer steps"),
        (f"{UPDATE}; log(net[0].bias)", CALL, "A weight is passed to a step closure"),
        (UPDATE, "log(step(x[: 8 - number], y[: 8 - number]))", "this batch has 7 rows"),
        (f"loss = loss + extra.sum(); {UPDATE}", f"extra = x * 2; {CALL}", "extra is given other tensors"),
        (UPDATE, "print(step(x, y))", "stays on the device"),
    ],
)
def test_what_the_device_cannot_run_is_refused(update, call, message):
    with pytest.raises(RunError, match=message):
        run(TRAINS.format(update=update, call=call))


@pytest.mark.parametrize(
    "update, call, code",
    [
        ("loss.backward(); optimizer.step()", CALL, "step-order"),
        (UPDATE, f"{CALL}; optimizer.param_groups[0]['lr'] /= 2", "frozen-value"),
    ],
)
def test_a_check_warns_of_what_a_cpu_would_train_differently(update, call, code):
    run(TRAINS.format(update=update, call=call), "--validate_only")
    assert [code for code, _ in findings()] == [code]


def test_a_step_without_ops_compiles():
    run("for x, y in DataExecutor(DataLoader(batches), 2): cstorch.trace(lambda: None)()")
    assert json.loads(Path("cerebras_logs/compile/report.json").read_text())["ok"]


def test_a_tensor_that_the_loop_makes_is_reported():
    run(TRAINS.format(update=UPDATE, call="log(step(x, y, torch.tensor(1.0 + number)))"))
    assert [code for code, _ in findings()] == ["frozen-value"]


AFTER_EPOCHS = """
    @cstorch.trace
    def step(x, y):
        return model(x).sum()
    @cstorch.trace
    def test(x, y):
        return model(x).sum().item()
    {between}:
        loop(step)
    loop(test)
"""


@pytest.mark.parametrize(
    "between, message", [("for epoch in range(50)", "test does not compile"), ("while True", "did not reach test")]
)
def test_a_check_passes_only_if_it_has_reached_every_step(between, message):
    with pytest.raises(RunError, match=message):
        run(AFTER_EPOCHS.format(between=between), "--validate_only")


def test_without_a_backend_the_optimizers_are_the_first_releases():
    weights = [torch.nn.Parameter(torch.ones(2, 2))]
    for name in ("Adam", "AdamW", "Adagrad", "Adamax", "RAdam", "Rprop", "Adafactor"):
        ours, torchs = (getattr(package, name)(weights).defaults for package in (cstorch.optim, torch.optim))
        assert ours.items() >= torchs.items()
    schedule = cstorch.optim.lr_scheduler.LinearLR(cstorch.optim.SGD(weights, 0.1), 0.1, 0.0, 5)
    assert [type(rate) for rate in schedule.get_last_lr()] == [float]
    assert isinstance(schedule, cstorch.optim.lr_scheduler.LRScheduler)


def test_a_double_dash_reaches_the_script():
    Path("echo.py").write_text("import sys; assert sys.argv[1:] == ['--', 'x']; open('ran', 'w').close()")
    compat.main(["echo.py", "--", "x"])
    assert Path("ran").exists()


def test_a_users_own_fault_keeps_its_traceback():
    with pytest.raises(NameError, match="misspelt"):
        run(TRAINS.format(update="misspelt()", call=CALL), "--validate_only")


# Flags, plans and the template.


def test_flags_check_and_shorten_an_unedited_script(capsys):
    body = STYLES["epochs with evaluation, a frozen layer and a metric"]
    run(body + "\n        cstorch.save({}, 'never.mdl')", "--compile_only", "--system", "cs3", "-o", "out")
    assert not Path("never.mdl").exists()
    report = json.loads(Path("out/compile/report.json").read_text())
    assert report["system"]["name"] == "cs3" and report["estimate"]["steps"] == 3 and Path("out/evaluate").is_dir()
    assert len(run(body, "--max_steps", "1")) == len(run(body)) - 6

    with pytest.raises(SystemExit, match="0"):
        main(["plan", script(body), "--samples", "1M", "--batch_size", "8,800", "--sparsity", "0,0.5", "-o", "plan"])
    rows = json.loads(Path("plan/plan.json").read_text())
    assert [row["steps"] for row in rows] == [125_000] * 2 + [1250] * 2 and rows[2]["best"]
    assert "ClusterConfig(num_csx=1)" in capsys.readouterr().out


def test_the_flags_also_steer_a_script_that_calls_run_and_are_never_ignored():
    main(["new", "mine"])
    compat.main(["--validate_only", "mine/run.py"])
    assert json.loads(Path("model_dir/compile/report.json").read_text())["stage"] == "validate"
    Path("plain.py").write_text("")
    with pytest.raises(InputError, match="--max_steps had no effect"):
        compat.main(["--max_steps", "3", "plain.py"])


def test_the_template_learns_and_resumes_exactly():
    main(["new", "mine", "--from", "blank", "--loop"])
    whole = python("-m", "modelzoo.compat", "mine/train.py")
    assert float(whole.split("accuracy ")[1].split()[0]) > 0.95 and "warning" not in whole.lower()
    compat.main(["mine/train.py", "--resume", "model_dir/checkpoint_128.mdl", "--model_dir", "other"])
    torch.testing.assert_close(
        *(cstorch.load(f"{one}/checkpoint_256.mdl")["model"] for one in ("model_dir", "other")), rtol=0, atol=0
    )


# The rest of the package.


def test_a_name_that_is_not_here_is_named():
    for module, name in (
        (cstorch, "experimental"),
        (cstorch.optim, "weight_decay_scheduler"),
        (cstorch.amp, "isfinite"),
    ):
        with pytest.raises(AttributeError, match=rf"cerebras\.pytorch\.(\w+\.)?{name} is not available"):
            getattr(module, name)
    with pytest.raises(AttributeError, match="micro_batch"):
        cstorch.backends.csx.performance.micro_batch = 3


def test_save_and_load_take_any_nesting_and_never_overwrite():
    state = {"model": {"w": torch.ones(2)}, "groups": [{0: (1.5, None, "text")}], "step": 3}
    cstorch.save(state, Path("state.mdl"))
    assert repr(cstorch.load("state.mdl")) == repr(state)
    with pytest.raises(FileExistsError):
        cstorch.save(state, "state.mdl")
    torch.save(state, "pickled.pt")
    vendor_file.write(Path("vendor.mdl"), state)
    assert repr(cstorch.load("pickled.pt")) == repr(cstorch.load("vendor.mdl", "cpu")) == repr(state)


@needs_shared
def test_the_vendors_adam_and_schedule_resume_here():
    cstorch.backend("CPU")
    stored = cstorch.load(SHARED / "compat/checkpoints/gpt2/c/checkpoint_8.mdl")["optimizer"]
    weights = [torch.nn.Parameter(torch.zeros_like(state["exp_avg"])) for state in stored["state"].values()]
    optimizer = cstorch.optim.AdamW([{"params": weights[:16]}, {"params": weights[16:]}])
    assert optimizer.defaults["weight_decay"] == 0 and optimizer.defaults["eps"] == 1e-6
    optimizer.load_state_dict(stored)
    weights[0].grad = torch.ones_like(weights[0])
    optimizer.step()
    assert optimizer.state[weights[0]]["step"] == 9 and optimizer.param_groups[0]["weight_decay"] == 0.01

    rates = cstorch.optim.lr_scheduler
    stages = [rates.LinearLR(optimizer, 0.005, 0.05, 3), rates.CosineDecayLR(optimizer, 0.05, 0.005, 10)]
    schedule = rates.SequentialLR(optimizer, stages, [3])
    schedule.load_state_dict(cstorch.load(SHARED / "compat/checkpoints/gpt2/a/checkpoint_8.mdl")["schedulers"][0])
    assert optimizer.param_groups[0]["lr"].item() == pytest.approx(0.0275)


def test_a_restartable_loader_and_the_sampler_go_on_where_they_were():
    class Counting:
        place = 0

        def __iter__(self):
            while True:
                self.place += 1
                yield torch.tensor([self.place])

        def state_dict(self):
            return self.place

        def load_state_dict(self, state, strict=True):
            self.place = state

        def aggregate_state_dict(self, states):
            return {"workers": states}

        def deaggregate_state_dict(self, state, strict=True):
            return state["workers"][0]

    cstorch.backend("CPU")
    first, second = (cstorch.utils.data.DataLoader(Counting) for _ in range(2))
    assert len(list(cstorch.utils.data.DataExecutor(first, 3))) == 3
    second.load_state_dict(first.state_dict())
    assert next(iter(second)) == 4
    whole, rest = (
        list(cstorch.utils.data.DistributedSampler(range(9), seed=1, batch_size=2, start_index=at)) for at in (0, 4)
    )
    assert whole[2:] == rest and len(whole) == 4


def test_ranking_metrics_are_those_of_keras():
    keras = pytest.importorskip("keras")
    generator = torch.Generator().manual_seed(0)
    scores, weights = torch.rand(2, 200, generator=generator)
    labels = (scores + torch.randn(200, generator=generator) > 0.7).long()
    for curve in ("ROC", "PR"):
        for method in ("interpolation", "minoring", "majoring"):
            ours, theirs = (kind(20, curve, summation_method=method) for kind in (metrics.AUCMetric, keras.metrics.AUC))
            ours(labels, scores, weights)
            assert float(ours) == pytest.approx(
                float(theirs(labels.numpy(), scores.numpy(), weights.numpy())), rel=1e-4
            )

    scores, labels = torch.rand(50, 5, generator=generator), torch.arange(50) % 5
    for kind, theirs in (
        (metrics.PrecisionAtKMetric, keras.metrics.Precision),
        (metrics.RecallAtKMetric, keras.metrics.Recall),
    ):
        (ours := kind(2))(labels[:, None], scores)
        assert float(ours) == pytest.approx(float(theirs(top_k=2)(torch.eye(5)[labels].numpy(), scores.numpy())))
    (ours := metrics.MeanPerClassAccuracyMetric(3))(torch.tensor([0, 0, 1]), torch.tensor([0, 1, 1]))
    assert float(ours) == pytest.approx((0.5 + 1 + 0) / 3)
