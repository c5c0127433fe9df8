import json
import shutil
import signal
import socket
import struct
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path

import pytest
import torch
from helpers import FIVE, Line, agree, fit, points, serving, tiny, train
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from modelzoo.common.run_utils import Callback
from modelzoo.device import DeviceOptions, EmulatorOptions, open_device
from modelzoo.device.emulator.remote import wire
from modelzoo.device.emulator.remote.connection import Connection
from modelzoo.device.emulator.remote.session import ClientSession
from modelzoo.device.emulator.tracing.capture import capture
from modelzoo.device.kernels import fast_products
from modelzoo.device.store import Store
from modelzoo.errors import InputError, RunError


@pytest.fixture(scope="module")
def address():
    with serving() as (_, address):
        yield address


@pytest.mark.parametrize("name", [*FIVE, "mistral", "gptj"])
def test_every_way_to_run_agrees_and_resumes_on_the_others(name, address):
    params, cpu = tiny(name, exact=True), train(name, tiny(name, exact=True))
    ways = [{"execution_strategy": "pipeline"}, {"weight_store": "store"}, {"cs_ip": address}]
    for way in ways:
        result = train(name, params, device="CSX", **way)
        agree(result.losses + list(result.metrics.values()), cpu.losses + list(cpu.metrics.values()))
    for leg, way in enumerate([{"device": "CPU"}, *ways, {"device": "CPU"}], 1):
        relay = train(name, params, 4 * leg, **{"device": "CSX", "model_dir": "relay", "mode": "train"} | way)
    agree(relay.losses, cpu.losses)


@pytest.mark.parametrize("optimizer", ["AdamW", "Adagrad", "Adafactor", "Lamb"])
@fast_products()  # the server is a command, so it has them
def test_the_disk_store_and_the_server_keep_dropout_rounding_and_optimizer_state(optimizer, address):
    params = tiny("gpt2", "model.dropout_rate=0.1", "model.fp16_type=cbfloat16", "runconfig.mode=train")
    params["optimizer"] = {"optimizer_type": optimizer, "learning_rate": 0.01, "max_gradient_norm": 0.5}
    expected = train("gpt2", params, 4, "CSX").losses
    for way in ({"weight_store": "store"}, {"cs_ip": address}):
        train("gpt2", params, 2, "CSX", model_dir=next(iter(way)), **way)
        assert train("gpt2", params, 4, "CSX", model_dir=next(iter(way)), **way).losses == expected


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_nothing_of_the_disk_store_stays_in_memory():
    class Resident(Callback):
        def on_step_end(self, trainer, loss):
            maps = Path("/proc/self/smaps").read_text().split(str(Path("store").resolve()) + "/")[1:]
            sizes.append([int(text.split("Rss:")[1].split()[0]) for text in maps])
            assert trainer.device.store.holds(trainer.optimizer.state[trainer.model.lm_head.weight]["exp_avg"])

    sizes = []
    train("gpt2", steps=3, device="CSX", weight_store="store", callbacks=[Resident()], checkpoint_steps=1)
    assert (
        len(sizes) == 3 and max(map(sum, sizes)) < 680
    )  # kB, of 2,716: the kernel maps a few pages beside each that is read


def test_checkpointing_with_dropout_and_rebound_state(address):
    class Stateful(Line):
        def __init__(self, params):
            super().__init__(params)
            self.block = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5), nn.BatchNorm1d(4))
            self.register_buffer("average", torch.zeros(4))

        def forward(self, batch):
            self.average = 0.9 * self.average + 0.1 * batch[0].mean(0)
            return super().forward((checkpoint(self.block, batch[0] - self.average, use_reentrant=False), batch[1]))

    cpu = fit(Stateful)
    for flags in ({}, {"cs_ip": address}):
        emulated = fit(Stateful, target_device="CSX", **flags)
        agree(emulated.losses, cpu.losses)
        torch.testing.assert_close(emulated.model.state_dict(), cpu.model.state_dict())


@pytest.mark.parametrize(
    "second, message",
    [
        ({"x": torch.ones(4, 3)}, r"batch\['x'\] has shape \[4, 3\], and was compiled as \[4, 2\]"),
        ({"x": torch.ones(4, 2).half()}, r"batch\['x'\] is float16, and was compiled as float32"),
        ({"x": torch.ones(3, 2)}, "3 rows.*drop_last"),
        ({"x": torch.ones(4, 2), "y": 1}, r"batch\['y'\] was not in"),
    ],
)
def test_a_batch_of_another_form_is_refused_by_name(second, message):
    class Summing(Line):
        def forward(self, batch):
            return self.layer.weight.sum() * batch["x"].sum()

    with pytest.raises(RunError, match=message):
        fit(Summing, lambda params: [{"x": torch.ones(4, 2)}, second], target_device="CSX")


def test_a_second_job_waits_and_a_vanished_client_frees_the_device(address, capsys):
    script = f"from modelzoo.device.emulator.remote.connection import *; c = Connection('{address}'); "
    script += "c.ask('open', mixed_dtype=None, level=1, pipelined=False); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as first:
        first.stdout.readline()
        with closing(Connection(address)) as second:
            assert second.ask("open", mixed_dtype=None, level=1, pipelined=False) == {"waiting": True}
            first.kill()
            assert second.next_answer() == {}
            threading.Timer(3, second.close).start()
            agree(fit(target_device="CSX", cs_ip=address).losses, fit().losses)
    assert "busy with another job; this one waits" in capsys.readouterr().out


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_server_is_a_clear_error_and_the_run_resumes(how, address, monkeypatch):
    monkeypatch.setattr(wire, "GRACE_SECONDS", 3)

    class Killer(Callback):
        def on_step_end(self, trainer, loss):
            if trainer.step == 5:
                process.send_signal(how)

    flags = {"target_device": "CSX", "model_dir": "out", "checkpoint_steps": 2}
    with serving() as (process, doomed), pytest.raises(RunError, match=r"was lost.*carries on"):
        fit(Line, points, "model.dropout=0.3", cs_ip=doomed, callbacks=[Killer()], **flags)
    assert (
        fit(Line, points, "model.dropout=0.3", cs_ip=address, **flags).losses
        == fit(Line, points, "model.dropout=0.3").losses
    )


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.NAdam])
def test_a_server_puts_optimizer_state_where_torch_does(kind):
    """The meta device stands in for a GPU."""

    def state_on(device):
        weight = nn.Parameter(torch.ones(3, device=device))
        weight.grad = torch.ones_like(weight)
        (optimizer := kind([weight])).step()
        return optimizer.state[weight]

    session = ClientSession([kind], Store(), torch.device("meta"), None, 1, False)
    session.put("weight", torch.ones(3))
    session.optimize(wire.class_name(kind), {}, [{"params": ["weight"]}], ["weight"], [])
    session.put("weight", torch.ones(3), state_on("cpu"))
    (placed,) = session.updater.optimizer.state.values()
    assert {key: value.device for key, value in placed.items()} == {
        key: value.device for key, value in state_on("meta").items()
    }


def test_an_address_that_is_not_our_server():
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        threading.Thread(target=lambda: other.accept()[0].sendall(b"HTTP/1.1 400 No\r\n\r\n"), daemon=True).start()
        with pytest.raises(RunError, match="is not a modelzoo server"):
            Connection(f"127.0.0.1:{port}")
    with pytest.raises(RunError, match="No modelzoo server answers"):
        Connection(f"127.0.0.1:{port}")
    with pytest.raises(InputError, match="expected HOST or HOST:PORT"):
        Connection("http://localhost:9000")


def test_bad_messages_are_refused_and_the_server_goes_on(address):
    graph = capture(nn.Linear(2, 2), lambda model, x: model(x).sum(), (torch.ones(1, 2),), True).graph.to_json()
    lying = json.loads(graph)
    lying["nodes"].append(
        ["aten.zeros.default", [[10**6, 10**6]], {"device": {"device": None}}, [0], False, ["", "", 0]]
    )
    head = struct.Struct("<4sIQQ").pack
    cases = {
        "not of modelzoo's protocol": [b"hello"],
        "protocol version 7": [head(wire.MAGIC, 7, 2, 0) + b"{}"],
        "too large": [head(wire.MAGIC, wire.VERSION, 2, 1 << 50)],
        "malformed": [head(wire.MAGIC, wire.VERSION, 2, 3) + b"{}abc"],
        "no request '__init__'": wire.frames({"request": "__init__"}),
        "aten.from_file.default, which is not in the op table": wire.frames(
            {"request": "load", "graph": graph.replace("aten.t.", "aten.from_file.")}
        ),
        "larger result": wire.frames({"request": "load", "graph": json.dumps(lying)}),
        "os.system is not one of modelzoo's": wire.frames(
            {"request": "optimize", "kind": "os.system", "defaults": {}, "groups": [], "weights": [], "transforms": []}
        ),
    }
    for message, frames in cases.items():
        with closing(Connection(address)) as connection, pytest.raises(RunError, match=message):
            if connection.ask("open", mixed_dtype=None, level=1, pipelined=False):
                connection.next_answer()
            for frame in frames:
                connection._outbox.put(frame)
            connection.next_answer()

    class Mine(torch.optim.SGD):
        pass

    with (
        closing(open_device("CSX", DeviceOptions(emulator=EmulatorOptions(cs_ip=address)))) as device,
        pytest.raises(RunError, match="Mine is not one of"),
    ):
        device.start(Mine(device.build(lambda: nn.Linear(2, 2)).parameters()))
    agree(fit(target_device="CSX", cs_ip=address).losses, fit().losses)


@given(st.data())
def test_a_damaged_message_is_refused_or_read(data):
    tensor = torch.arange(24.0).view(2, 3, 4).permute(2, 0, 1)
    (frame,) = wire.frames({"x": [tensor], "y": float("inf")})
    message = wire.receive(iter([frame]))
    assert (
        message["x"][0].equal(tensor) and message["x"][0].stride() == tensor.stride() and message["y"] == float("inf")
    )
    at = data.draw(st.integers(0, len(frame) - 1))
    try:
        assert isinstance(wire.receive(iter([frame[:at] + data.draw(st.binary(max_size=2)) + frame[at + 1 :]])), dict)
    except wire.Refused as error:
        assert str(error)


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl makes the certificate")
def test_tokens_and_tls(monkeypatch):
    refusal = subprocess.run(
        [sys.executable, "-m", "modelzoo", "serve", "--host", "0.0.0.0"], capture_output=True, text=True, timeout=100
    )
    assert refusal.returncode == 2 and "needs a token" in refusal.stderr
    make = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=localhost -addext subjectAltName=DNS:localhost"
    subprocess.run(make.split(), check=True, capture_output=True)
    with serving("--tls_cert", "cert.pem", "--tls_key", "key.pem", "--system", "cs3", MODELZOO_TOKEN="sésame") as (
        _,
        address,
    ):
        steps = [
            ("MODELZOO_TLS_CA", "cert.pem", "if the server uses TLS"),
            ("MODELZOO_TOKEN", "x", "is missing"),
            ("MODELZOO_TOKEN", "sésame", "is wrong"),
        ]
        for variable, value, complaint in steps:
            with pytest.raises(RunError, match=complaint):
                Connection(address)
            monkeypatch.setenv(variable, value)
        assert fit(target_device="CSX", cs_ip=address, compile_only=True).report["system"]["name"] == "cs3"
        agree(fit(target_device="CSX", cs_ip=address).losses, fit().losses)
