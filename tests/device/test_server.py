"""The server outlives its jobs, and leaves no process behind."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import pytest
import torch
from helpers import agree, fit, serving

from modelzoo.device.emulator.remote import wire
from modelzoo.device.emulator.remote.admission import admit
from modelzoo.device.emulator.remote.connection import Connection
from modelzoo.device.emulator.tracing.capture import capture
from modelzoo.device.torch_internals import TorchDispatchMode, tree_leaves
from modelzoo.errors import RunError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these read /proc, and only Linux limits memory")

OPENING = {"mixed_dtype": None, "level": 1, "pipelined": False}


@pytest.fixture(scope="module")
def server():
    with serving("--job_memory_gb", "0.3") as (process, address):
        yield process, address


def graph_of(step, *inputs):
    return capture(torch.nn.Identity(), lambda model, *given: step(*given), inputs, False).graph.to_json()


@contextmanager
def job(address):
    with closing(Connection(address)) as connection:
        if connection.ask("open", **OPENING):
            connection.next_answer()
        yield connection


def run_request(connection, graph, *inputs):
    handle = connection.ask("load", graph=graph)["handle"]
    rest = {"constants": {}, "loss_scale": None, "random": torch.get_rng_state(), "diverted": []}
    return {"request": "run", "handle": handle, "inputs": inputs, **rest}


def start_long_step(connection):
    """It takes minutes, so only a kill can end it in time."""

    def step(x):
        for _ in range(2000):
            x = x @ x
        return x

    x = torch.zeros(2000, 2000)
    for frame in wire.frames(run_request(connection, graph_of(step, x), x)):
        connection._outbox.put(frame)


def children(pid):
    found = []
    for path in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):  # the thread has ended
            found += map(int, path.read_text().split())
    return found


def jobs_of(server_process):
    return [pid for helper in children(server_process.pid) for pid in children(helper)]


def state_of(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0]
    except OSError:
        return "gone"


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def have_ended(pids):
    return eventually(lambda: all(state_of(pid) in ("gone", "Z") for pid in pids))


def takes_the_next_job(address):
    agree(fit(target_device="CSX", cs_ip=address).losses, fit().losses)


def test_an_index_that_crashes_torch_ends_only_the_job(server):
    def step(gradient, image, index):
        return torch.ops.aten.max_pool2d_with_indices_backward(gradient, image, 2, 2, 0, 1, False, index)

    inputs = torch.ones(1, 1, 1, 1), torch.ones(1, 1, 2, 2), torch.full((1, 1, 1, 1), 2**40)
    with job(server[1]) as connection, pytest.raises(RunError, match=r"crashed \(Segmentation fault\)|index"):
        connection.ask(**run_request(connection, graph_of(step, *inputs), *inputs))
    takes_the_next_job(server[1])


def test_a_job_that_the_system_kills_is_told_so(server):
    with job(server[1]) as connection, pytest.raises(RunError, match=r"still runs.*killed.*memory"):
        os.kill(*jobs_of(server[0]), signal.SIGKILL)
        connection.ask("statistics")
    takes_the_next_job(server[1])


def test_a_job_cannot_pass_its_memory_limit(server):
    with job(server[1]) as connection, pytest.raises(RunError, match=r"ran out of memory.*0.3 GB.*--job_memory_gb"):
        for number in range(20):
            connection.ask("put", name=f"weight{number}", value=torch.zeros(5_000_000))
    takes_the_next_job(server[1])


def test_a_client_that_leaves_during_a_step_frees_the_device(server):
    with job(server[1]) as connection:
        start_long_step(connection)
        (pid,) = jobs_of(server[0])
        time.sleep(0.5)
        assert eventually(lambda: state_of(pid) == "R")
    assert have_ended([pid])
    takes_the_next_job(server[1])


def test_a_killed_server_leaves_no_process():
    with serving() as (process, address), job(address) as connection:
        start_long_step(connection)
        (pid,) = jobs_of(process)
        helpers = children(process.pid)
        time.sleep(0.5)
        process.kill()
        assert have_ended([pid, *helpers])


def test_a_paused_client_keeps_its_job(server):
    script = f"from modelzoo.device.emulator.remote.connection import *; c = Connection('{server[1]}'); "
    script += f"c.ask('open', **{OPENING}) and c.next_answer(); print(flush=True); input(); c.ask('statistics')"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as client:
        client.stdout.readline()
        client.send_signal(signal.SIGSTOP)
        time.sleep(12)
        client.send_signal(signal.SIGCONT)
        client.communicate(b"\n")
    assert client.returncode == 0


def test_the_server_itself_reads_only_small_messages(server):
    with closing(Connection(server[1])) as connection, pytest.raises(RunError, match="too large"):
        connection.ask("open", **OPENING, padding=torch.zeros(10_000))


@pytest.mark.parametrize(
    "op, args, kwargs",
    [
        ("aten.ones.default", [[4]], {}),
        ("aten.ones.default", [[4]], {"device": "cpu"}),
        ("aten.arange.default", [4], {"device": None}),
        ("aten.new_zeros.default", [{"value": 0}, [4]], {"device": "cpu"}),
        ("aten.zeros_like.default", [{"value": 0}], {"device": "cpu"}),
    ],
)
def test_the_shape_check_allocates_nothing(op, args, kwargs):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            devices.update(leaf.device.type for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
            return result

    graph, devices = json.loads(graph_of(torch.neg, torch.ones(4))), set()
    graph["nodes"][0][:3] = op, args, kwargs
    with Watch():
        admit(json.dumps(graph), False, 1 << 20)
    assert devices == {"meta"}


def test_an_overload_that_takes_no_tensor_is_refused():
    graph = json.loads(graph_of(torch.neg, torch.ones(4)))
    graph["nodes"][0][:3] = "aten.mul.left_t", [[1], 10**12], {}
    with pytest.raises(wire.Refused, match="no tensor"):
        admit(json.dumps(graph), False, 1 << 20)
