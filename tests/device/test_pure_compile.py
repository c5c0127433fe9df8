"""Capturing and compiling as a library: what comes back, and what is left alone."""

import json
import os
import signal
from contextlib import closing, nullcontext
from dataclasses import FrozenInstanceError, replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

from modelzoo.device import DeviceOptions, PlanCache, open_device, publish_report, write_report
from modelzoo.device.distributed import Replicated
from modelzoo.device.emulator.compiler.compiling import compile
from modelzoo.device.emulator.compiler.systems import SYSTEMS
from modelzoo.device.emulator.compiler.target import Target
from modelzoo.device.emulator.remote import wire
from modelzoo.device.emulator.tracing.capture import capture
from modelzoo.device.kernels import fast_products, products
from modelzoo.errors import RunError

CS2 = Target(SYSTEMS["cs2"])


def program(step=lambda model, x: model(x).sum(), rows=4):
    return capture(nn.Linear(8, 8), step, (torch.ones(rows, 8),), True)


def test_compiling_returns_a_report_and_does_nothing_else(capsys, caplog):
    failed = compile([program(lambda model, x: model(x).cummax(0).values.sum())], CS2)
    report = compile([program()], replace(CS2, strategy="pipeline"), title="Linear")
    assert not failed.ok and failed.errors[0].code == "unsupported-op" and failed.to_dict()["estimate"] is None
    assert report.ok and report.parameters == 72 and report.plans[0].estimate["samples_per_sec"] > 0
    assert os.listdir() == [] and capsys.readouterr() == ("", "") and not caplog.records
    with pytest.raises(FrozenInstanceError):
        report.parameters = 0

    write_report(report, Path("good"))
    assert json.loads(Path("good/report.json").read_text()) == report.to_dict()
    with pytest.raises(RunError, match="does not compile: 1 error"):
        publish_report(failed, Path("bad"))
    assert json.loads(Path("bad/compile/report.json").read_text())["ok"] is False


def test_the_cache_gives_the_same_report():
    first, second = (compile([program()], CS2, cache=PlanCache("cache")).to_dict() for _ in range(2))
    assert not first["cached"] and second == first | {"cached": True}


@pytest.mark.parametrize("rows", [3, 8])
def test_a_weight_as_long_as_the_batch_has_no_batch_axis(rows):
    captured = program(lambda model, x: (x @ model.weight.tanh()).sum() + model.bias.sum(), rows)
    graph = captured.graph
    batched = {
        node.name: graph.values[node.results[0]].storage in captured.batch.storages
        for node in graph.nodes
        if not node.backward
    }
    assert captured.batch.size == rows and batched["mm"] and not batched["tanh"]


def test_loading_grpc_leaves_the_environment():
    before = dict(os.environ)
    with wire.loading_grpc():
        assert "GRPC_VERBOSITY" in os.environ
    assert os.environ == before


def test_closing_a_gpu_restores_tf32():
    def flags():
        return torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32

    before = flags()
    cuda = {"is_available": lambda: True, "current_device": lambda: 0, "device_count": lambda: 1}
    for allowed in (True, False):
        with mock.patch.multiple(torch.cuda, device=nullcontext, **cuda):
            with closing(open_device("GPU", DeviceOptions(allow_tf32=allowed))):
                assert flags() == (allowed, allowed)
            assert flags() == before


def test_closing_a_rank_restores_sigterm():
    before = signal.getsignal(signal.SIGTERM)
    with mock.patch("modelzoo.device.distributed.Group"), closing(Replicated(open_device("CPU"))) as device:
        assert "lost another rank" in str(device.explain(RuntimeError("Connection reset by peer")))
        assert signal.getsignal(signal.SIGTERM) is signal.SIG_IGN
    assert signal.getsignal(signal.SIGTERM) is before


@pytest.mark.parametrize("owner, name", [(torch.cpu, "get_capabilities"), (torch.library, "get_kernel")])
def test_an_older_torch_keeps_its_own_matmul(owner, name, monkeypatch):
    monkeypatch.delattr(owner, name, raising=False)
    with fast_products():
        assert not products.suits_this_cpu()
