"""Preprocessing on a real Dask cluster on loopback."""

import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import free_port
from shard_helpers import contents

from modelzoo.data_preprocessing import pipeline, preprocess, spool, workers
from modelzoo.data_preprocessing.samples import _topics, sample_folder


@pytest.fixture
def cluster():
    address, dask = f"tcp://127.0.0.1:{free_port()}", [sys.executable, "-m", "dask"]
    local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    commands = [["scheduler", *local, "--port", address.rpartition(":")[2]]]
    commands += [["worker", address, *local, "--no-nanny", "--nthreads", "1"]] * 2
    processes = [subprocess.Popen([*dask, *command], stderr=subprocess.DEVNULL) for command in commands]
    yield address, processes[1:]
    for process in processes:
        process.kill()
        process.wait()


def test_a_cluster_that_loses_a_worker_writes_what_a_local_run_does(cluster, monkeypatch):
    from distributed import Client

    address, processes = cluster
    with Client(address, timeout=60) as client:
        client.wait_for_workers(2, timeout=60)
    Path("a.txt").write_text("\n".join(_topics()))
    options = {"tokenizer": sample_folder("text", "lm"), "document_end": "blank_line", "val_fraction": 0.1}
    monkeypatch.setattr(pipeline, "CHUNK_CHARS", 8000)
    preprocess("lm", "a.txt", "local", processes=1, **options)
    append = spool.Spool.append

    def kill_a_worker_on_the_way(self, encoded):
        if self.state["chunks"] == 10:
            time.sleep(0.3)  # so that it holds results which have not been fetched
            processes[0].kill()
        append(self, encoded)

    monkeypatch.setattr(spool.Spool, "append", kill_a_worker_on_the_way)
    preprocess("lm", "a.txt", "remote", scheduler=address, **options)
    assert processes[0].poll() == -9 and contents("remote") == contents("local")


def test_workers_that_join_late_are_given_chunks(monkeypatch):
    monkeypatch.setattr(workers, "SECONDS_BETWEEN_COUNTS", 0)
    threads, submitted = {"first": 1}, []

    def submit(chunk):
        submitted.append(chunk)
        return SimpleNamespace(result=lambda: chunk)

    results = workers._in_order(submit, range(1000), workers._Lookahead(SimpleNamespace(nthreads=lambda: threads)))
    assert next(results) == 0 and len(submitted) < 10
    threads["late"] = 50
    assert next(results) == 1 and len(submitted) > 150
