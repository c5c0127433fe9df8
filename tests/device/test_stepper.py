"""A `Stepper` does what a plain torch loop does, on every device, or refuses."""

import logging
import os
import subprocess
import sys
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partialmethod
from unittest import mock

import pytest
import stepper_cases
import torch
from stepper_cases import BATCHES, CHANGES, Average, Net, edit_gradients, loss_of, plain_loop, sgd, stepper_loop
from torch import nn

from modelzoo.device import (
    ClipByValue,
    DeviceOptions,
    EmulatorOptions,
    LossScaling,
    Stepper,
    Workload,
    on_host,
    open_device,
    transforms,
)
from modelzoo.device.emulator.compiler.systems import SYSTEMS
from modelzoo.device.emulator.remote.server import Server, torch_optimizers
from modelzoo.errors import RunError

EMULATED = ["CSX", "disk", "cs_ip"]
WAYS = ["CPU", *EMULATED]
REFUSALS = {
    "post-accumulate hook": (EMULATED, "b.weight has a post-accumulate hook"),
    "recording hook": (EMULATED, "records something in Python.*on_host"),
    "outside weight": (EMULATED, "no parameter of the model"),
    "own optimizer": (["cs_ip"], "Normalised is not one of"),
    "step hook": (["cs_ip"], "has step hooks"),
}


@pytest.fixture(scope="module")
def address():
    server = Server(SYSTEMS["cs2"], torch_optimizers(), torch.device("cpu"))
    yield f"localhost:{server.start('localhost', 0)}"
    server.stop()


@pytest.fixture
def device_for(address):
    def device_for(way, mixed_dtype=None):
        emulator = EmulatorOptions(**{"disk": {"weight_store": "store"}, "cs_ip": {"cs_ip": address}}.get(way, {}))
        device = open_device("CPU" if way == "CPU" else "CSX", DeviceOptions(mixed_dtype, emulator=emulator))
        return stack.enter_context(closing(device))

    with ExitStack() as stack:
        yield device_for


def started(device, make_optimizer=sgd, **options):
    stepper = Stepper(device, make_optimizer(device.build(Net)), **options)
    stepper.start()
    return stepper


def take_step(stepper, edit=None):
    stepper.accumulate(loss_of, (BATCHES[0, 0],))
    return stepper.update(edit)


@pytest.mark.filterwarnings("error:.*lr_scheduler")
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_on_the_host_acts_as_in_torch_or_is_refused(name, way, device_for):
    refusing, message = REFUSALS.get(name, ([], ""))
    if way in refusing:
        with pytest.raises(RunError, match=message):
            stepper_loop(device_for(way), CHANGES[name])
        return
    expected = plain_loop(CHANGES[name])
    torch.testing.assert_close(stepper_loop(device_for(way), CHANGES[name]), expected)
    assert name in ("nothing", "recording hook") or not expected[0].equal(plain_loop(CHANGES["nothing"])[0])


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", ["weight", "unfreeze", "torch optimizer"])
def test_a_change_before_the_start(name, way, device_for):
    torch.testing.assert_close(stepper_loop(device_for(way), CHANGES[name], at=0), plain_loop(CHANGES[name], at=0))


@pytest.mark.parametrize("way", WAYS)
def test_edited_gradients_are_clipped_and_transformed(way, device_for):
    chain = [ClipByValue(0.02), Average(0.5)]
    result = stepper_loop(device_for(way), CHANGES["weight"], edit=edit_gradients, transforms=chain)
    expected = plain_loop(CHANGES["weight"], edit=edit_gradients, limit=0.02, transform=Average(0.5))
    torch.testing.assert_close(result, expected)


@pytest.mark.parametrize("way", WAYS)
def test_a_transforms_state_resumes_on_another_device(way, device_for):
    def plain_sgd(model):
        return torch.optim.SGD(model.parameters(), 0.1)

    first = started(device_for("CPU"), plain_sgd, transforms=[Average(0.5)])
    take_step(first)
    saved = first.transforms.state_dict()
    second = started(device_for(way), plain_sgd, transforms=[Average(0.5)])
    with second.host_access():
        second.device.model.load_state_dict(first.device.model.state_dict())
        copied = {name: {"mean": one["mean"].clone(), "steps": one["steps"]} for name, one in saved["average"].items()}
        second.transforms.load_state_dict({"average": copied})
        second.transforms.steps = first.transforms.steps
    for stepper in (first, second):
        take_step(stepper)
        stepper.device.sync()
    torch.testing.assert_close(second.transforms.state_dict(), first.transforms.state_dict())
    assert second.transforms.state_dict()["average"]["a.weight"]["steps"] == 2
    assert way != "disk" or second.device.store.holds(second.transforms.state["a.weight"]["average"]["mean"])


def test_a_server_refuses_a_transform_that_it_lacks(device_for, monkeypatch):
    monkeypatch.setattr(Average, "own_code", lambda self: None)
    monkeypatch.delitem(transforms.TRANSFORMS, "average")
    with pytest.raises(RunError, match="'average' is not registered"):
        started(device_for("cs_ip"), transforms=[Average(0.5)])


@pytest.mark.parametrize("way", EMULATED)
def test_gradients_are_edited_unscaled_and_not_after_an_overflow(way, device_for):
    reference = Net()
    reference(BATCHES[0, 0]).backward()
    stepper = started(
        device_for(way, "float16"), loss_scaling=LossScaling("dynamic", initial=2.0**22), measures_norm=True
    )
    seen, scales = [], []
    while not seen:
        update = take_step(stepper, lambda: seen.append(stepper.device.model.b.weight.grad.clone()))
        scales.append(float(update.loss_scale))
        assert bool(update.gradient_norm.isfinite()) == bool(seen)
    assert len(scales) > 1 and scales == [2.0 ** (22 - halvings) for halvings in range(len(scales))]
    torch.testing.assert_close(seen[0], reference.b.weight.grad, rtol=0.05, atol=0.005)


@pytest.mark.parametrize("way", ["CSX", "cs_ip"])
def test_an_annealed_attribute_is_announced_once(way, device_for, caplog):
    class Annealed(nn.Linear):
        beta = 0.0

        def forward(self, x):
            return self.weight.sum() * self.beta

    device = device_for(way)
    model = device.build(lambda: Annealed(1, 1, bias=False))
    stepper, first = Stepper(device, torch.optim.SGD(model.parameters(), 1.0)), model.weight.item()
    stepper.start()
    with mock.patch("modelzoo.device.csx.log", logging.getLogger("annealing")):
        for number in range(200):
            with stepper.host_access():
                model.beta = number / 100
            take_step(stepper)
    device.sync()
    assert model.weight.item() == pytest.approx(first - 199, rel=1e-5)
    assert caplog.text.count("Real hardware would compile again") == 1


def test_nothing_is_captured_or_sent_again_without_need(device_for):
    stepper = started(device_for("cs_ip"))
    device, model, seen = stepper.device, stepper.device.model, []
    with stepper.host_access():
        model.a.register_forward_hook(lambda module, args, output: on_host(seen.append, output))
    take_step(stepper)
    with mock.patch.object(device.engine.connection, "ask", wraps=device.engine.connection.ask) as ask:
        for _ in range(2):
            with stepper.host_access():
                model.b.bias.data.add_(1)
        take_step(stepper)
    asked = [(call.args[0], call.kwargs.get("name")) for call in ask.call_args_list]
    assert asked.count(("get", "a.weight")) == 1 and len(seen) == 2
    assert [one for one in asked if one[0] != "get"] == [("put", "b.bias"), ("run", None), ("update", None)]


@pytest.mark.parametrize("way", WAYS)
def test_steps_may_run_inside_host_access(way, device_for):
    losses = []
    for device in (device_for("CPU"), device_for(way)):
        stepper = started(device)
        with stepper.host_access():
            for _ in range(2):
                take_step(stepper)
                device.model.beta += 1
                device.model.a.weight.data.mul_(0.5)
        losses.append(device.infer(loss_of, (BATCHES[1, 0],)))
    torch.testing.assert_close(*losses)


def test_a_change_that_does_not_compile_says_where(device_for):
    stepper = started(device_for("CSX"))
    take_step(stepper)
    with stepper.host_access():
        stepper.device.model.activation = lambda x: x.cummax(0).values
    with pytest.raises(RunError, match=r"(?s)does not compile.*cummax has no kernel.*test_stepper.py"):
        take_step(stepper)


def test_a_model_that_outgrows_the_system_is_refused():
    small = replace(SYSTEMS["cs2"], weight_store_bytes=100_000)
    with closing(open_device("CSX", DeviceOptions(emulator=EmulatorOptions(small)))) as device:
        stepper = started(device)
        assert device.compile([Workload(loss_of, lambda: (BATCHES[0, 0],), True)]).report.ok
        with stepper.host_access():
            device.model.b = nn.Linear(32, 1000)
        with pytest.raises(RunError, match="does-not-fit"):
            take_step(stepper)


def test_an_attribute_that_the_step_ignores_is_not_announced(device_for):
    stepper = started(device_for("CSX"))
    with mock.patch("modelzoo.device.csx.log") as log:
        for number in range(2):
            with stepper.host_access():
                stepper.device.model.epoch = number
            take_step(stepper)
    assert not log.warning.called


def test_a_hook_added_after_torch_compile_is_called(monkeypatch):
    monkeypatch.setattr(nn.Module, "compile", partialmethod(nn.Module.compile, backend="eager"))
    result = stepper_loop(open_device("CPU", DeviceOptions(torch_compile=True)), CHANGES["module hook"])
    torch.testing.assert_close(result, plain_loop(CHANGES["module hook"]))


def test_compiling_keeps_a_modules_mode_and_writes_nothing(device_for):
    device = device_for("CSX")
    model = device.build(Net)
    model.norm.eval()
    compiled = device.compile([Workload(loss_of, lambda: (BATCHES[0, 0],), training) for training in (True, False)])
    assert compiled.limits == [None, None] and compiled.report.ok and os.listdir() == []
    with mock.patch("modelzoo.device.csx.capture") as capture:
        device.train(loss_of, (BATCHES[0, 0],))
    assert not capture.called and model.training and model.norm.num_batches_tracked == 0


def test_misuse_is_refused(device_for):
    device = device_for("cs_ip")
    model = device.build(Net)
    with pytest.raises(RunError, match="LBFGS needs a closure"):
        Stepper(device, torch.optim.LBFGS(model.parameters()))
    stepper = Stepper(device, sgd(model))
    with pytest.raises(RunError, match="Call start"):
        take_step(stepper)
    stepper.start()
    take_step(stepper)
    with pytest.raises(RunError, match="newer weights than the host"):
        stepper.start()


@pytest.mark.parametrize("kind", [kind for kind in torch_optimizers() if kind is not torch.optim.SparseAdam])
def test_torchs_optimizers_run_on_a_server(kind, device_for):
    weights = []
    for way in ("CSX", "disk", "cs_ip"):
        stepper = started(device_for(way), lambda model: kind([model.a.weight, model.b.weight], lr=0.01))
        for _ in range(2):
            take_step(stepper)
        with stepper.host_access():
            weights.append(stepper.device.model.a.weight.detach().clone())
    assert weights[0].equal(weights[1]) and weights[0].equal(weights[2])


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_changes_on_two_ranks(strategy):
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [*launch, "--nproc_per_node", "2", stepper_cases.__file__, strategy]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
